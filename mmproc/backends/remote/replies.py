"""Reads a server's chat completion, and checks it against what was asked.

Servers accept fields that they ignore, and answer 200 after they have failed, so nothing is taken on trust.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

import jsonschema
import msgspec
import referencing

from mmproc.errors import OptionError
from mmproc.protocols.config.fields import answer_pattern, json_schema
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.tools import ToolUse, tool_use
from mmproc.protocols.loops import CHECK_EVERY, ending_loop
from mmproc.protocols.openai.responses import ChatCompletion, Failure

# Other servers' words for OpenAI's finish reasons.
_FINISH_REASONS = {
    **dict.fromkeys(("eos", "eos_token", "end_turn", "stop_sequence"), "stop"),
    **dict.fromkeys(("max_tokens", "model_length", "model_context_window_exceeded"), "length"),
    **dict.fromkeys(("safety", "recitation", "refusal", "sensitive"), "content_filter"),
    "tool_use": "tool_calls",
    "function_call": "tool_calls",
}
_CHECK_CHARACTERS = 4 * CHECK_EVERY  # about so many tokens
_CUT_OFF = ("length", "repetition")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class _Function(msgspec.Struct):
    name: str
    arguments: str | dict[str, Any] = ""


class _ToolCall(msgspec.Struct):
    function: _Function


class _Part(msgspec.Struct):
    type: str = "text"
    text: str = ""
    thinking: str | list[_Part] = ""
    refusal: str | None = None


class _Message(msgspec.Struct):
    content: str | list[_Part] | None = None
    tool_calls: list[_ToolCall] | None = None


class _Choice(msgspec.Struct):
    message: _Message | None = None
    finish_reason: str | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None


class _Completion(msgspec.Struct):
    """The least that a job needs of a response."""

    choices: list[_Choice]
    id: str | None = None
    usage: _Usage | None = None


def read_json(text: str) -> Any:
    """A reply's value. Half of a surrogate pair, which no file or tokenizer takes, becomes U+FFFD."""
    value = json.loads(text)
    if _SURROGATE.search(text):
        units = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        value = json.loads(units.decode("utf-16", "replace"))
    return value


def read_completion(text: str) -> ChatCompletion | None:
    """The completion, with each choice in OpenAI's form; None if the text is no completion."""
    try:
        completion: ChatCompletion = read_json(text)
        choices = msgspec.convert(completion, _Completion).choices
    except (ValueError, RecursionError):
        return None
    for choice, typed in zip(completion["choices"], choices, strict=True):
        reason = (typed.finish_reason or "").lower() or None
        choice["finish_reason"] = reason and _FINISH_REASONS.get(reason, reason)
        message = choice["message"] = choice.get("message") or {}
        message.setdefault("content", None)
        if typed.message and isinstance(typed.message.content, list):
            _join_parts(message, typed.message.content)
        for call in message.get("tool_calls") or ():
            arguments = call["function"].get("arguments") or {}
            if not isinstance(arguments, str):
                call["function"]["arguments"] = json.dumps(arguments, ensure_ascii=False)
    return completion if choices else None


def join_stream(pieces: Iterable[bytes]) -> str:
    """The JSON of the completion whose text a server streams. At a loop it ends, and reads no further.

    For a stream that is broken off or malformed, it gives a sentence that says so.
    """
    completion: dict[str, Any] = {}
    choices: dict[int, dict[str, Any]] = {}
    is_whole = False
    try:
        for data in _event_data(pieces):
            if is_whole := data == b"[DONE]":
                continue  # to the end of the response, so that its connection can be used again
            chunk = json.loads(data.decode(errors="replace"))
            completion |= {name: value for name, value in chunk.items() if value}
            if any(_add_delta(choices, each) for each in chunk.get("choices") or ()):
                for choice in choices.values():
                    choice["finish_reason"] = choice["finish_reason"] or "repetition"
                break
    except (AttributeError, RecursionError, TypeError, ValueError):
        return "its stream holds something other than chunks"
    if not (is_whole or completion.get("error") or all(each["finish_reason"] for each in choices.values())):
        return "its stream broke off"
    in_order = [choices[index] for index in sorted(choices)]
    return json.dumps(completion | {"object": "chat.completion", "choices": in_order})


def _event_data(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """What follows `data:` on each line of server-sent events."""
    unfinished = bytearray()
    for piece in itertools.chain(pieces, [b"\n"]):
        unfinished += piece
        if b"\n" in piece:
            *lines, unfinished = unfinished.split(b"\n")
            yield from filter(None, (bytes(line[5:].strip()) for line in lines if line.startswith(b"data:")))


def _add_delta(choices: dict[int, dict[str, Any]], part: Mapping[str, Any]) -> bool:
    """Add what a chunk has of one choice. Returns whether that now ends in a loop."""
    index = int(part.get("index") or 0)
    empty = {
        "index": index,
        "message": {"role": "assistant", "content": ""},
        "logprobs": None,
        "finish_reason": None,
    }
    choice = choices.setdefault(index, empty)
    choice |= {name: value for name, value in part.items() if name != "delta" and value}
    message, is_looping = choice["message"], False
    for name, value in (part.get("delta") or {}).items():
        if name == "role" or not value:
            continue
        if not isinstance(value, str):
            message[name] = [*(message.get(name) or ()), *value] if isinstance(value, list) else value
            continue
        earlier = message.get(name) or ""
        message[name] = earlier + value
        if len(message[name]) // _CHECK_CHARACTERS > len(earlier) // _CHECK_CHARACTERS:
            is_looping |= ending_loop(message[name]) is not None
    return is_looping


def _join_parts(message: dict[str, Any], parts: list[_Part]) -> None:
    texts = [part.text for part in parts if part.type in ("text", "output_text")]
    message["content"] = "".join(texts) if texts else None
    if thought := "".join(_thought(part) for part in parts if part.type in ("thinking", "reasoning")):
        message["reasoning_content"] = thought
    if refusal := "".join(part.refusal or "" for part in parts):
        message["refusal"] = refusal


def _thought(part: _Part) -> str:
    inner = part.thinking
    return part.text + (inner if isinstance(inner, str) else "".join(each.text for each in inner))


def check_schemas(config: GenerationConfig) -> None:
    """Refuse a schema that no answer could be checked against, before the row is sent."""
    if answer_pattern(config.response_format) is not None:
        raise OptionError("a server's answer cannot be held to a regex or a choice; use a JSON schema")
    strict = [function.parameters for function in tool_use(config).functions.values() if function.strict]
    for schema in filter(None, [json_schema(config.response_format), *strict]):
        _validator(json.dumps(schema))


def answer_failure(completion: ChatCompletion, config: GenerationConfig, num_choices: int) -> Failure | None:
    """Why this is not the answer that was asked for. One that was cut off is for the job to judge."""
    choices = completion["choices"]
    for choice in choices:
        if failure := _ending_failure(choice, completion.get("error") or choice.get("error")):
            return failure
        if choice["finish_reason"] == "repetition" and not config.stop_loops:
            return Failure("generation_failed", "the server broke the answer off, since it repeats itself")
    if len(choices) < num_choices:
        return Failure("invalid_answer", f"the server gave {len(choices)} of the n={num_choices} answers")
    for choice in choices:
        if choice["finish_reason"] not in _CUT_OFF and (problem := _form_problem(choice["message"], config)):
            return Failure("invalid_answer", f"the server's answer {problem:.500}")
    return None


def _ending_failure(choice: Mapping[str, Any], error: Any) -> Failure | None:
    reason, message = choice["finish_reason"], choice["message"]
    if error:
        cause = error.get("message", error) if isinstance(error, dict) else error
        return Failure("generation_failed", f"the server broke the answer off: {cause!s:.500}")
    if reason == "content_filter" or message.get("refusal"):
        cause = message.get("refusal") or "finish_reason is 'content_filter'"
        return Failure("content_filtered", f"the server withheld the answer: {cause!s:.500}")
    if reason not in (None, "stop", "tool_calls", *_CUT_OFF):
        return Failure(
            "generation_failed", f"the server broke the answer off: finish_reason is {reason!r:.80}"
        )
    if reason in _CUT_OFF or message.get("tool_calls"):
        return None
    # An empty text can be right, as for a blank page, but only if the server says that the model stopped.
    if reason == "tool_calls" or message["content"] is None or (reason is None and not message["content"]):
        return Failure(
            "generation_failed", f"the server's reply holds no answer (finish_reason is {reason!r})"
        )
    return None


def _form_problem(message: Mapping[str, Any], config: GenerationConfig) -> str | None:
    use, schema = tool_use(config), json_schema(config.response_format)
    if calls := message.get("tool_calls"):
        return _calls_problem([call["function"] for call in calls], use)
    if use.mode == "required":
        return "has no tool call, though tool_choice asks for one"
    if schema is not None and (mismatch := _mismatch(message["content"], schema)):
        return f"does not match response_format: {mismatch}"
    return None


def _calls_problem(calls: list[Mapping[str, str]], use: ToolUse) -> str | None:
    if len(calls) > 1 and not use.parallel:
        return f"has {len(calls)} tool calls, where one is allowed"
    for call in calls:
        function = use.functions.get(call["name"])
        if function is None and (use.enforced or not use.functions):
            return f"calls {call['name']!r}, which the row does not allow"
        schema = function.parameters if function and function.strict else {}
        if mismatch := _mismatch(call["arguments"], schema):
            return f"calls {call['name']!r} with wrong arguments: {mismatch}"
    return None


def _mismatch(text: str, schema: Mapping[str, Any]) -> str | None:
    try:
        value = json.loads(text, parse_float=_exact, parse_constant=int)  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        return f"it is not JSON: {text[:80]!r}"
    try:
        error = jsonschema.exceptions.best_match(_validator(json.dumps(schema)).iter_errors(value))
    except (referencing.exceptions.Unresolvable, ArithmeticError, RecursionError) as obstacle:
        return f"it cannot be checked ({type(obstacle).__name__}: {obstacle})"
    return None if error is None else f"at {error.json_path}, {error.message}"


@lru_cache(16)
def _validator(schema_text: str) -> Any:
    schema = json.loads(schema_text, parse_float=_exact)
    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    try:
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise OptionError(
            f"a server's answers cannot be checked against this schema: {error.message:.300}"
        ) from None
    return kind(schema, registry=referencing.Registry())  # with an empty one, no `$ref` is downloaded


def _exact(written: str) -> int | Decimal:
    """In floats, 19.99 is no multiple of 0.01. To a schema, 1.0 is an integer."""
    number = Decimal(written)
    return int(number) if float(number).is_integer() and number == int(number) else number
