"""Gemma 4's thought channel and tool calls."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

from mmproc.protocols.formats.calls import Cursor, ToolCallParser, literal
from mmproc.protocols.formats.functions import Function, Functions, Schema, ToolCall
from mmproc.protocols.formats.rules import Member, Rules
from mmproc.protocols.formats.thoughts import ReasoningParser

THOUGHTS = ReasoningParser("<|channel>thought", "<channel|>")

_QUOTE = '<|"|>'
_DEEPEST = 4  # a grammar has JSON below this level, so that a schema which refers to itself has an end
_COMMON_KEYWORDS = {"type", "title", "description", "default", "examples", "$defs"}
_PLAIN_OBJECT = {*_COMMON_KEYWORDS, "properties", "required", "additionalProperties"}
_PLAIN_ARRAY = {*_COMMON_KEYWORDS, "items", "minItems", "maxItems"}


@dataclass(frozen=True)
class Gemma4CallParser(ToolCallParser):
    """`<|tool_call>call:zoom{by:2,on:<|"|>cat<|"|>}<tool_call|>`. JSON is read too, wherever a value is."""

    start: str = "<|tool_call>"
    end: str = "<tool_call|>"
    inner_markers = (_QUOTE,)
    separator = ""

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        cursor.expect("call:")
        name = cursor.name()
        cursor.expect("{")
        arguments = _read_object(cursor)
        cursor.expect(self.end)
        return [ToolCall.of(name, arguments)]

    def grammar(self, rules: Rules, function: Function) -> str:
        arguments = _object(rules, function, function.parameters, level=0)
        return f"{rules.text('call:' + function.name)} {arguments} {rules.text(self.end)}"


def _read_value(cursor: Cursor) -> Any:
    if cursor.skip("{"):
        return _read_object(cursor)
    if cursor.skip("["):
        items = []
        while not cursor.skip("]"):
            items.append(_read_value(cursor))
            cursor.skip(",")
        return items
    string = _read_string(cursor)
    return literal(cursor.match(r"[\w.+-]+")) if string is None else string


def _read_object(cursor: Cursor) -> dict[str, Any]:
    members = {}
    while not cursor.skip("}"):
        key = _read_string(cursor)
        if key is None:
            key = cursor.match(r"[^:{}<]+").strip()
        cursor.expect(":")
        members[key] = _read_value(cursor)
        cursor.skip(",")
    return members


def _read_string(cursor: Cursor) -> str | None:
    if cursor.skip(_QUOTE):
        return cursor.until(_QUOTE)
    return str(cursor.json()) if cursor.sees('"') else None


def _object(rules: Rules, function: Function, schema: Schema, level: int) -> str:
    members = []
    properties = function.members(schema)
    for key in sorted(properties, key=str.lower):  # as the template does
        each, required = properties[key]
        written = key if set(key).isdisjoint(':{}<"') else json.dumps(key)
        value = _value(rules, function, each, level + 1)
        members.append(Member(f"{rules.text(written + ':')} {value}", required))
    return f'"{{" {rules.members(members, ",")} "}}"'


def _array(rules: Rules, function: Function, schema: Schema, level: int) -> str:
    item = _value(rules, function, schema["items"], level + 1)
    least, most = schema.get("minItems", 0), schema.get("maxItems")
    items = item
    if most != 1:
        fewest_more = max(least - 1, 0)
        most_more = "" if most is None else most - 1
        items += f' ("," {item}){{{fewest_more},{most_more}}}'
    optional = "" if least else "?"
    return f'"[" ({items}){optional} "]"'


def _value(rules: Rules, function: Function, schema: Schema, level: int) -> str:
    def string(each: Schema) -> str:
        return f"{rules.text(_QUOTE)} {rules.bare_string(function, each, _QUOTE)}"

    def other(each: Schema) -> str:
        if level < _DEEPEST and each.get("properties") and each.keys() <= _PLAIN_OBJECT:
            return _object(rules, function, each, level)
        if level < _DEEPEST and each.get("items") and each.keys() <= _PLAIN_ARRAY and _has_room(each):
            return _array(rules, function, each, level)
        return rules.value(function, each)

    return rules.union(function, schema, string, other)


def _has_room(array: Schema) -> bool:
    """Whether its bounds are whole numbers that allow an item."""
    least, most = array.get("minItems", 0), array.get("maxItems", 1)
    return isinstance(least, int) and isinstance(most, int) and most > 0
