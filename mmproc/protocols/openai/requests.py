"""Reads a Chat Completions request. Each field is honoured, refused by name, or known to have no effect."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mmproc import checks
from mmproc.errors import RequestError
from mmproc.protocols.config.generation_config import OPENAI_OPTIONS, GenerationConfig
from mmproc.protocols.config.tools import prompt_tools, tool_use

NO_EFFECT_FIELDS = (
    "model", "user", "metadata", "store", "service_tier", "safety_identifier", "verbosity",
    "prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "stream_options",
)  # fmt: skip
_PROCESSOR_FIELDS = (
    "add_generation_prompt", "continue_final_message", "chat_template", "chat_template_kwargs",
    "mm_processor_kwargs", "overflow",
)  # fmt: skip
_SUPPORTED_VALUES: Mapping[str, Sequence[Any]] = {"stream": (False,), "modalities": (["text"], [])}
_REFUSED_FIELDS = {
    "audio": "the model writes only text",
    "moderation": "there is no moderation model",
    "web_search_options": "nothing here searches the web",
}
THOUGHT_TOKENS: Mapping[str, int | None] = {
    "none": 0, "minimal": 128, "low": 1024, "medium": 8192, "high": None, "xhigh": None, "max": None,
}  # fmt: skip
_GUIDED_FIELDS = {"guided_choice": "choice", "guided_regex": "regex", "guided_json": "json"}
_FIELDS = frozenset({
    "messages", "functions", "function_call", "reasoning_effort", "structured_outputs", *_GUIDED_FIELDS,
    *_PROCESSOR_FIELDS, *NO_EFFECT_FIELDS, *_SUPPORTED_VALUES, *OPENAI_OPTIONS,
})  # fmt: skip


@dataclass(frozen=True)
class ChatRequest:
    """A request, split into what the processor takes and what the engine takes."""

    messages: Any
    """As they were sent, or None if there were none. The processor checks them."""
    processor_options: dict[str, Any]
    """Keyword arguments for the processor's call."""
    config: GenerationConfig
    """Only the generation options that the request sets."""
    as_function_call: bool = False
    """It offered `functions`, the older form of `tools`, so the response has a `function_call`."""
    reasoning_effort: str | None = None
    """As it was sent, for passing on to another server. `config` has it as a number of tokens."""


def parse_chat_request(body: Any, callers_fields: Collection[str] = ()) -> ChatRequest:
    """Read a request's JSON body. `callers_fields` are let through unread, for the caller to honour."""
    given = non_null_fields(body, "a request")
    fields = {name: _whole_as_int(value) for name, value in given.items() if name not in callers_fields}
    for name, value in fields.items():
        if name in _REFUSED_FIELDS:
            raise RequestError(f"the field {name!r} is not supported: {_REFUSED_FIELDS[name]}")
        if name not in _FIELDS:
            raise _unknown_field(name, callers_fields)
        if name in _SUPPORTED_VALUES:
            require_supported(name, value, _SUPPORTED_VALUES[name])

    config = _config(fields)
    processor_options = {name: fields[name] for name in _PROCESSOR_FIELDS if name in fields}
    if fields.get("continue_final_message"):
        processor_options.setdefault("add_generation_prompt", False)
    if tools := prompt_tools(config):
        processor_options["tools"] = tools
    as_function_call, effort = bool(fields.get("functions")), fields.get("reasoning_effort")
    return ChatRequest(fields.get("messages"), processor_options, config, as_function_call, effort)


def is_request_field(name: str) -> bool:
    """Whether `parse_chat_request` takes a field of this name."""
    return name in _FIELDS


def non_null_fields(value: Any, what: str) -> dict[str, Any]:
    """A copy of a JSON object without its nulls, which OpenAI reads as absent. `what` names it in errors."""
    if not isinstance(value, Mapping):
        raise RequestError(f"{what} must be a JSON object, got {type(value).__name__}")
    return {name: item for name, item in value.items() if item is not None}


def require_supported(name: str, value: Any, supported: Sequence[Any]) -> None:
    """Refuse a value that the protocol may allow, but mmproc does not implement."""
    if value not in supported:
        raise RequestError(f"{name}={value!r} is not supported; use {' or '.join(map(repr, supported))}")


def _config(fields: Mapping[str, Any]) -> GenerationConfig:
    options = {**fields, **_functions_as_tools(fields), **_structured_outputs(fields)}
    if "reasoning_effort" in fields:
        effort = checks.choice("reasoning_effort", fields["reasoning_effort"], THOUGHT_TOKENS)
        options.setdefault("reasoning_max_tokens", THOUGHT_TOKENS[effort])
    if isinstance(options.get("stop"), str) and not options["stop"]:
        del options["stop"]

    config, _ = GenerationConfig.from_openai(options, return_unused=True)
    if any(tool.get("type") == "custom" for tool in config.tools or ()):
        raise RequestError("custom tools are not supported, since chat templates know only functions")
    tool_use(config)  # so that a dry run refuses what an engine would
    return config


def _functions_as_tools(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The tool options that `functions` and `function_call` stand for. That form has one call at most."""
    for older, newer in (("functions", "tools"), ("function_call", "tool_choice")):
        if fields.get(older) and fields.get(newer):
            raise RequestError(f"a request has {older!r} or {newer!r}, not both")
    options: dict[str, Any] = {}
    if functions := fields.get("functions"):
        if not isinstance(functions, list | tuple):
            raise checks.refusal("functions", "a list", functions)
        options["tools"] = [{"type": "function", "function": function} for function in functions]
        options["parallel_tool_calls"] = False
    if choice := fields.get("function_call"):
        is_named = isinstance(choice, Mapping)
        options["tool_choice"] = {"type": "function", "function": choice} if is_named else choice
    return options


def _structured_outputs(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The `response_format` that vLLM's `structured_outputs`, or one of its older fields, stands for."""
    asked = list(non_null_fields(fields.get("structured_outputs", {}), "structured_outputs").items())
    asked += [(kind, fields[name]) for name, kind in _GUIDED_FIELDS.items() if name in fields]
    checks.known_names(
        [kind for kind, _ in asked], [*_GUIDED_FIELDS.values(), "json_object"], "structured output"
    )
    if not asked:
        return {}
    if len(asked) > 1 or fields.get("response_format", {"type": "text"}) != {"type": "text"}:
        raise RequestError("a request has one format: response_format, or one of structured_outputs")
    form: dict[str, Any]
    match asked[0]:
        case "choice", [_, *_] as choices if all(isinstance(each, str) and each for each in choices):
            literals = [re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", each) for each in choices]
            form = {"type": "regex", "regex": "|".join(literals)}
        case "regex", str() as pattern:
            form = {"type": "regex", "regex": pattern}
        case "json", schema:
            form = {
                "type": "json_schema",
                "json_schema": {"name": "answer", "schema": _parsed_schema(schema)},
            }
        case "json_object", True:
            form = {"type": "json_object"}
        case kind, value:
            raise RequestError(f"the structured output {kind!r} cannot be {value!r:.200}")
    return {"response_format": form}


def _parsed_schema(schema: Any) -> Any:
    try:
        return json.loads(schema) if isinstance(schema, str) else schema
    except (ValueError, RecursionError) as error:
        raise RequestError(f"the structured output's schema is not valid JSON: {error}") from None


def _whole_as_int(value: Any) -> Any:
    """A data frame writes 64.0 for 64 once a column has a gap."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _unknown_field(name: Any, callers_fields: Collection[str]) -> RequestError:
    known = [*_FIELDS, *callers_fields]
    hint = checks.did_you_mean(name, known, likeness=0.75) or "; data of your own can go under 'metadata'"
    return RequestError(f"the field {name!r} is not supported{hint}")
