"""Makes a job's rows of a table's."""

from __future__ import annotations

import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from mmproc.batch.cells import encode_schema, to_json
from mmproc.batch.rows.kinds import field_for, media_kind
from mmproc.batch.rows.requests import request_fields
from mmproc.batch.rows.row import RawRow, as_id
from mmproc.batch.rows.row_options import QUESTION_FIELDS, TEMPLATE_FIELD, RowOptions
from mmproc.batch.rows.tables.table import Table, TableRow, choose_columns, name_one, plain_name
from mmproc.errors import MMProcError, RequestError, SourceError, located
from mmproc.processing.examples import (
    ALLOW_TEXT_ONLY,
    MEDIA_FIELDS,
    OPTION_FIELDS,
    decoded,
    is_empty,
    listed_sources,
    read_example,
    seconds,
    spells_messages,
)
from mmproc.processing.kinds import kind_named
from mmproc.processing.spellings import holds_objects, plain_data
from mmproc.protocols.openai.responses import Failure

_TAG = re.compile(f"<({'|'.join(sorted(set(MEDIA_FIELDS.values()) - {'document'}))})>")
_WINDOWS_ROOT = re.compile(r"[a-zA-Z]:[\\/]|\\\\")


class TableRows:
    """A table with its columns chosen. Errors call it `label`, and `file_name` tells it from others."""

    def __init__(self, table: Table, options: RowOptions, label: str, file_name: str | None = None) -> None:
        with located(label):
            self.columns = choose_columns(table, options)
        self.table = replace(table, sample=())  # which may be large
        self._options = options
        self._file_name = file_name
        self._id_prefix = "row-" if self.columns.id else ""  # a bare number may be another row's id
        if file_name:
            self._id_prefix = f"{file_name}#row="
        types = {name: table.type_of(column) for name, column in self.columns.kept.items() if table.type_of}
        self._kept_schema = encode_schema({name: kind for name, kind in types.items() if kind is not None})

    def read(self) -> Iterator[RawRow]:
        numbers = itertools.count(1)
        for row in self.table.read(self.columns.used):
            default_id = row.default_id or f"{self._id_prefix}{next(numbers)}"
            if not isinstance(row.cells, Mapping):
                yield RawRow(row.line, default_id, row.cells)
                continue
            value, failure = self._request(row)
            kept = {name: row.cells.get(column) for name, column in self.columns.kept.items()}
            spare_id = f"{self._file_name}#{row.default_id}" if self._file_name and row.default_id else None
            schema, source = self._kept_schema, (self, row)
            yield RawRow(row.line, default_id, value, failure, kept, schema, spare_id, table_row=source)

    def own_fields(self, cells: Mapping[str, Any]) -> dict[str, Any]:
        """What a JSON row spells itself, and no column replaces."""
        if not self.table.holds_requests:
            return {}
        replaced = [*self.columns.media, *MEDIA_FIELDS] if self.columns.media else []
        if cells.get("document") is None:  # so these are columns of the user's own
            replaced += OPTION_FIELDS
        if self.columns.id is not None:
            replaced.append("id")
        return {name: cell for name, cell in request_fields(cells).items() if name not in replaced}

    def _request(self, row: TableRow) -> tuple[dict[str, Any], Failure | None]:
        """The row as a JSON row would spell it, as far as it could be made."""
        cells, columns = {**row.cells, **row.shown} if row.shown else row.cells, self.columns
        value = self.own_fields(cells)
        try:
            if columns.id is not None:
                value["custom_id"] = id_in(cells.get(columns.id))
            if row.failure:
                return value, row.failure
            value |= self._question(cells, value)
            value |= self._media({**row.cells, **row.media} if row.media else row.cells, value)
            if (template := self._options.prompt_template) and _could_pass_for_markup(
                template, value["prompt"]
            ):
                value["prompt"] = self._as_messages(template, cells, value)
            if columns.times:
                value |= self._times(cells, value)
            if columns.suspects and not self._options.allow_text_only and not self._media_kinds(value):
                raise RequestError(f"the row has no media: {name_one(columns.suspects)}; {ALLOW_TEXT_ONLY}")
        except MMProcError as error:
            return value, Failure.of(error)
        return value, None

    def _question(self, cells: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        """The row's own question and what goes with it. `given` has what a JSON row spells itself."""
        if self._options.prompt_template is not None:
            return {"prompt": self.filled(self._options.prompt_template, cells)}
        request = self.columns.request
        if not request:
            return {}
        question = next(iter(request.values()))
        if is_empty(cells.get(question)) and self._options.prompt is None and not self.table.holds_requests:
            raise RequestError(f"the cell in the column {question!r} is empty")
        return {
            field: _request_cell(field, cells[column])
            for field, column in request.items()
            if field not in given and not is_empty(cells.get(column))
        }

    def filled(self, template: str, cells: Mapping[str, Any]) -> str:
        def fill(match: re.Match[str]) -> str:
            return match[0][0] if match[1] is None else as_text(cells.get(self.columns.template[match[1]]))

        return TEMPLATE_FIELD.sub(fill, template)

    def _as_messages(self, template: str, cells: Mapping[str, Any], value: Mapping[str, Any]) -> list[Any]:
        """The prompt with a bare part for each item, beside which a tag that came from a cell is text."""
        media = {name: cell for name, cell in value.items() if name in MEDIA_FIELDS and cell is not None}
        parts = read_example({**media, "prompt": "?"}).messages[0]["content"][:-1]
        slots = ["image" if part["type"] == "document" else part["type"] for part in parts]
        tags = [tag for tag in _TAG.finditer(template) if tag[1] in slots]
        content = [{"type": slot} for slot in slots if slot not in [tag[1] for tag in tags]]
        start = 0
        for tag in tags:
            content += [*self._text_part(template[start : tag.start()], cells), {"type": tag[1]}]
            start = tag.end()
        content += self._text_part(template[start:], cells)
        return [{"role": "user", "content": content}]

    def _text_part(self, template: str, cells: Mapping[str, Any]) -> list[dict[str, str]]:
        text = self.filled(template, cells)
        return [{"type": "text", "text": text}] if text else []

    def _media(self, cells: Mapping[str, Any], value: Mapping[str, Any]) -> dict[str, Any]:
        """The row's media fields. Empty ones are there only if all are, for the row's reader to judge."""
        fields: dict[str, Any] = {}
        previous = None
        for column, field in self.columns.media.items():
            cell = listed_sources(cells.get(column))
            if is_empty(cell) or cell is previous:  # an archive offers one file under two names
                continue
            previous = cell
            more = media_field(column, cell, field)
            if twice := fields.keys() & more.keys():
                raise RequestError(
                    f"two columns hold the row's {min(twice)}: {name_one([*self.columns.media])}"
                )
            fields |= more
        if fields or not self.columns.media:
            return fields
        has_messages = any(
            holds_objects(value.get(name)) or name == "body" for name in value.keys() & QUESTION_FIELDS
        )
        if not has_messages and not self._options.allow_text_only:
            column = next(iter(self.columns.media))
            raise SourceError(f"the cell in the column {column!r} is empty; {ALLOW_TEXT_ONLY}")
        return {field or "image": None for field in self.columns.media.values()}

    def _times(self, cells: Mapping[str, Any], value: Mapping[str, Any]) -> dict[str, Any]:
        """Beside no video or audio, a column such as `start_time` is one of the user's own."""
        times = {field: cells.get(column) for field, column in self.columns.times.items()}
        times = {field: cell for field, cell in times.items() if not is_empty(cell)}
        if not times or self._media_kinds(value).isdisjoint(OPTION_FIELDS["start_time"]):
            return {}
        return {field: seconds(field, cell) for field, cell in times.items()}

    def _media_kinds(self, value: Mapping[str, Any]) -> set[str]:
        row = self._options.with_defaults(value)
        body = row.get("body")
        return read_example({**row, **body} if isinstance(body, Mapping) else row).media_kinds


def _could_pass_for_markup(template: str, prompt: str) -> bool:
    """Whether the cells gave the filled template a tag such as `<image>`, or made it spell messages."""
    if template.lstrip().startswith("[{{"):  # the template itself spells messages
        return False
    return spells_messages(prompt) or ("<" in prompt and _TAG.findall(prompt) != _TAG.findall(template))


def id_in(cell: Any) -> str | None:
    return as_id(cell) or as_text(cell) or None


def _request_cell(field: str, cell: Any) -> Any:
    """Nested data is decoded here, where the paths in it can still be made to start beside the table."""
    if field == "add_generation_prompt":
        return decoded(field, cell.lower() if isinstance(cell, str) else plain_data(cell))
    if field in ("prompt", "completion", "system") and not (spells_messages(cell) or _is_messages(cell)):
        return as_text(cell)
    return decoded(field, cell)


def _is_messages(cell: Any) -> bool:
    return isinstance(cell, Mapping) or (holds_objects(cell) and isinstance(cell[0], Mapping))


def as_text(cell: Any) -> str:
    try:
        value = to_json(cell)
    except TypeError as error:
        raise RequestError(f"a cell that should be text is not: {error}") from None
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


def media_field(column: str, cell: Any, field: str | None) -> dict[str, Any]:
    """A media cell as a field of a row. A list under `video` is one clip's frames, unless it holds videos."""
    kind = media_kind(cell)
    if not isinstance(cell, list):
        return {field or field_for(kind): _source(column, cell)}
    sources = [_source(column, item) for item in cell]
    modality = "video" if kind is None and plain_name(column) == "videos" else field_for(kind)
    if modality == "image":
        return {field or "image": sources}
    return {kind_named(modality).spellings[0].fields[-1]: sources}  # the field for several


def _source(column: str, cell: Any) -> Any:
    if (
        isinstance(cell, Mapping) and cell.keys() & {"bytes", "path"} and "array" not in cell
    ):  # Hugging Face's struct
        cell = cell.get("bytes") or cell.get("path")
    if is_empty(cell):
        raise SourceError(f"the cell in the column {column!r} has an empty entry")
    if not isinstance(cell, str):
        return cell
    text = cell.strip()
    if _WINDOWS_ROOT.match(text) and not os.path.exists(text):
        raise SourceError(
            f"{text:.200} is a path on a Windows machine; make it relative to the table's folder"
        )
    return text if "://" in text else text.replace("\\", "/")
