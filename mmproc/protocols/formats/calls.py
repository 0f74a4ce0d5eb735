"""How a tool call is written in an answer, as JSON or as XML, and the cursor that reads one."""

from __future__ import annotations

import ast
import json
import re
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import msgspec

from mmproc.protocols.formats.functions import Function, Functions, ToolCall, json_type
from mmproc.protocols.formats.rules import Member, Rules

_BLANKS = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)  # models put line breaks in strings


class Cursor:
    """A position in a text. A read moves past what it reads, or raises `ValueError` if that is not there."""

    def __init__(self, text: str, position: int = 0) -> None:
        self.text = text
        self.position = position

    def sees(self, expected: str) -> bool:
        """Whether `expected` comes next, after any blanks."""
        return self.text.startswith(expected, self._after_blanks())

    def skip(self, expected: str) -> bool:
        """Move past blanks and `expected`, if that is what comes next."""
        if not self.sees(expected):
            return False
        self.position = self._after_blanks() + len(expected)
        return True

    def expect(self, expected: str) -> None:
        if not self.skip(expected):
            raise ValueError(f"expected {expected}")

    def until(self, end: str) -> str:
        """The text before `end`. It moves past both."""
        start, stop = self.position, self.text.index(end, self.position)
        self.position = stop + len(end)
        return self.text[start:stop]

    def match(self, pattern: str) -> str:
        """What the pattern matches after any blanks."""
        found = re.compile(pattern).match(self.text, self._after_blanks())
        if found is None:
            raise ValueError(f"expected {pattern}")
        self.position = found.end()
        return found[0]

    def name(self) -> str:
        """A function's name."""
        return self.match(r"[\w.:/-]+")

    def json(self) -> Any:
        value, self.position = _DECODER.raw_decode(self.text, self._after_blanks())
        return value

    def _after_blanks(self) -> int:
        blanks = _BLANKS.match(self.text, self.position)
        assert blanks
        return blanks.end()


def literal(text: str) -> Any:
    """A value in JSON's spelling or in Python's, which templates also write. Else it raises `ValueError`."""
    try:
        return msgspec.json.decode(text)
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes that Python does not know
            return json.loads(json.dumps(ast.literal_eval(text.strip()), allow_nan=False))
    except (SyntaxError, TypeError, MemoryError) as error:
        raise ValueError(str(error)) from None


def typed(text: str, function: Function | None, argument: str) -> Any:
    """An argument written without quotes. Only its schema can tell the string "2" from the number."""
    types = function.types_of(argument) if function else set()
    if types == {"string"}:
        return text
    try:
        value = literal(text)
    except ValueError:
        return text
    if "string" in types and (isinstance(value, str) or json_type(value) not in types):
        return text
    return value


@dataclass(frozen=True)
class ToolCallParser:
    """Calls written as `{"name": ..., "arguments": {...}}` between two tags.

    For another format, override `read`, and `grammar` so that `tool_choice` can be enforced. A subclass may
    override `split` alone; its answers are then parsed whole, and stream in one piece.
    """

    start: str = "<tool_call>"
    end: str = "</tool_call>"
    """The last text of a call. A stream tries `read` whenever this has come."""
    inner_markers: ClassVar[tuple[str, ...]] = ()
    """The tags within a call."""
    separator: ClassVar[str] = "\n"
    """What the model writes between two calls."""
    needs_tools: ClassVar[bool] = False
    """Whether `start` is ordinary text, which marks a call only in a request that has tools."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All the tags. Those that are special tokens reach the parser even when such tokens are skipped."""
        return self.start, self.end, *self.inner_markers

    @property
    def has_grammar(self) -> bool:
        """False for a subclass that reads another format and has not said how that is written."""
        kind, base = type(self), ToolCallParser
        return kind.grammar is not base.grammar or (kind.read is base.read and kind.split is base.split)

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        """Read from after `start` through `end`. Raise `ValueError` if that is malformed or unfinished."""
        call = cursor.json()
        cursor.expect(self.end)
        if not isinstance(call, dict) or not isinstance(call.get("name"), str):
            raise ValueError("a call needs a name")
        return [ToolCall.of(call["name"], call.get("arguments", {}))]

    def grammar(self, rules: Rules, function: Function) -> str:
        """An expression for one call of the function, from after `start` through `end`."""
        opening = f'\n{{"name": {json.dumps(function.name, ensure_ascii=False)}, "arguments": '
        return " ".join([rules.text(opening), rules.arguments(function), rules.text("}\n" + self.end)])

    def calls_grammar(self, rules: Rules, functions: Functions, parallel: bool) -> str:
        """An expression for all an answer's calls, from after the first `start`."""
        call = rules.either([self.grammar(rules, function) for function in functions.values()])
        return f"{call} ({rules.text(self.separator + self.start)} {call})*" if parallel else call

    def read_at(self, text: str, position: int, functions: Functions) -> tuple[list[ToolCall], int] | None:
        """The calls whose `start` is at this position, and where they end; None if they cannot be read."""
        cursor = Cursor(text, position + len(self.start))
        try:
            return self.read(cursor, functions), cursor.position
        except (ValueError, RecursionError):
            return None

    def split(self, text: str) -> tuple[list[ToolCall], str]:
        """The calls and the rest of the text. A malformed call stays in the text."""
        calls, rest, position = [], "", 0
        while (start := text.find(self.start, position)) >= 0:
            if found := self.read_at(text, start, {}):
                calls += found[0]
                rest += text[position:start]
                position = found[1]
            else:
                rest += text[position : start + 1]
                position = start + 1
        return calls, (rest + text[position:]).strip() if calls else text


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
