"""Writes an engine's events as the chunks of one of OpenAI's streamed chat completions."""

from __future__ import annotations

import json
from typing import Any

from mmproc.generation.events import (
    ChoiceEnd,
    ChoiceEvent,
    Event,
    LogprobsDelta,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from mmproc.protocols.openai.requests import ChatRequest
from mmproc.protocols.openai.responses import (
    finish_reason,
    function_object,
    heading,
    logprobs_object,
    tool_call_object,
    usage_object,
)
from mmproc.protocols.results import GenerationResult

_END = "data: [DONE]\n\n"


class ChunkWriter:
    """Writes the events of one streamed request as `chat.completion.chunk` objects."""

    def __init__(self, model: str, request: ChatRequest, include_usage: bool) -> None:
        self._heading = heading("chat.completion.chunk", model)
        self._num_choices = request.config.num_return_sequences or 1
        self._as_function_call = request.as_function_call
        self._include_usage = include_usage

    def opening(self) -> str:
        """A chunk with each choice's role. Clients need to meet the choices in order."""
        role = {"delta": {"role": "assistant", "content": ""}}
        return "".join(_data(self._chunk(index, role)) for index in range(self._num_choices))

    def write(self, event: Event) -> str:
        """A chunk for each event, but for the result only if the request asks for its usage."""
        if not isinstance(event, GenerationResult):
            return _data(self._chunk(event.index, self._change(event)))
        if not self._include_usage:
            return _END
        return _data({**self._heading, "choices": [], "usage": usage_object(event.usage)}) + _END

    def failure(self, body: dict[str, Any]) -> str:
        return _data(body) + _END

    def _chunk(self, index: int, change: dict[str, Any]) -> dict[str, Any]:
        choice = {"index": index, "delta": {}, "logprobs": None, "finish_reason": None} | change
        return {**self._heading, "choices": [choice], **({"usage": None} if self._include_usage else {})}

    def _change(self, event: ChoiceEvent) -> dict[str, Any]:
        match event:
            case TextDelta():
                return {"delta": {"content": event.text}}
            case ReasoningDelta():
                return {"delta": {"reasoning_content": event.text}}
            case ToolCallDelta() if self._as_function_call:
                return {"delta": {"function_call": function_object(event.call)}}
            case ToolCallDelta():
                return {"delta": {"tool_calls": [{"index": event.number, **tool_call_object(event.call)}]}}
            case LogprobsDelta():
                return {"logprobs": logprobs_object(event.logprobs)}
            case ChoiceEnd():
                return {"finish_reason": finish_reason(event.output, self._as_function_call)}


def _data(value: dict[str, Any]) -> str:
    return f"data: {json.dumps(value)}\n\n"
