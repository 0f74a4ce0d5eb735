"""The XML-like tool calls of Qwen3.5, and of the models that are built on it."""

from __future__ import annotations

from dataclasses import dataclass

from mmproc.protocols.formats.calls import Cursor, ToolCallParser, typed
from mmproc.protocols.formats.functions import Function, Functions, ToolCall
from mmproc.protocols.formats.rules import Member, Rules


@dataclass(frozen=True)
class XmlCallParser(ToolCallParser):
    """`<tool_call><function=zoom><parameter=by>2</parameter></function></tool_call>`, a part to a line."""

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        cursor.expect("<function=")
        name = cursor.name()
        cursor.expect(">")
        arguments = {}
        while cursor.skip("<parameter="):
            key = cursor.until(">").strip()
            value = cursor.until("</parameter>").removeprefix("\n").removesuffix("\n")
            arguments[key] = typed(value, functions.get(name), key)
        cursor.expect("</function>")
        cursor.expect(self.end)
        return [ToolCall.of(name, arguments)]

    def grammar(self, rules: Rules, function: Function) -> str:
        members = []
        for key, (schema, required) in function.members(function.parameters).items():
            opening, line_break = rules.text(f"<parameter={key}>\n"), rules.text("\n")
            value = rules.bare_value(function, schema, "\n</parameter>")
            members.append(Member(f"{opening} {value} {line_break}", required))
        opening, closing = f"\n<function={function.name}>\n", f"</function>\n{self.end}"
        return f"{rules.text(opening)} {rules.members(members)} {rules.text(closing)}"
