"""Carries a table's cells through JSON, so that they come back with their own types.

A line of the output holds the values in a readable form, and beside them their Arrow schema in base64.
"""

from __future__ import annotations

import base64
import math
import os
import re
import reprlib
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from types import ModuleType
from typing import Any
from uuid import UUID

import numpy as np

from mmproc.errors import MissingDependencyError

_DEEPEST = 48  # Arrow's formats allow 64 levels
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_CLOCK = re.compile(r"(\d\d):(\d\d)(?::(\d\d(?:\.\d+)?))?")
_MOMENT = re.compile(r"(?P<day>[^T]+)T(?P<clock>[\d:.]+)(?:Z|(?P<sign>[+-])(?P<offset>[\d:.]+))?")
_DAY_SECONDS = 86_400


class _Rounded:
    """A value as rows' digests have always had it. The output gets the `exact` text in its place."""

    exact: str


class _RoundedClock(_Rounded, str):
    """A time of day, to the microsecond."""


class _RoundedSeconds(_Rounded, float):
    """A duration, as near as a float comes."""


def import_arrow() -> ModuleType:
    try:
        import pyarrow
    except ImportError as error:
        raise MissingDependencyError(
            "Parquet, Arrow and tables of results need mmproc's 'tables' extra"
        ) from error
    return pyarrow  # type: ignore[no-any-return]


def python_values(array: Any) -> list[Any]:
    """An Arrow array's `to_pylist`, which neither fails nor rounds where Python's own types fall short.

    They end at the microsecond and at the year 9999. Such a cell comes as `to_json` would give it.
    """
    pa = import_arrow()
    if all(kind != pa.time64("ns") for _, kind in leaf_types(array.type)):
        with suppress(ValueError, OverflowError):
            return array.to_pylist()  # type: ignore[no-any-return]
    return [_python_value(scalar) for scalar in array]


def _python_value(scalar: Any) -> Any:
    pa = import_arrow()
    kind, types = scalar.type, pa.types
    if not scalar.is_valid:
        return None
    if types.is_struct(kind):
        return {name: _python_value(item) for name, item in scalar.items()}
    if types.is_map(kind):
        return list(zip(*map(python_values, scalar.values.flatten()), strict=True))
    if isinstance(scalar, pa.ListScalar):
        return python_values(scalar.values)
    if types.is_dictionary(kind):
        return _python_value(scalar.value)
    if kind == pa.time64("ns"):
        clock = pa.scalar(scalar.value // 1000, pa.time64("us")).as_py()
        if not scalar.value % 1000:
            return clock
        rounded = _RoundedClock(clock.isoformat())
        rounded.exact = f"{clock.isoformat('microseconds')}{scalar.value % 1000:03d}"
        return rounded
    try:
        return scalar.as_py()
    except (ValueError, OverflowError):
        if types.is_duration(kind):
            nanoseconds = scalar.value * 10**9 // _PER_SECOND[kind.unit]
            return _seconds(nanoseconds / 10**9, nanoseconds)
        if types.is_date(kind):
            return str(np.datetime64(scalar.value, "D" if kind == pa.date32() else "ms").astype("M8[D]"))
        if types.is_timestamp(kind):
            return _moment_as_text(scalar.value, kind)
        raise


def _moment_as_text(ticks: int, kind: Any) -> str:
    pa = import_arrow()
    if kind.unit == "ns":
        with suppress(ValueError):  # this machine may not know the time zone
            text = (
                pa.scalar(ticks // 1000, pa.timestamp("us", kind.tz)).as_py().isoformat("T", "microseconds")
            )
            end = len("2024-01-02T03:04:05.000006")
            return f"{text[:end]}{ticks % 1000:03d}{text[end:]}"
    return f"{np.datetime64(ticks, kind.unit)}{'Z' if kind.tz else ''}"


def _seconds(nearest: float, nanoseconds: int) -> float:
    if round(Fraction(str(nearest)) * 10**9) == nanoseconds:
        return nearest
    whole, part = divmod(abs(nanoseconds), 10**9)
    rounded = _RoundedSeconds(nearest)
    rounded.exact = f"{'-' if nanoseconds < 0 else ''}{whole}.{part:09d}"
    return rounded


def leaf_types(kind: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The innermost types of an Arrow type, each with the names of the fields that lead to it."""
    types = import_arrow().types
    if types.is_dictionary(kind):
        yield from leaf_types(kind.value_type, path)
    elif not kind.num_fields:
        yield path, kind
    else:
        for field in map(kind.field, range(kind.num_fields)):
            yield from leaf_types(field.type, (*path, field.name) if types.is_struct(kind) else path)


def to_json(value: Any, depth: int = 0) -> Any:
    """The value in JSON's types: bytes as base64, times as ISO text, durations as seconds, NaN as text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    match value:
        case float() if not math.isfinite(value):
            return str(value)
        case None | str() | int() | float():
            return value
        case Mapping() | list() | tuple() if depth == _DEEPEST:
            return reprlib.repr(value)
        case Mapping():
            return {str(name): to_json(item, depth + 1) for name, item in value.items()}
        case list() | tuple():
            return [to_json(item, depth + 1) for item in value]
        case bytes() | bytearray():
            return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
        case timedelta():
            microseconds = (value.days * _DAY_SECONDS + value.seconds) * 10**6 + value.microseconds
            return _seconds(value.total_seconds(), microseconds * 1000 + getattr(value, "nanoseconds", 0))
        case Decimal() | UUID() | os.PathLike():
            return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be written to the output")


def unrounded(value: Any) -> Any:
    """What `to_json` gave, with text for each time or duration that it had to round."""
    if isinstance(value, dict):
        return {name: unrounded(item) for name, item in value.items()}
    if isinstance(value, list):
        return [unrounded(item) for item in value]
    return value.exact if isinstance(value, _Rounded) else value


def from_json(value: Any, kind: Any) -> Any:
    """What `to_json` was given, as far as `pyarrow.array` needs it to make a column of the type `kind`.

    It raises rather than change a value to fit.
    """
    if value is None:
        return None
    pa = import_arrow()
    types = pa.types
    if types.is_struct(kind):
        return {field.name: from_json(value.get(field.name), field.type) for field in kind}
    if types.is_map(kind):
        return [(from_json(key, kind.key_type), from_json(item, kind.item_type)) for key, item in value]
    if types.is_dictionary(kind):
        return from_json(value, kind.value_type)
    if types.is_nested(kind):
        return [from_json(item, kind.value_type) for item in value]
    if types.is_date(kind):
        return _days(value) * (1 if kind == pa.date32() else _DAY_SECONDS * 1000)
    if types.is_timestamp(kind):
        return _ticks(_moment_in_seconds(value), kind)
    if types.is_time(kind):
        return _ticks(_clock_in_seconds(value), kind)
    if types.is_duration(kind):  # an earlier release wrote a float even where that had to round
        return round(Fraction(str(value)) * _PER_SECOND[kind.unit])
    if types.is_decimal(kind):
        return Decimal(value)
    if types.is_floating(kind):
        if isinstance(value, bool):
            raise TypeError(f"{value} is no number")
        return float(value) if isinstance(value, str) else value  # Arrow refuses to round an integer
    if kind == pa.uuid():
        return UUID(value).bytes
    if isinstance(kind, pa.BaseExtensionType):
        return from_json(value, kind.storage_type)
    return base64.b64decode(value) if is_binary(kind) else value


def _days(text: str) -> int:
    """Since 1970. Unlike Python's dates, numpy's have any year."""
    return int(np.datetime64(text, "D").astype(np.int64))


def _clock_in_seconds(text: str) -> Fraction:
    if not (clock := _CLOCK.fullmatch(text)):
        raise ValueError(f"{text} is no plain time of day")
    return int(clock[1]) * 3600 + int(clock[2]) * 60 + Fraction(clock[3] or 0)


def _moment_in_seconds(text: str) -> Fraction:
    """Since 1970. Arrow's own parser refuses an offset with seconds, as local times had before 1940."""
    if not (moment := _MOMENT.fullmatch(text)):
        raise ValueError(f"{text} is no date and time")
    local = _days(moment["day"]) * _DAY_SECONDS + _clock_in_seconds(moment["clock"])
    offset = _clock_in_seconds(moment["offset"] or "00:00")
    return local + offset if moment["sign"] == "-" else local - offset


def _ticks(seconds: Fraction, kind: Any) -> int:
    ticks = seconds * _PER_SECOND[kind.unit]
    if ticks.denominator != 1:
        raise ValueError(f"{kind} is too coarse")
    return int(ticks)


def is_binary(kind: Any) -> bool:
    types = import_arrow().types
    checks = (types.is_binary, types.is_large_binary, types.is_fixed_size_binary, types.is_binary_view)
    return any(check(kind) for check in checks)


def encode_schema(types: Mapping[str, Any]) -> str | None:
    """Columns' Arrow types as text. None if there are none."""
    if not types:
        return None
    return base64.b64encode(zlib.compress(import_arrow().schema(types.items()).serialize())).decode()


def infer_schema(cells: Mapping[str, Any]) -> str | None:
    """For an input that states no types: the schema of those cells whose type JSON would lose."""
    special = (date, time, timedelta, Decimal, bytes)
    return encode_schema({name: _type_of(cell) for name, cell in cells.items() if isinstance(cell, special)})


def _type_of(cell: Any) -> Any:
    pa = import_arrow()
    kind = pa.scalar(cell).type
    if getattr(cell, "nanosecond", 0):  # pandas' types, which Arrow takes for Python's
        return pa.timestamp("ns", kind.tz)
    return pa.duration("ns") if getattr(cell, "nanoseconds", 0) else kind


@lru_cache(64)
def decode_schema(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    pa = import_arrow()
    schema = pa.ipc.read_schema(pa.py_buffer(zlib.decompress(base64.b64decode(text))))
    return dict(zip(schema.names, schema.types, strict=True))
