"""Mistral's thoughts and tool calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mmproc.protocols.formats.calls import Cursor, ToolCallParser
from mmproc.protocols.formats.functions import Function, Functions, ToolCall
from mmproc.protocols.formats.rules import Rules
from mmproc.protocols.formats.thoughts import ReasoningParser

THOUGHTS = ReasoningParser("[THINK]", "[/THINK]")


@dataclass(frozen=True)
class MistralCallParser(ToolCallParser):
    """`[TOOL_CALLS]zoom[ARGS]{"by": 2}`.

    Two older forms are read too: one has `[CALL_ID]` and an id after the name, and one has a JSON list of
    all the calls after `[TOOL_CALLS]`.
    """

    start: str = "[TOOL_CALLS]"
    end: str = "}"
    inner_markers = ("[ARGS]", "[CALL_ID]")
    separator = ""

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        if cursor.sees("["):
            return [_listed_call(call) for call in cursor.json()]
        name = cursor.name()
        if cursor.skip("[CALL_ID]"):
            cursor.name()
        cursor.expect("[ARGS]")
        if not cursor.sees("{"):
            raise ValueError("the arguments must be an object")
        return [ToolCall.of(name, cursor.json())]

    def grammar(self, rules: Rules, function: Function) -> str:
        return f"{rules.text(function.name + '[ARGS]')} {rules.arguments(function)}"


def _listed_call(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("a call needs a name")
    return ToolCall.of(call["name"], call.get("arguments", {}))
