"""A job's open input, which gives each row a unique id, a digest and a position."""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from mmproc.batch.cells import infer_schema, to_json
from mmproc.batch.rows.files import InputFile
from mmproc.batch.rows.kinds import TABLE_KINDS, kind_of_name, media_urls
from mmproc.batch.rows.row import RawRow, Row, Unreadable, digest_of, own_id
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.scratch import DiskDict
from mmproc.processing.examples import MEDIA_FIELDS, without_empty_media
from mmproc.protocols.openai.responses import Failure


@dataclass
class RowSource:
    """Iterating reads the input from its start."""

    read: Callable[[], Iterable[RawRow]]
    options: RowOptions
    base_dir: Path
    """Where relative media paths start."""
    repeatable: bool = True
    """Whether it can be read more than once."""
    files: Sequence[InputFile] = ()
    """Those that the rows are read from, not those that they name."""
    pattern: str | None = None
    """What found those files in `base_dir`, if they are local and were not named."""
    location: str | None = None
    """The path, pattern or URL that it was opened with. None for rows in memory or on a pipe."""
    without_media: int = 0
    """How many rows were let through with empty media fields, once it has been read to the end."""

    def __iter__(self) -> Iterator[Row]:
        return self._rows(with_urls=True)

    def without_urls(self) -> Iterator[Row]:
        """For a pass that runs no row, and so need not search them for what to download."""
        return self._rows(with_urls=False)

    def _rows(self, with_urls: bool) -> Iterator[Row]:
        ids = _UniqueIds()
        position = without_media = 0
        for raw in self.read():
            position = max(position + 1, raw.line)  # its line, unless several rows share one
            value = self.options.with_defaults(raw.value)
            sent = value
            if self.options.allow_text_only:
                sent = _without_empty_media(value)
                without_media += _has_media_field(value) and not _has_media_field(sent)
            digest, payload, carried = _contents(raw, value, sent)
            row_id, duplicate = ids.claim(raw)
            if duplicate and not isinstance(payload, Failure):
                payload = duplicate
            is_window = raw.duration is not None  # one download serves all windows
            urls = media_urls(value) if with_urls and not is_window else []
            origin = raw, self.options
            yield Row(row_id, raw.line, digest, payload, (position,), carried, urls, origin, raw.document)
        self.without_media = without_media

    def would_read(self, path: Path) -> bool:
        """Whether a file is one of those of rows, or would be found with them on the next run."""
        real = path.resolve()
        if self.pattern and real.is_relative_to(self.base_dir.resolve()):
            name = real.relative_to(self.base_dir.resolve()).as_posix()
            if kind_of_name(name) in TABLE_KINDS and fnmatch(name, self.pattern.replace("**/", "*")):
                return True
        local = [file.folder.base_dir / file.name for file in self.files if file.folder.is_local]
        return real in map(Path.resolve, local)

    def check_unchanged(self) -> None:
        """Refuse if a file of rows has been written to since it was opened."""
        for file in self.files:
            file.check_unchanged()


class _UniqueIds:
    """A repeated id becomes `ID#LINE`, and more repeats on that line `ID#LINE-2`, `ID#LINE-3` and so on."""

    def __init__(self) -> None:
        self._line_by_id = DiskDict[int]()
        self._rows_name_their_ids = True  # as the last readable row did
        self._line = 0
        self._repeats_on_line = Counter[str]()

    def claim(self, raw: RawRow) -> tuple[str, Failure | None]:
        """The row's id, and its failure if that is a repeat."""
        wanted = self._wanted(raw)
        if self._line_by_id.add(wanted, raw.line):
            return wanted, None
        if wanted == raw.default_id and raw.spare_id and self._line_by_id.add(raw.spare_id, raw.line):
            return raw.spare_id, None

        if raw.line != self._line:
            self._line = raw.line
            self._repeats_on_line.clear()
        while True:
            self._repeats_on_line[wanted] += 1
            repeat = self._repeats_on_line[wanted]
            row_id = f"{wanted}#{raw.line}" if repeat == 1 else f"{wanted}#{raw.line}-{repeat}"
            if self._line_by_id.add(row_id, raw.line):
                break
        message = f"the id {wanted!r} is already on line {self._line_by_id.get(wanted)}"
        return row_id, Failure("duplicate_id", message)

    def _wanted(self, raw: RawRow) -> str:
        given_id, default_id = own_id(raw.value), raw.default_id
        if isinstance(raw.value, Mapping):
            self._rows_name_their_ids = given_id is not None
        elif self._rows_name_their_ids:  # a later row may name this number as its id
            default_id = f"line-{raw.line}"
        return given_id or default_id


def _without_empty_media(row: Any) -> Any:
    if not isinstance(row, Mapping):
        return row
    body = row.get("body")
    return without_empty_media(
        {**row, "body": without_empty_media(body)} if isinstance(body, Mapping) else row
    )


def _has_media_field(row: Any) -> bool:
    return isinstance(row, Mapping) and not row.keys().isdisjoint(MEDIA_FIELDS)


def _contents(raw: RawRow, value: Any, sent: Any) -> tuple[str, bytes | Failure, dict[str, Any] | None]:
    """A row's digest, its payload of what is `sent`, and the fields that it carries to the output."""
    if isinstance(value, Unreadable):
        return digest_of(value.text), Failure("invalid_json", value.cause), None
    try:
        carried = _carried(raw)
        digest = digest_of([value, carried["kept"]] if raw.kept else value)
        plain = dict(sent) if isinstance(sent, Mapping) else sent
        return digest, raw.failure or pickle.dumps(plain, protocol=5), carried
    except Exception as error:  # from the caller's own objects, such as a lazily loaded PIL image
        return (
            digest_of(None),
            Failure("invalid_request", f"the row cannot be sent to a worker: {error}"),
            None,
        )


def _carried(raw: RawRow) -> dict[str, Any]:
    carried: dict[str, Any] = {} if raw.duration is None else {"duration": raw.duration}
    if raw.kept:
        carried["kept"] = to_json(raw.kept)
        if schema := raw.kept_schema or infer_schema(raw.kept):
            carried["kept_schema"] = schema
    if isinstance(raw.value, Mapping):
        body, metadata = raw.value.get("body"), raw.value.get("metadata")
        if metadata is None and isinstance(body, Mapping):
            metadata = body.get("metadata")
        if metadata is not None:
            carried["metadata"] = to_json(metadata)
    return carried
