"""Llama 4's tool calls, which have no tags."""

from __future__ import annotations

import json
from dataclasses import dataclass

from mmproc.protocols.formats.calls import Cursor, ToolCallParser
from mmproc.protocols.formats.functions import Function, Functions, ToolCall
from mmproc.protocols.formats.rules import Rules


@dataclass(frozen=True)
class Llama4CallParser(ToolCallParser):
    """`{"name": "zoom", "parameters": {"by": 2}}`. Other JSON is content, as is a name that is no tool's."""

    start: str = '{"name"'
    end: str = "}"
    separator = ""
    needs_tools = True

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        cursor.position -= len(self.start)
        call = cursor.json()
        name, arguments = call["name"], call.get("parameters", call.get("arguments"))
        if (
            not isinstance(name, str)
            or not isinstance(arguments, dict)
            or (functions and name not in functions)
        ):
            raise ValueError("this JSON is no call")
        return [ToolCall.of(name, arguments)]

    def grammar(self, rules: Rules, function: Function) -> str:
        opening = f': {json.dumps(function.name, ensure_ascii=False)}, "parameters": '
        return f"{rules.text(opening)} {rules.arguments(function)} {rules.text(self.end)}"
