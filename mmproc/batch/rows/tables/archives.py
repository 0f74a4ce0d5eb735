"""Tars and zips as tables. As in WebDataset, files whose names agree up to the first dot make one sample."""

from __future__ import annotations

import itertools
import json
import posixpath
import re
import shutil
import tarfile
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any, NamedTuple, Self

from mmproc.batch.rows.files import InputFile
from mmproc.batch.rows.kinds import (
    ARCHIVE_KINDS,
    MEDIA_FILES,
    TEXT_EXTENSIONS,
    is_hidden,
    kind_of_content,
    kind_of_name,
    name_says_nothing,
)
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.rows.tables.table import SAMPLE_ROWS, Table, TableRow, plain_name
from mmproc.batch.scratch import DiskDict
from mmproc.errors import BatchError, DecodeError, LimitError, MediaError, RequestError, SourceError
from mmproc.limits import Limits
from mmproc.media.formats import HEAD_BYTES
from mmproc.protocols.openai.responses import Failure

_MEDIA, _KEY = "image", "__key__"
_WEBDATASET_METADATA = re.compile(r"__[^/]*__(/|$)")
_SAMPLE_BYTES_IN_MEMORY = 32 * 2**20
_ROW_ERRORS = (MediaError, LimitError, RequestError)


class ArchivedFile(NamedTuple):
    """One file of a sample. It can be read until the next sample is taken."""

    name: str
    kind: str | None
    read: Callable[[], bytes]
    """Raises one of `_ROW_ERRORS` to fail its row."""
    source: str | None = None
    """Its path or URL, if it lies in a folder."""

    @property
    def column(self) -> str:
        return self.name[len(key_of(self.name)) + 1 :].lower()

    @property
    def stem(self) -> str:
        return posixpath.splitext(self.name)[0]

    @property
    def extension(self) -> str:
        return self.column.rpartition(".")[2]


Samples = Iterator[tuple[str, list[ArchivedFile]]]


def key_of(name: str) -> str:
    folder, slash, base = name.rpartition("/")
    return folder + slash + base.partition(".")[0]


def archive_table(file: InputFile, kind: str, options: RowOptions, limits: Limits) -> Table:
    samples = partial(_tar_samples if kind == "tar" else _zip_samples, file, limits)
    return samples_table(samples, file.label, options, is_webdataset=kind == "tar")


def samples_table(
    samples: Callable[[], Samples], label: str, options: RowOptions, is_webdataset: bool = False
) -> Table:
    """A row for each image, video or PDF, in the column `image`, with its sample's other files as columns.

    If the options name a file's ending as the media column, there is a row for each sample instead.
    """
    by_sample = bool(
        {options.image_column, options.video_column, options.audio_column} - {None, _MEDIA, "video"}
    )
    in_template = set(map(plain_name, options.template_columns))

    def read(columns: Sequence[str]) -> Iterator[TableRow]:
        lines = itertools.count(1)
        skipped = None
        for key, members in samples():
            sample = _Sample(key, members, columns, in_template)
            media = [member for member in members if member.kind in MEDIA_FILES]
            media = [member for member in media if member.kind != "audio"] or media  # else it is a column
            nested = [member for member in members if member.kind in ARCHIVE_KINDS]
            if media and not by_sample:
                named = [member for member in media if kind_of_name(member.name)] or media
                for member in media:
                    is_the_sample = is_webdataset and [member] == named and "." not in member.column
                    yield sample.row(next(lines), key if is_the_sample else member.name, member)
            elif media or is_webdataset:
                yield sample.row(next(lines), key, None)
            elif nested:
                cause = f"{nested[0].name} is an archive inside {label}; unpack it"
                yield TableRow(next(lines), {}, Failure("invalid_request", cause), nested[0].name)
            else:
                skipped = skipped or members[0].name
        if skipped and columns:
            warnings.warn(f"{label}: skipping files that go with no media, such as {skipped!r}", stacklevel=1)

    found = dict.fromkeys([_MEDIA, "video"])
    for row in itertools.islice(read(()), SAMPLE_ROWS):
        found |= dict.fromkeys(row.cells)
    names = [name for name in found if name not in ("id", "custom_id") or name in options.named_columns]
    return Table(names, [{_MEDIA: None}], read)


class _Sample:
    """Makes rows of a sample's files. It reads only its `.json`, and the files of the `wanted` columns."""

    def __init__(
        self, key: str, members: list[ArchivedFile], wanted: Sequence[str], in_template: set[str]
    ) -> None:
        self._key = key
        self._wanted = wanted
        self._in_template = in_template
        self._by_column = {member.column: member for member in members}
        self._by_stem: dict[str, dict[str, ArchivedFile]] = {}
        for member in members:
            self._by_stem.setdefault(member.stem, {})[member.extension] = member

    def row(self, line: int, row_id: str, media: ArchivedFile | None) -> TableRow:
        """Beside `img.v1.png`, the column `txt` is `img.v1.txt`, or else the sample's `img.txt`."""
        files = self._by_column | (self._by_stem[media.stem] if media else {})
        cells: dict[str, Any] = {_KEY: self._key} | dict.fromkeys(files)
        failure = stored = None
        try:
            if media and {_MEDIA, "video"}.intersection(self._wanted):
                cell = media.source or {"bytes": media.read(), "path": media.name}
                cells |= {_MEDIA: cell, "video": cell}
            if not (media and media.source):
                stored = cells | self._by_column
            cells = self._cells(files, cells)
        except _ROW_ERRORS as error:
            failure = Failure.of(error)
        return TableRow(line, cells, failure, row_id, stored=stored)

    def _cells(self, files: Mapping[str, ArchivedFile], given: dict[str, Any]) -> dict[str, Any]:
        """A column for each file's ending, each field of the `.json` file, and the folder's name."""
        cells = given | {name: self._decoded(files[name]) for name in self._wanted if name in files}
        if "json" in files and (not self._wanted or set(self._wanted) - {*cells, _MEDIA, "video"}):
            fields = self._decoded(files["json"])
            if isinstance(fields, dict):
                cells = {name: cell for name, cell in fields.items() if name not in (_MEDIA, "video")} | cells
            elif self._wanted:
                raise RequestError(f"{files['json'].name} is not a JSON object, so it has no fields")
        if label := posixpath.basename(posixpath.dirname(self._key)):
            cells.setdefault("label", label)
        return cells

    def _decoded(self, member: ArchivedFile) -> Any:
        if member.source and member.kind in MEDIA_FILES:
            return member.source
        content = member.read()
        if member.extension not in TEXT_EXTENSIONS and member.extension not in self._in_template:
            return content
        try:
            text = content.decode(json.detect_encoding(content)).strip()
        except UnicodeError:
            raise RequestError(f"{member.name} is not UTF-8 text; save it as UTF-8") from None
        if "\0" in text:
            raise RequestError(f"{member.name} is damaged, or is not text")
        return parsed_text(member, text)


def parsed_text(member: ArchivedFile, text: str) -> Any:
    if member.extension in ("cls", "json"):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
    return text


def _member(name: str, size: int, read: Callable[[int], bytes], limits: Limits) -> ArchivedFile:
    """`read` takes a count of bytes from the file's start."""

    def read_whole() -> bytes:
        limits.check("max_image_bytes", size, f"{name}: too many bytes to take out of an archive")
        return read(size)

    kind = kind_of_name(name)
    if name_says_nothing(name):
        try:
            kind = kind_of_content(read(min(size, HEAD_BYTES))) or kind
        except MediaError:  # it may be a picture, so it gets a row to fail
            kind = "image"
    return ArchivedFile(name, kind, read_whole)


class _CheckedHeader(tarfile.TarInfo):
    """`tarfile` takes a cut or damaged header for the end of the archive, and says nothing."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(f"the archive is cut short or damaged ({error})") from None


def _tar_samples(file: InputFile, limits: Limits) -> Samples:
    """Refuses a tar in which a picture and its caption lie apart."""
    was_media_alone = DiskDict[bool]()
    with file.open() as data, tarfile.open(fileobj=data, mode="r:*", tarinfo=_CheckedHeader) as archive:
        for key, headers in itertools.groupby(_tar_headers(archive), lambda info: key_of(info.name)):
            # A compressed tar is quick to read only forwards, so the sample's files are copied aside.
            with tempfile.SpooledTemporaryFile(_SAMPLE_BYTES_IN_MEMORY) as copies:
                members = [_copy_member(archive, info, copies, limits) for info in headers]
                is_media_alone = all(member.kind in MEDIA_FILES for member in members)
                is_new = was_media_alone.add(key, is_media_alone)
                if not is_new and not (is_media_alone and was_media_alone.get(key)):
                    raise BatchError(
                        f"{file.label}: the files of the sample {key!r} do not lie together; "
                        "pack it with tar --sort=name"
                    )
                yield key, members


def _tar_headers(archive: tarfile.TarFile) -> Iterator[tarfile.TarInfo]:
    while info := archive.next():
        archive.members.clear()  # type: ignore[attr-defined]  # or it keeps every header
        info.name = info.name.removeprefix("./")
        if not (info.isdir() or is_hidden(info.name) or _WEBDATASET_METADATA.match(info.name)):
            yield info
    _check_end(archive)


def _check_end(archive: tarfile.TarFile) -> None:
    """Any block of zeros ends a tar. Reading on finds what that hides, and checks a gzip's checksum."""
    stream = archive.fileobj
    assert stream is not None
    while chunk := stream.read(2**20):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError(
                f"data follows the zeros at byte {archive.offset:,}: it is damaged, or is several tars joined"
            )
    size = stream.tell()
    # Two blocks of zeros are filled up to a whole record: 10 KiB, or with `tar -b` a power of two.
    record = max(tarfile.RECORDSIZE, min(size & -size, 2**20))
    if size - archive.offset >= 2 * tarfile.BLOCKSIZE + record:
        raise tarfile.ReadError(f"it is only zeros from byte {archive.offset:,} on, as a broken download is")


def _copy_member(
    archive: tarfile.TarFile, info: tarfile.TarInfo, copies: IO[bytes], limits: Limits
) -> ArchivedFile:
    start = copies.seek(0, 2)
    if info.isfile() and (content := archive.extractfile(info)):
        if info.size > limits.max_image_bytes:
            copies.write(content.read(HEAD_BYTES))
        else:
            shutil.copyfileobj(content, copies)

    def read(size: int) -> bytes:
        if not info.isfile():
            raise SourceError(f"{info.name} is a link, not a file")
        copies.seek(start)
        return copies.read(size)

    return _member(info.name, info.size, read, limits)


def _zip_samples(file: InputFile, limits: Limits) -> Samples:
    with file.open() as data, zipfile.ZipFile(data) as archive:

        def read(info: zipfile.ZipInfo, size: int) -> bytes:
            try:
                with archive.open(info) as content:
                    return content.read(size)
            except (zipfile.BadZipFile, zlib.error, EOFError) as error:
                raise DecodeError(f"{info.filename} is damaged in the archive ({error})") from None
            except Exception as error:  # a password, an unknown method, or storage that fails
                raise BatchError(f"cannot read {file.label}: {error}") from None

        named = [(info.filename.replace("\\", "/"), info) for info in archive.infolist() if not info.is_dir()]
        named = [(name, info) for name, info in named if not is_hidden(name)]
        named.sort(key=lambda entry: (key_of(entry[0]), entry[0]))
        for key, entries in itertools.groupby(named, lambda entry: key_of(entry[0])):
            yield key, [_member(name, info.file_size, partial(read, info), limits) for name, info in entries]
