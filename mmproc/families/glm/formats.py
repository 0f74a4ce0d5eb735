"""GLM's thoughts and tool calls."""

from __future__ import annotations

from dataclasses import dataclass

from mmproc.protocols.formats.calls import Cursor, ToolCallParser, typed
from mmproc.protocols.formats.functions import Function, Functions, ToolCall
from mmproc.protocols.formats.rules import Member, Rules
from mmproc.protocols.formats.thoughts import ReasoningParser


@dataclass(frozen=True)
class GlmReasoningParser(ReasoningParser):
    """GLM-4.1V also wraps what follows its thought."""

    answer_tags = ("<answer>", "</answer>")


@dataclass(frozen=True)
class GlmCallParser(ToolCallParser):
    """`<tool_call>zoom<arg_key>by</arg_key><arg_value>2</arg_value></tool_call>`, a part to a line."""

    inner_markers = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        name = cursor.name()
        arguments = {}
        while cursor.skip("<arg_key>"):
            key = cursor.until("</arg_key>").strip()
            cursor.expect("<arg_value>")
            arguments[key] = typed(cursor.until("</arg_value>"), functions.get(name), key)
        cursor.expect(self.end)
        return [ToolCall.of(name, arguments)]

    def grammar(self, rules: Rules, function: Function) -> str:
        members = []
        for key, (schema, required) in function.members(function.parameters).items():
            opening = rules.text(f"\n<arg_key>{key}</arg_key>\n<arg_value>")
            members.append(
                Member(f"{opening} {rules.bare_value(function, schema, '</arg_value>')}", required)
            )
        return " ".join([rules.text(function.name), rules.members(members), rules.text("\n" + self.end)])
