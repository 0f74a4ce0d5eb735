"""Arrow's cells as the values that they stand for: class labels by name, and JSON parsed."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from mmproc.batch.cells import import_arrow, python_values
from mmproc.batch.rows.tables.table import TableRow
from mmproc.protocols.openai.responses import Failure

Convert = Callable[[Any], Any]
"""Takes a cell that is not null."""

_LIST_FEATURES = ("List", "LargeList", "Sequence")


def decoded_records(table: Any) -> list[dict[str, Any]]:
    """The rows of an Arrow table or batch, with `decoders` applied. A cell that they cannot read stays."""
    decode = decoders(table.schema)
    return [decoded_row(TableRow(0, cells), decode).cells for cells in python_rows(table)]


def python_rows(batch: Any) -> list[dict[str, Any]]:
    columns = dict(zip(batch.schema.names, map(python_values, batch.columns), strict=True))
    return [{name: cells[index] for name, cells in columns.items()} for index in range(batch.num_rows)]


def decoders(schema: Any, parse_json: bool = True) -> dict[str, Convert]:
    """A function for each column that holds class labels or JSON, at any depth."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", b"{}"))
    features = described.get("info", {}).get("features") or {}

    def for_leaf(kind: Any, feature: Mapping[str, Any]) -> Convert | None:
        if feature.get("_type") == "ClassLabel" and feature.get("names"):
            return partial(_label_name, feature["names"])
        is_json = feature.get("_type") == "Json" or getattr(kind, "extension_name", None) == "arrow.json"
        return json.loads if is_json and parse_json else None

    found = {field.name: _converter(field.type, features.get(field.name), for_leaf) for field in schema}
    return {name: convert for name, convert in found.items() if convert}


def decoded_row(row: TableRow, decode: Mapping[str, Convert]) -> TableRow:
    """The row with `decoders` applied. It fails if one of them cannot read its cell."""
    if not decode:
        return row
    cells, failure = dict(row.cells), None
    for name in decode.keys() & cells.keys():
        try:
            cells[name] = _applied(decode[name], cells[name])
        except (ValueError, RecursionError) as error:
            failure = Failure("invalid_request", f"the cell in the column {name!r} cannot be read: {error}")
    return row._replace(cells=cells, failure=failure, released=row.cells)


def short_floats(row: TableRow, names: list[str]) -> TableRow:
    """The row with its float32 cells shown as 0.1, and not as 0.10000000149011612."""
    shown = {name: str(np.float32(row.cells[name])) for name in names if row.cells[name] is not None}
    return row._replace(shown=shown, released=row.released or row.cells) if shown else row


def nested_types(kind: Any) -> Iterator[Any]:
    """The type itself, and every type within it."""
    yield kind
    for index in range(kind.num_fields):
        yield from nested_types(kind.field(index).type)


def _converter(
    kind: Any, feature: Any, for_leaf: Callable[[Any, Mapping[str, Any]], Convert | None]
) -> Convert | None:
    """What applies `for_leaf`'s functions throughout a cell. None if it has none for this type.

    `feature` is how `datasets` describes the type. Its lists are passed over, since older versions store
    a list of structs as a struct of lists.
    """
    types = import_arrow().types
    while isinstance(feature, list) or (isinstance(feature, dict) and feature.get("_type") in _LIST_FEATURES):
        feature = feature[0] if isinstance(feature, list) else feature["feature"]
    feature = feature or {}
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type, feature.get(field.name), for_leaf) for field in kind}
        if not any(fields.values()):
            return None
        return lambda cell: {name: _applied(fields.get(name), value) for name, value in cell.items()}
    if types.is_map(kind):
        key, item = (_converter(part, None, for_leaf) for part in (kind.key_type, kind.item_type))
        if not (key or item):
            return None
        return lambda cell: [(_applied(key, name), _applied(item, value)) for name, value in cell]
    if hasattr(kind, "value_field"):  # any kind of list
        each = _converter(kind.value_type, feature, for_leaf)
        return (lambda cell: [_applied(each, value) for value in cell]) if each else None
    return for_leaf(kind, feature)


def _applied(convert: Convert | None, cell: Any) -> Any:
    return cell if convert is None or cell is None else convert(cell)


def _label_name(names: list[str], label: Any) -> Any:
    if not isinstance(label, int | np.integer):  # a transform has already changed it
        return label
    if label >= len(names):
        raise ValueError(f"its label is {label}, and the dataset has only {len(names)} classes")
    return names[label] if label >= 0 else None  # -1 marks an example with no label
