"""The functions that a request offers, and what their JSON schemas say about each argument."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

Schema = Mapping[str, Any]

_JSON_TYPES = {
    str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object",
    type(None): "null",
}  # fmt: skip
_MOST_HOPS = 8  # through `$ref`s or unions, which may form a circle


@dataclass(frozen=True)
class ToolCall:
    """A function that the model asks to have called."""

    name: str
    arguments: str
    """JSON text."""

    @classmethod
    def of(cls, name: str, arguments: Any) -> ToolCall:
        """From arguments as values. A string is taken to be their JSON already."""
        if isinstance(arguments, str):
            return cls(name, arguments)
        return cls(name, json.dumps(arguments, ensure_ascii=False))


@dataclass(frozen=True)
class Function:
    """A tool, with the JSON schema of its arguments."""

    name: str
    parameters: Schema = field(default_factory=dict)
    strict: bool = False
    """Whether every keyword of the schema must be enforced."""

    def resolved(self, schema: Any) -> Schema:
        """A part of `parameters`, or what it points to if it is a `$ref`."""
        for _ in range(_MOST_HOPS):
            if not isinstance(schema, Mapping):
                return {}
            target = pointed_at(self.parameters, schema.get("$ref"))
            if not isinstance(target, Mapping):
                break
            schema = {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
        return dict(schema)

    def members(self, schema: Schema) -> dict[str, tuple[Any, bool]]:
        """For each property of an object's schema: its own schema, and whether it is required."""
        schema = self.resolved(schema)
        properties = schema.get("properties")
        properties = properties if isinstance(properties, Mapping) else {}
        required = [name for name in _listed(schema.get("required")) if isinstance(name, str)]
        return {name: (properties.get(name, {}), name in required) for name in [*properties, *required]}

    def alternatives(self, schema: Any) -> list[Schema]:
        """The schema as a union of schemas, each with one `type` or none."""
        union = [self.resolved(schema)]
        for _ in range(2):  # an optional union is two deep
            union = [self.resolved(branch) for each in union for branch in _branches(each)]
        return union

    def types_of(self, argument: str) -> set[str]:
        """The JSON types that an argument may have; empty if the schema does not say."""
        schema, _ = self.members(self.parameters).get(argument, ({}, False))
        types = set()
        for each in self.alternatives(schema):
            types |= {json_type(value) for value in listed_values(each)}
            if isinstance(each.get("type"), str):
                types.add(each["type"])
        return types | {"integer"} if "number" in types else types


Functions = Mapping[str, Function]
"""By name."""


def functions_of(tools: Iterable[Mapping[str, Any]]) -> Functions:
    """The functions among a request's tools, in OpenAI's shape or bare."""
    functions = {}
    for tool in tools:
        match tool.get("function", tool):
            case {"name": str() as name} as function:
                parameters = function.get("parameters")
                parameters = parameters if isinstance(parameters, Mapping) else {}
                functions[name] = Function(name, parameters, function.get("strict") is True)
    return functions


def json_type(value: Any) -> str:
    return _JSON_TYPES[type(value)]


def listed_values(schema: Schema) -> list[Any]:
    """The values of a `const` or an `enum`; empty if the schema has neither."""
    return [schema["const"]] if "const" in schema else _listed(schema.get("enum"))


def pointed_at(root: Any, reference: Any) -> Any:
    """What a `$ref` such as "#/$defs/a" names within `root`, or None."""
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    node = root
    for step in unquote(reference).split("/")[1:]:
        if isinstance(node, Mapping):
            node = node.get(step.replace("~1", "/").replace("~0", "~"))
        elif isinstance(node, list) and step.isdecimal() and int(step) < len(node):
            node = node[int(step)]
        else:
            return None
    return node


def _branches(schema: Schema) -> list[Any]:
    for keyword in ("anyOf", "oneOf"):
        if branches := _listed(schema.get(keyword)):
            rest = {key: value for key, value in schema.items() if key != keyword}
            return [{**rest, **branch} if isinstance(branch, Mapping) else rest for branch in branches]
    if types := _listed(schema.get("type")):
        return [{**schema, "type": name} for name in types]
    return [schema]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
