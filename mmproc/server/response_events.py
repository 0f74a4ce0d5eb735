"""Writes a back end's events as one response of OpenAI's Responses API, streamed or whole."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Iterator, Mapping
from typing import Any

from mmproc.generation.events import Event, LogprobsDelta, ReasoningDelta, TextDelta, ToolCallDelta
from mmproc.protocols.openai.responses import logprobs_object, new_id, tool_call_object
from mmproc.protocols.results import GenerationResult, ToolCall

Json = dict[str, Any]

# A response repeats these fields of its request.
_ECHOED: Mapping[str, Any] = {
    "instructions": None, "max_output_tokens": None, "metadata": {}, "parallel_tool_calls": True,
    "reasoning": None, "temperature": None, "text": {"format": {"type": "text"}}, "tool_choice": "auto",
    "tools": [], "top_p": None, "truncation": "disabled",
}  # fmt: skip


class ResponseWriter:
    """Builds `response` event by event, so that a stream always adds up to the whole answer.

    A thought, a text and a call are each an *item* of the output. At most one is open at a time.
    """

    def __init__(self, model: str, request: Mapping[str, Any]) -> None:
        self.response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "store": False,
            "usage": None,
            **{name: request.get(name, default) for name, default in _ECHOED.items()},
        }
        self._open: Json | None = None
        self._numbers = itertools.count()

    def opening(self) -> str:
        return "".join(self._event(kind, response=self.response) for kind in ("created", "in_progress"))

    def write(self, event: Event) -> str:
        match event:
            case ReasoningDelta():
                return "".join(self._add_text("reasoning", event.text))
            case TextDelta():
                return "".join(self._add_text("message", event.text))
            case LogprobsDelta():
                return "".join(self._add_logprobs(logprobs_object(event.logprobs)["content"]))
            case ToolCallDelta():
                return "".join(self._add_call(event.call))
            case GenerationResult():
                return "".join(self._finish(event))
        return ""

    def failure(self, body: Json) -> str:
        self.response |= {
            "status": "failed",
            "error": {"code": "server_error", "message": body["error"]["message"]},
        }
        return self._event("failed", response=self.response)

    def _add_text(self, kind: str, text: str) -> Iterator[str]:
        if self._open is None or self._open["type"] != kind:
            yield from self._begin_text(kind)
        assert self._open is not None
        (part,) = self._open["content"]
        part["text"] += text
        logprobs: Json = {"logprobs": []} if kind == "message" else {}
        yield self._part_event(f"{part['type']}.delta", delta=text, **logprobs)

    def _add_logprobs(self, tokens: list[Json]) -> Iterator[str]:
        """They follow their text, whose message a call may have closed."""
        message = next(item for item in reversed(self.response["output"]) if item["type"] == "message")
        message["content"][0]["logprobs"] += tokens
        if message is self._open:
            yield self._part_event("output_text.delta", delta="", logprobs=tokens)

    def _begin_text(self, kind: str) -> Iterator[str]:
        part: Json
        if kind == "message":
            yield from self._begin({"id": new_id("msg_"), "type": kind, "role": "assistant", "content": []})
            part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        else:
            yield from self._begin({"id": new_id("rs_"), "type": kind, "summary": [], "content": []})
            part = {"type": "reasoning_text", "text": ""}
        self.response["output"][-1]["content"].append(part)
        yield self._part_event("content_part.added", part=part)

    def _add_call(self, call: ToolCall) -> Iterator[str]:
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": tool_call_object(call)["id"]}
        item |= {"name": call.name, "arguments": ""}
        yield from self._begin(item)
        item["arguments"] = call.arguments
        where = {"item_id": item["id"], "output_index": self._index}
        yield self._event("function_call_arguments.delta", **where, delta=call.arguments)
        yield self._event("function_call_arguments.done", **where, name=call.name, arguments=call.arguments)
        yield from self._end("completed")

    def _begin(self, item: Json) -> Iterator[str]:
        yield from self._end("completed")
        item["status"] = "in_progress"
        self._open = item
        self.response["output"].append(item)
        yield self._event("output_item.added", output_index=self._index, item=item)

    def _end(self, status: str) -> Iterator[str]:
        if (item := self._open) is None:
            return
        for part in item.get("content", ()):
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._part_event(f"{part['type']}.done", **whole)
            yield self._part_event("content_part.done", part=part)
        item["status"], self._open = status, None
        yield self._event("output_item.done", output_index=self._index, item=item)

    def _finish(self, result: GenerationResult) -> Iterator[str]:
        status, usage = "completed" if result.finish_reason == "stop" else "incomplete", result.usage
        if not self.response["output"]:
            yield from self._begin_text("message")
        yield from self._end(status)
        self.response["status"] = status
        if status == "incomplete":
            is_cut = result.finish_reason == "length"
            self.response["incomplete_details"] = {"reason": "max_output_tokens" if is_cut else None}
        self.response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": result.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
        yield self._event(status, response=self.response)

    @property
    def _index(self) -> int:
        return len(self.response["output"]) - 1

    def _part_event(self, kind: str, **fields: Any) -> str:
        item_id = self.response["output"][-1]["id"]
        return self._event(kind, item_id=item_id, output_index=self._index, content_index=0, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        """Written at once, since its objects go on changing."""
        data = {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}
        return f"event: {data['type']}\ndata: {json.dumps(data)}\n\n"
