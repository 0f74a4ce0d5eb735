"""How earlier releases read a row that is now read better, so that their outputs still resume.

A finished line holds its row's id and digest. Where neither fits the row as it is read today, the ledger asks
here what d492f83 or ae4778e made of it. The readers only say where a row came from. Users' outputs hold
digests of these spellings, so they must never change.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mmproc.batch.cells import to_json
from mmproc.batch.rows.kinds import TEXT_EXTENSIONS, media_kind
from mmproc.batch.rows.row import RawRow, Row, digest_of, own_id
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.rows.tables.archives import ArchivedFile, parsed_text
from mmproc.batch.rows.tables.rows import TableRows, as_text, id_in, media_field
from mmproc.batch.rows.tables.table import TableRow
from mmproc.batch.scratch import DiskDict
from mmproc.errors import MMProcError
from mmproc.processing.examples import is_empty
from mmproc.processing.spellings import as_list, holds_objects

_MOST_REPEATS = 10_000  # d492f83 took cubic time over repeated ids, so no output has more
# A cache file of `datasets`, and the metadata in a WebDataset.
_RETIRED = re.compile(r"(^|/)cache-[^/]*\.arrow#|(^|#)__[^/]*__(/|$)")


class ReleasedRow(NamedTuple):
    """One way in which a release read a row."""

    id: str
    content: Callable[[], Any]
    """Gives what the digest was taken of. It may be slow, and holds only until the next row is read."""

    def digest(self) -> str:
        try:
            return digest_of(self.content())
        except Exception:  # from the caller's own objects; the row then failed under this digest
            return digest_of(None)


class ReleasedRows:
    """Follows one pass over a job's input, and has to be asked about each row in turn."""

    def __init__(self) -> None:
        self._archived_ids = DiskDict[bool]()

    def of(self, row: Row) -> Iterator[ReleasedRow]:
        """The row's earlier readings, latest first. Nothing is worked out until they are iterated."""
        if row.origin is None:
            return iter(())
        raw, options = row.origin
        if raw.page is None:
            return _readings(raw, options, row.id)
        return _page_readings(raw, options, self._repeat_suffix(raw))

    def _repeat_suffix(self, raw: RawRow) -> str:
        """ae4778e took the pages of a document for duplicates, if an earlier archive had one of its name."""
        assert raw.page is not None
        document, suffix, repeat = raw.page.document, "", 0
        while raw.spare_id and not self._archived_ids.add(
            f"{_name(document)}#{raw.page.number}{suffix}", True
        ):
            repeat += 1
            suffix = f"#{raw.line}" if repeat == 1 else f"#{raw.line}-{repeat}"
        return suffix


def is_retired(row_id: str) -> bool:
    """Whether a release made this row of a file that is no sample. An output may still hold it."""
    return _RETIRED.search(row_id) is not None


def with_released_cells(row: Row) -> Row:
    """The row for a job that a release began. It keeps class labels as numbers, as the finished lines do."""
    raw = row.origin[0] if row.origin else None
    if raw is None or raw.table_row is None or not row.carried or "kept" not in row.carried:
        return row
    rows, table_row = raw.table_row
    stored = {
        name: to_json(table_row.stored.get(column))
        for name, column in rows.columns.kept.items()
        if column in rows.table.decoded and table_row.stored
    }
    return row._replace(carried={**row.carried, "kept": row.carried["kept"] | stored})


def _readings(raw: RawRow, options: RowOptions, row_id: str) -> Iterator[ReleasedRow]:
    yield ReleasedRow(_changed_id(raw) or row_id, lambda: _content(*_value_and_kept(raw, options), options))

    # d492f83 read a Hugging Face dataset as an iterable, and spelt the third `a` on line 7 `a#7#7`.
    if raw.table_row and (item_at := raw.table_row[0].table.item_at):
        index = raw.table_row[1].line - 1
        yield ReleasedRow(_name(raw), lambda: _with_defaults(item_at(index), options))
    name, mark, repeat = row_id.rpartition(f"#{raw.line}-")
    if mark and row_id != _name(raw) and repeat.isdecimal() and int(repeat) <= _MOST_REPEATS:
        yield ReleasedRow(name + f"#{raw.line}" * int(repeat), lambda: _with_defaults(raw.value, options))


def _page_readings(raw: RawRow, options: RowOptions, suffix: str) -> Iterator[ReleasedRow]:
    """ae4778e split only a table's or a folder's image, if its name or bytes told. d492f83 split none."""
    page = raw.page
    assert page is not None
    name = _changed_id(page.document) or _name(page.document)
    value, kept = _value_and_kept(page.document, options)
    image = value.get("image")
    was_split = (
        page.is_in_table and not isinstance(image, list | tuple) and media_kind(image) in ("pdf", "tiff")
    )
    if was_split:
        fields = {field: cell for field, cell in value.items() if field not in ("image", "id")}
        fields |= {"document": image, "custom_id": f"{name}#page={page.number}", "pages": str(page.number)}
        if page.is_pdf and options.dpi is not None:
            fields["dpi"] = options.dpi
        yield ReleasedRow(fields["custom_id"] + suffix, lambda: _content(fields, kept, options))
    if page.number == 1 and not (was_split and (page.is_pdf or suffix)):  # one line stood for the whole file
        yield from _readings(page.document, options, name)


def _name(raw: RawRow) -> str:
    return own_id(raw.value) or raw.default_id


def _content(value: Any, kept: Mapping[str, Any] | None, options: RowOptions) -> Any:
    row = _with_defaults(value, options)
    return [row, to_json(kept)] if kept else row


def _with_defaults(row: Any, options: RowOptions) -> Any:
    if not isinstance(row, Mapping):
        return row
    if options.prompt is not None and all(row.get(name) is None for name in ("prompt", "messages", "body")):
        row = {**row, "prompt": options.prompt}
    return row if options.system is None else _with_system(row, options.system)


def _with_system(row: Mapping[str, Any], system: str) -> Mapping[str, Any]:
    """Only `messages` were searched for a system message of the row's own."""
    body, messages = row.get("body"), row.get("messages")
    if isinstance(body, Mapping) and "body" not in body:
        return {**row, "body": _with_system(body, system)}
    if not isinstance(messages, list | tuple):
        return row if row.get("system") is not None else {**row, "system": system}
    roles = [message.get("role") for message in messages if isinstance(message, Mapping)]
    if not messages or "system" in roles or "developer" in roles:
        return row
    return {**row, "messages": [{"role": "system", "content": system}, *messages]}


# Tables, as ae4778e read them


def _changed_id(raw: RawRow) -> str | None:
    """The id, if it came from a cell that now reads otherwise."""
    if raw.table_row is None or (column := raw.table_row[0].columns.id) is None:
        return None
    with suppress(MMProcError):
        row_id = id_in(_cells(*raw.table_row).get(column)) or raw.default_id
        return None if row_id == _name(raw) else row_id
    return None


def _value_and_kept(raw: RawRow, options: RowOptions) -> tuple[Any, Mapping[str, Any] | None]:
    """The row before the job's prompt and system message were added, and its kept cells."""
    if raw.table_row is None:
        return raw.value, None
    rows, cells = raw.table_row[0], _cells(*raw.table_row)
    value = _request(rows, cells, options)
    if raw.file is not None:
        value = raw.file.with_paths_beside(value)
    if value.get("document") is not None:
        value = options.with_document_defaults(value)
    return value, {name: cells.get(column) for name, column in rows.columns.kept.items()}


def _cells(rows: TableRows, row: TableRow) -> Mapping[str, Any]:
    """As they are stored. An archive's text was all taken for UTF-8, and its JSON's fields were cells."""
    if row.stored is None:
        return row.cells  # type: ignore[no-any-return]
    files = {name: cell for name, cell in row.stored.items() if isinstance(cell, ArchivedFile)}
    cells = {name: None if name in files else cell for name, cell in row.stored.items()}
    for name in files.keys() & {*rows.columns.used, "json"}:
        with suppress(MMProcError):
            cells[name] = content = files[name].read()
            if files[name].extension in TEXT_EXTENSIONS:
                cells[name] = parsed_text(files[name], content.decode("utf-8-sig", errors="replace").strip())
    fields = cells["json"] if "json" in files and isinstance(cells["json"], dict) else {}
    return {name: cell for name, cell in fields.items() if name not in ("image", "video")} | cells


def _request(rows: TableRows, cells: Mapping[str, Any], options: RowOptions) -> dict[str, Any]:
    """The row as a JSON row would have spelt it, up to its first fault."""
    columns, value = rows.columns, rows.own_fields(cells)
    request = {}
    if not rows.table.holds_requests and options.prompt is None:  # a job's prompt was for every row
        fields = ("prompt", "system") if "prompt" in columns.request else ("messages",)
        request = {field: columns.request[field] for field in fields if field in columns.request}
    media = columns.media
    if columns.likeliest_media is not None:  # it was read beside all messages but those of `messages`
        has_messages = "messages" in (columns.request if rows.table.holds_requests else request)
        media = {} if has_messages else columns.likeliest_media

    with suppress(MMProcError, ValueError, RecursionError):
        if columns.id is not None:
            value["custom_id"] = id_in(cells.get(columns.id))
        if options.prompt_template is not None:
            value["prompt"] = rows.filled(options.prompt_template, cells)
        for field, column in request.items():
            if not is_empty(cell := cells.get(column)):
                value[field] = cell if field == "messages" else as_text(cell)
            elif field != "system":
                return value
        if request and isinstance(value.get("messages"), str):
            value["messages"] = json.loads(value.pop("messages"))
        for column, kind in media.items():
            if kind == "audio":  # which no release read
                continue
            if is_empty(cell := cells.get(column)):
                return value
            value |= media_field("", as_list(cell) if holds_objects(cell) else cell, kind)
    return value
