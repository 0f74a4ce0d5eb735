"""Finds the one Arrow type that holds a column of results. Where there is none, the column is text."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from typing import Any, NamedTuple

from mmproc.batch.cells import decode_schema, from_json, import_arrow, is_binary, leaf_types

_MOST_FIELDS = 256  # objects with more keys than this are dictionaries of data, not records


class Cell(NamedTuple):
    """A value in JSON's types. Any type that its input stated is the field `name` of the encoded `schema`."""

    value: Any
    schema: str | None = None
    name: str = ""


class ColumnType:
    """The type of a column, as far as its cells have been seen. It holds each of them unchanged."""

    def __init__(self) -> None:
        self._type = import_arrow().null()
        self._is_mixed = False
        self._tried: set[Any] = set()  # the types in which this pass has tried values

    def widen(self, cells: Sequence[Cell]) -> None:
        """Take in more cells."""
        if self._is_mixed or all(cell == Cell(None) for cell in cells):
            return
        pa = import_arrow()
        stated = [decode_schema(cell.schema).get(cell.name) for cell in cells]
        plain = [cell.value for cell, kind in zip(cells, stated, strict=True) if kind is None]
        try:
            kinds = {self._type, *stated, *_inferred_types(plain)} - {None}
            schemas = [pa.schema({"column": kind}) for kind in kinds]
            self._type = pa.unify_schemas(schemas, promote_options="permissive").field(0).type
            values = [cell.value for cell in cells]
            self._is_mixed = _would_be_misread(kinds) or not _holds(self._type, values)
            self._tried.add(self._type)
        except (pa.ArrowException, ArithmeticError, ValueError, TypeError, AttributeError):
            self._is_mixed = True

    def end_pass(self) -> bool:
        """Whether the type is settled. If it grew on the way, the first cells must be taken in again."""
        tried, self._tried = self._tried, set()
        return self._is_mixed or len(tried) <= 1

    @property
    def arrow_type(self) -> Any:
        return import_arrow().string() if self._is_mixed else self._type


def to_array(values: Sequence[Any], kind: Any) -> Any:
    """The values as an Arrow array of a type that `ColumnType` chose."""
    pa = import_arrow()
    if kind in (pa.string(), pa.large_string()):
        return pa.array([None if value is None else as_text(value) for value in values], kind)
    return pa.array([from_json(value, kind) for value in values], kind)


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON. What UTF-8 cannot hold, as in a file's name, is escaped."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _inferred_types(values: Sequence[Any]) -> Iterator[Any]:
    """One for each Python type among the values, since together Arrow would read True as 1.0."""
    for python_type in set(map(type, values)):
        yield import_arrow().array([value for value in values if type(value) is python_type]).type


def _would_be_misread(kinds: Iterable[Any]) -> bool:
    """Arrow joins text with bytes, and decimals with floats. Text is no base64, and a float would round."""
    types = import_arrow().types
    leaves = [leaf for kind in kinds for leaf in leaf_types(kind)]

    def paths(*checks: Callable[[Any], bool]) -> set[tuple[str, ...]]:
        return {path for path, kind in leaves if any(check(kind) for check in checks)}

    texts = paths(types.is_string, types.is_large_string, types.is_string_view)
    return bool(texts & paths(is_binary) or paths(types.is_decimal) & paths(types.is_floating))


def _holds(kind: Any, values: Sequence[Any]) -> bool:
    """Found by trying, which may raise: only Arrow knows what it cannot write to Parquet or read back."""
    if not _fits_in_parquet(kind):
        return False
    pa, parquet = import_arrow(), import_module("pyarrow.parquet")
    array, file = to_array(values, kind), pa.BufferOutputStream()
    parquet.write_table(pa.table({"column": array}), file, compression="none")
    parquet.ParquetFile(file.getvalue()).read(use_threads=False)
    return bool(array.type == kind)  # a dictionary's indices may have had to grow


def _fits_in_parquet(kind: Any) -> bool:
    if import_arrow().types.is_struct(kind) and not 0 < kind.num_fields <= _MOST_FIELDS:
        return False
    return all(_fits_in_parquet(kind.field(index).type) for index in range(kind.num_fields))
