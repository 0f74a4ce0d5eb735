"""LFM2's tool calls, which are written as Python."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from mmproc.protocols.formats.calls import Cursor, ToolCallParser, literal
from mmproc.protocols.formats.functions import Function, Functions, ToolCall
from mmproc.protocols.formats.rules import Member, Rules

_KEY = r"""[^\s=(),"']+"""
_AFTER_VALUE = re.compile(rf"\s*(?:,\s*{_KEY}\s*=|\)\s*(?:\]|,\s*[\w.:/-]+\())")
_MOST_FALSE_ENDS = 64


@dataclass(frozen=True)
class Lfm2CallParser(ToolCallParser):
    """`<|tool_call_start|>[zoom(by=2, on="cat"), snap()]<|tool_call_end|>`: one list holds all the calls."""

    start: str = "<|tool_call_start|>"
    end: str = "<|tool_call_end|>"

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        inside = Cursor(cursor.until(self.end))
        inside.expect("[")
        calls = [_read_call(inside)]
        while inside.skip(","):
            calls.append(_read_call(inside))
        inside.expect("]")
        return calls

    def grammar(self, rules: Rules, function: Function) -> str:
        """One entry of the list."""
        members = []
        for key, (schema, required) in function.members(function.parameters).items():
            value = rules.value(function, function.resolved(schema), python=True)
            members.append(Member(f"{rules.text(key + '=')} {value}", required))
        return f'{rules.text(function.name)} "(" {rules.members(members, ", ")} ")"'

    def calls_grammar(self, rules: Rules, functions: Functions, parallel: bool) -> str:
        call = rules.either([self.grammar(rules, function) for function in functions.values()])
        more = f'(", " {call})*' if parallel else ""
        return f'"[" {call} {more} "]" {rules.text(self.end)}'


def _read_call(cursor: Cursor) -> ToolCall:
    name = cursor.name()
    cursor.expect("(")
    arguments = {}
    while not cursor.skip(")"):
        key = cursor.match(_KEY)
        cursor.expect("=")
        arguments[key] = _read_value(cursor)
        cursor.skip(",")
    return ToolCall.of(name, arguments)


def _read_value(cursor: Cursor) -> Any:
    """The template escapes nothing in a string, so a value is known to end only by what follows it."""
    start = cursor.position
    ends = [found.start() for found in islice(_AFTER_VALUE.finditer(cursor.text, start), _MOST_FALSE_ENDS)]
    for end in ends:
        text, cursor.position = cursor.text[start:end].strip(), end
        with suppress(ValueError):
            return literal(text)
        is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
        if is_quoted and not text.endswith('\\"'):
            return text[1:-1]
    raise ValueError("expected a value")
