"""Writes the grammar of a tool call, in the Lark dialect of llguidance.

Methods return *expressions*: pieces of a rule, which follow one another when joined with spaces.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from mmproc.errors import OptionError
from mmproc.protocols.formats.functions import Function, Schema, listed_values
from mmproc.protocols.formats.schemas import enforceable

_MOST_OPTIONAL_MEMBERS = 256  # of an object with no required one, whose rule grows with their square
_MOST_CHARACTERS = 4_000_000
_ANYTHING = "(?s:.*)"


class Member(NamedTuple):
    """One argument or property."""

    expression: str
    required: bool


class Rules:
    """Collects the rules of one grammar. `tokens` has the id of each marker that is a token of its own."""

    def __init__(self, tokens: dict[str, int]) -> None:
        self._tokens = tokens
        self._lines: list[str] = []
        self._size = 0

    def lark(self, start: str) -> str:
        """The whole grammar."""
        # Forced text would be tokenised, and a tag in it would become a token that text cannot match.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._lines])

    def rule(self, expression: str, attributes: str = "") -> str:
        """A name that stands for the expression."""
        name = f"rule{len(self._lines)}"
        self._lines.append(f"{name}{attributes}: {expression}")
        self._size += len(expression)
        if self._size > _MOST_CHARACTERS:
            raise OptionError(f"the tools need a grammar of over {_MOST_CHARACTERS:,} characters")
        return name

    def either(self, expressions: Collection[str]) -> str:
        return self.rule(" | ".join(expressions))

    def text(self, text: str) -> str:
        """Exactly this text, with each marker in it as its token."""
        markers = "|".join(map(re.escape, sorted(self._tokens, key=len, reverse=True)))
        parts = re.split(f"({markers})", text) if markers else [text]
        tokens = self._tokens
        return " ".join(f"<[{tokens[part]}]>" if part in tokens else _quoted(part) for part in parts if part)

    def json(self, schema: Schema, strict: bool = True) -> str:
        """JSON that matches a whole schema. Unless `strict`, what cannot be enforced is let pass."""
        return self.rule(f"%json {json.dumps(enforceable(schema, strict))}")

    def pattern(self, pattern: str) -> str:
        """Text that matches a regular expression as a whole."""
        pattern = pattern.removeprefix("^")
        pattern = pattern.removesuffix("$") if _ends_in_anchor(pattern) else pattern
        # A bare slash or line break would end the rule.
        spelt = re.sub(r"(?s)\\.|[/\r\n]", lambda found: _spelt(found[0]), pattern)
        return self.rule(f"/{spelt}/")

    def value(self, function: Function, schema: Schema, *, python: bool = False) -> str:
        """JSON that matches a part of a function's schema, whose `$ref`s point into the whole.

        With `python`, a boolean may also be spelt as in Python.
        """
        if python and schema.get("type") == "boolean" and not listed_values(schema):
            return '("true" | "false" | "True" | "False")'
        if '"$ref": "#' in json.dumps(schema):
            together = json.dumps({**schema, "$defs": {"whole": function.parameters}})
            schema = json.loads(together.replace('"$ref": "#', '"$ref": "#/$defs/whole'))
        return self.json(schema, function.strict)

    def arguments(self, function: Function) -> str:
        """All a function's arguments as a JSON object. It has only those named, unless the schema says."""
        schema = {"type": "object", **function.resolved(function.parameters)}
        if not schema.keys() & {"additionalProperties", "patternProperties", "anyOf", "oneOf", "allOf"}:
            properties = {name: each for name, (each, _) in function.members(schema).items()}
            schema |= {"properties": properties, "additionalProperties": False}
        return self.value(function, schema)

    def bare_value(self, function: Function, schema: Schema, end: str) -> str:
        """A value and then `end`, where a string has no quotes and anything else is JSON."""
        return self.union(
            function,
            schema,
            string=lambda each: self.bare_string(function, each, end),
            other=lambda each: f"{self.value(function, each, python=True)} {self.text(end)}",
        )

    def union(
        self,
        function: Function,
        schema: Schema,
        string: Callable[[Schema], str],
        other: Callable[[Schema], str],
    ) -> str:
        """Any value of the schema, for a format that has one way to write strings and one for the rest."""
        expressions = []
        for each in function.alternatives(schema):
            if values := listed_values(each):
                expressions += [(string if isinstance(v, str) else other)({"const": v}) for v in values]
            else:
                expressions.append(string(each) if each.get("type") == "string" else other(each))
        return self.either(expressions)

    def bare_string(self, function: Function, schema: Schema, end: str) -> str:
        """A string without quotes or escapes, and then `end`."""
        if "const" in schema:
            return f"{_quoted(schema['const'])} {self.text(end)}"
        if function.strict and "format" in schema:
            raise OptionError(f"{function.name}: a string's format cannot be enforced in this model's calls")
        conditions = [*_string_conditions(schema), f"~/{_ANYTHING}{_escaped(end.strip())}{_ANYTHING}/"]
        terminal = f"TEXT{len(self._lines)}"
        self._lines.append(f"{terminal}: {' & '.join(conditions)}")
        if end in self._tokens:
            return f"{terminal} {self.text(end)}"
        return self.rule(f"{terminal} {_quoted(end)}", "[lazy]")

    def members(self, members: Sequence[Member], separator: str = "") -> str:
        """The members in order with the separator between them, less any of those that are not required."""
        comma = self.text(separator)
        followers = [
            self.rule(f"{comma} {member.expression}") + ("" if member.required else "?") for member in members
        ]
        choices = []
        for index, first in enumerate(members):
            if index == _MOST_OPTIONAL_MEMBERS:
                raise OptionError(f"a tool's schema may start with at most {index} optional properties")
            choices.append(" ".join([first.expression, *followers[index + 1 :]]))
            if first.required:
                return self.either(choices)
        return self.either([*choices, '""'])


def _string_conditions(schema: Schema) -> list[str]:
    """Regular expressions that a string of this schema must all match."""
    conditions = [f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"]
    if isinstance(pattern := schema.get("pattern"), str):
        before = "" if pattern.startswith("^") else _ANYTHING
        inner = pattern.removeprefix("^")
        after = _ANYTHING
        if _ends_in_anchor(inner):
            inner, after = inner.removesuffix("$"), ""
        inner = inner.replace("\\/", "/").replace("/", "\\/")
        conditions.append(f"/{before}(?:{inner}){after}/")
    return conditions


def _ends_in_anchor(pattern: str) -> bool:
    """A final `$` is the end of the text, unless a backslash makes it a dollar sign."""
    return re.sub(r"\\.", "_", pattern).endswith("$")


def _spelt(piece: str) -> str:
    return _escaped(piece[-1]) if piece[-1] in "/\r\n" else piece


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _escaped(text: str) -> str:
    return "".join(f"\\x{{{ord(character):x}}}" for character in text)
