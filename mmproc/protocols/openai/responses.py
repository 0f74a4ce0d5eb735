"""Writes how a request ended in OpenAI's terms: a chat completion, the chunks of one, or an error."""

from __future__ import annotations

import time
import uuid
from collections.abc import Sequence
from typing import Any, NamedTuple

from mmproc import errors
from mmproc.protocols.results import Completion, GenerationResult, TokenLogprob, ToolCall, Usage

ChatCompletion = dict[str, Any]
"""OpenAI's `chat.completion` object, ready for `json.dumps`."""

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
ANSWER_CUT = "answer_cut"
"""The code of an answer that is not whole."""
ANSWER_LOOPED = "answer_looped"
"""The code of an answer that repeats itself without end."""
_CODES: tuple[tuple[type[Exception], str], ...] = (  # subclasses before their bases
    (errors.ContextLengthError, "context_length_exceeded"),
    (errors.LimitError, "limit_exceeded"),
    (errors.PolicyError, "media_forbidden"),
    (errors.SourceError, "media_unavailable"),
    (errors.UuidError, "media_unavailable"),
    (errors.MediaError, "media_undecodable"),
    (errors.MissingDependencyError, "missing_dependency"),
    (errors.GenerationError, "generation_failed"),
    (errors.MMProcError, "invalid_request"),
)


class Failure(NamedTuple):
    """Why one request or row has no result, as plain data that crosses processes. The others go on."""

    code: str
    """The kind of error. docs/batch.md lists them."""
    message: str
    completion: ChatCompletion | None = None
    """A cut or looping answer, as far as it got."""

    @classmethod
    def of(cls, error: Exception) -> Failure:
        return cls(error_code(error), error_message(error))


def error_code(error: Exception) -> str:
    """The kind of error. Whatever is not one of mmproc's refusals is a bug, and so an `internal_error`."""
    for kind, code in _CODES:
        if isinstance(error, kind):
            return code
    return "internal_error"


def error_message(error: Exception) -> str:
    """A refusal's own message. A bug's also names its class, since the message alone may say little."""
    if isinstance(error, errors.MMProcError):
        return str(error)
    return f"{type(error).__name__}: {error}"


def chat_completion(result: GenerationResult, model: str, as_function_call: bool = False) -> ChatCompletion:
    """The response to a request that has finished, with a choice for each of its outputs.

    `as_function_call` is the request's: see `ChatRequest`.
    """
    choices = [_choice(index, output, as_function_call) for index, output in enumerate(result.outputs)]
    return {**heading("chat.completion", model), "choices": choices, "usage": usage_object(result.usage)}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def heading(kind: str, model: str) -> dict[str, Any]:
    return {"id": new_id("chatcmpl-"), "object": kind, "created": int(time.time()), "model": model}


def usage_object(usage: Usage) -> dict[str, Any]:
    counts: dict[str, Any] = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
    }
    if usage.accepted_prediction_tokens or usage.rejected_prediction_tokens:
        counts["completion_tokens_details"] = {
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        }
    return counts


def _choice(index: int, output: Completion, as_function_call: bool) -> dict[str, Any]:
    return {
        "index": index,
        "message": _message(output, as_function_call),
        "logprobs": None if output.content_logprobs is None else logprobs_object(output.content_logprobs),
        "finish_reason": finish_reason(output, as_function_call),
    }


def finish_reason(output: Completion, as_function_call: bool) -> str:
    if output.tool_calls and output.finish_reason == "stop":
        return "function_call" if as_function_call else "tool_calls"
    return output.finish_reason


def _message(output: Completion, as_function_call: bool) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": output.content, "refusal": None}
    if output.reasoning is not None:
        message["reasoning_content"] = output.reasoning
    if output.tool_calls:
        message["content"] = output.content or None
        if as_function_call:
            message["function_call"] = function_object(output.tool_calls[0])
        else:
            message["tool_calls"] = [tool_call_object(call) for call in output.tool_calls]
    return message


def tool_call_object(call: ToolCall) -> dict[str, Any]:
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function_object(call)}


def function_object(call: ToolCall) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments}


def logprobs_object(tokens: Sequence[TokenLogprob]) -> dict[str, Any]:
    content = [{**_token(token), "top_logprobs": [_token(top) for top in token.top]} for token in tokens]
    return {"content": content, "refusal": None}


def _token(token: TokenLogprob) -> dict[str, Any]:
    return {
        "token": token.token,
        "logprob": max(_LEAST_LOGPROB, token.logprob),
        "bytes": list(token.bytes),
    }
