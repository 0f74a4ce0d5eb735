"""The limits on a JSON schema, and the form in which the grammar library gets one."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from mmproc.errors import OptionError
from mmproc.protocols.formats.functions import Schema, pointed_at

# The library follows a schema by recursion in native code, where a deep one overflows the stack.
MAX_CHARACTERS = 250_000
MAX_NESTING = 100
"""Objects and arrays, one within another."""
MAX_DEPTH = 400
"""The same, with each `$ref` replaced by what it names."""
MAX_NAMES = 1000
"""Keys of one object, names in one `required`, and different `$ref`s."""

# With free whitespace, a small model can spend its whole answer on blanks.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LENIENT = {"lenient": True, "coerce_one_of": True}
# The library holds a number as a float and casts that to int64, where -2**63 crashes it.
_WIDEST = 2**63 - 1024
_LONGEST_STRING = 2**31 - 1
_DATA_KEYWORDS = ("default", "examples")
_NAMING_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions")


class _Outline(NamedTuple):
    nesting: int
    references: set[str]
    has_own_base: bool
    """Whether an `$id` within it changes what a `$ref` means."""


def check_nesting(value: Any) -> None:
    """Refuse JSON that is nested too deeply for any of the code that goes on to read it."""
    _outline(value)


def check_limits(schema: Schema) -> None:
    """Refuse a schema that is too large or too deep, before anything compiles it."""
    outline = _outline(schema)
    _check("characters", len(json.dumps(schema, separators=(",", ":"))), MAX_CHARACTERS)
    _check("different $refs", len(outline.references), MAX_NAMES)
    targets = {reference: pointed_at(schema, reference) for reference in outline.references}
    if outline.has_own_base or None in targets.values():  # then any `$ref` may lead to any other
        depth = outline.nesting * (1 + len(targets))
    else:
        depth = _depth({"": outline} | {name: _outline(target) for name, target in targets.items()})
    _check("levels of depth through its $refs", depth, MAX_DEPTH)


def enforceable(schema: Schema, strict: bool) -> dict[str, Any]:
    """The schema as the library takes it, with its own options under `x-guidance`."""
    own = schema.get("x-guidance")
    options = {**_LAYOUT, **({} if strict else _LENIENT), **(own if isinstance(own, Mapping) else {})}
    return {**_narrowed(schema), "x-guidance": options}


def _check(what: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise OptionError(f"a schema may have at most {limit:,} {what}, and this one has more")


def _outline(schema: Any) -> _Outline:
    nesting, references, has_own_base = 0, set(), False
    level = [schema]
    while level := [node for node in level if isinstance(node, Mapping | list | tuple)]:
        nesting += 1
        _check("levels of nesting", nesting, MAX_NESTING)
        _check("characters", len(level), MAX_CHARACTERS)
        objects = [node for node in level if isinstance(node, Mapping)]
        for node in objects:
            if isinstance(node.get("$ref"), str):
                references.add(node["$ref"])
            required = node.get("required")
            _check(
                "names in one object",
                max(len(node), len(required) if isinstance(required, list) else 0),
                MAX_NAMES,
            )
            if nesting > 1 and isinstance(node.get("$id"), str):
                has_own_base = True
        arrays = [node for node in level if not isinstance(node, Mapping)]
        level = [child for children in (*arrays, *(node.values() for node in objects)) for child in children]
    return _Outline(nesting, references, has_own_base)


def _depth(parts: Mapping[str, _Outline]) -> int:
    """The most levels on a path that visits no part twice. Parts that refer to each other all count."""
    reach = {name: _reachable(name, parts) for name in parts}
    depths: dict[str, int] = {}
    for name in sorted(parts, key=lambda name: len(reach[name])):  # what a part leads to comes before it
        circle = {other for other in reach[name] if name in reach[other]}
        beyond = max((depths[other] for other in reach[name] - circle), default=0)
        depths[name] = sum(parts[other].nesting for other in circle) + beyond
    return max(depths.values())


def _reachable(start: str, parts: Mapping[str, _Outline]) -> set[str]:
    seen, pending = {start}, [start]
    while pending:
        new = parts[pending.pop()].references - seen
        seen |= new
        pending += new
    return seen


def _narrowed(schema: Any) -> Any:
    """A copy whose bounds the library can hold. What matches it matches the original."""
    if isinstance(schema, list):
        return [_narrowed(each) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    copy: dict[str, Any] = {}
    for keyword, value in schema.items():
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if keyword in ("maximum", "exclusiveMaximum") and is_number:
            copy[keyword] = _rounded_down(min(value, _WIDEST))
        elif keyword in ("minimum", "exclusiveMinimum") and is_number:
            copy[keyword] = -_rounded_down(min(-value, _WIDEST))
        elif keyword == "maxLength" and is_number:
            copy[keyword] = min(value, _LONGEST_STRING)
        elif keyword in ("const", "enum"):
            copy[keyword] = json.loads(json.dumps(value), parse_int=_exact, parse_float=_exact)
        elif keyword in _NAMING_KEYWORDS and isinstance(value, Mapping):
            copy[keyword] = {name: _narrowed(each) for name, each in value.items()}
        else:
            copy[keyword] = value if keyword in _DATA_KEYWORDS else _narrowed(value)
    return copy


def _rounded_down(bound: float) -> float:
    """The largest float that is not above the bound."""
    if bound < -_WIDEST or float(bound) <= bound:  # the library refuses the first itself
        return bound
    return math.nextafter(float(bound), -math.inf)


def _exact(written: str) -> Any:
    number = json.loads(written)
    if abs(number) > _WIDEST or float(number) != number:
        raise OptionError(f"the schema cannot be enforced: {written:.40} is too large for a const or an enum")
    return number
