"""Reads a folder or a pattern as the tool that wrote it would: which files give rows, and with what cells."""

from __future__ import annotations

import itertools
import json
import posixpath
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any
from urllib.parse import unquote

from mmproc.batch.rows.files import Folder, InputFile
from mmproc.batch.rows.kinds import (
    ARCHIVE_KINDS,
    MEDIA_FILES,
    TABLE_KINDS,
    TEXT_EXTENSIONS,
    field_for,
    kind_of_content,
    kind_of_name,
    name_says_nothing,
)
from mmproc.batch.rows.readers import Reader, embeds_media, numbered, shard_reader
from mmproc.batch.rows.row import RawRow
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.rows.sources import RowSource
from mmproc.batch.rows.tables.archives import ArchivedFile, Samples, key_of, samples_table
from mmproc.batch.rows.tables.rows import TableRows
from mmproc.errors import BatchError, MMProcError, OptionError, SourceError, located
from mmproc.limits import Limits

Kinds = dict[str, str]
"""Files in order, each with its kind."""

_METADATA_FILES = ("metadata.csv", "metadata.jsonl", "metadata.parquet")  # of an imagefolder
_LOG_FOLDERS = {"_delta_log": "a Delta", ".hoodie": "a Hudi"}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_PLAIN_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,8}")
_HEADS_AT_ONCE = 16
_AS_THEY_LIE = "--plain-files reads the files as they lie"


def folder_source(
    folder: Folder, names: list[str], label: str, options: RowOptions, limits: Limits
) -> RowSource:
    """The rows of the files `names`: their media, or else the tables that describe it."""
    kinds = _kinds(folder, names)
    media = {name: kind for name, kind in kinds.items() if kind in MEDIA_FILES}
    tables = {name: kind for name, kind in kinds.items() if kind in TABLE_KINDS}
    wants_columns = options.reads_columns or options.prompt is None
    if not options.plain_files:
        tables = _live_tables(folder, tables, label)
        if wants_columns or not media:
            tables = _metadata(names, media) or tables
        tables = _without_download_logs(tables, names)
    if not media and not tables:
        raise BatchError(f"{label} holds no images or videos, and no PDFs, tables or archives")

    readers: list[Reader] = []
    if media and options.reads_columns and not tables:
        readers.append(_samples_reader(folder, names, media, label, options))
    elif media and not (options.reads_columns or (wants_columns and _metadata(tables, media))):
        readers.append(media_reader(folder, media, label, options))
        if not options.plain_files:
            _refuse_media_in_tables(folder, tables, label, options, limits)
        tables = {name: kind for name, kind in tables.items() if kind in ARCHIVE_KINDS}
        tables = {} if options.plain_files else tables
        _warn_of_skipped(set(names).difference(media, tables))
    else:
        _require_one_kind(tables, label)

    files = [InputFile(folder, name, name) for name in tables]
    partitions = _partitions(tables)
    readers += [shard_reader(file, options, limits, partitions[file.name]) for file in files]

    def read_all() -> Iterator[RawRow]:
        for read_one in readers:
            yield from read_one()

    return RowSource(read_all, options, folder.base_dir, files=files)


def media_reader(folder: Folder, media: Mapping[str, str | None], label: str, options: RowOptions) -> Reader:
    """A row for each file, which asks the job's prompt."""
    if options.reads_columns:
        raise OptionError(f"{label} is not a table, so it has no columns to name; ask with --prompt alone")
    if options.prompt is None:
        raise OptionError(f"{label} holds media: give a prompt (--prompt) to ask about each file or page")

    def row(name: str) -> dict[str, str]:
        return {"custom_id": name, field_for(media[name]): folder.media_source(name)}

    return lambda: numbered(map(row, media))


def _kinds(folder: Folder, names: list[str]) -> Kinds:
    """By each file's name or, where that says nothing, by its first bytes."""

    def by_content(name: str) -> str | None:
        head = folder.head(name)
        return "parquet" if head.startswith(b"PAR1") and not _is_scaffolding(name) else kind_of_content(head)

    unknown = list(filter(name_says_nothing, names))
    with ThreadPoolExecutor(_HEADS_AT_ONCE) as pool:
        kinds = map(by_content, unknown) if folder.is_local else pool.map(by_content, unknown)
        found = dict(zip(unknown, kinds, strict=True))
    return {name: kind for name in names if (kind := found.get(name) or kind_of_name(name))}


def _is_scaffolding(name: str) -> bool:
    """What Spark and Dask leave beside a table's parts."""
    return not {"_temporary", "_metadata", "_common_metadata"}.isdisjoint(name.split("/"))


def _live_tables(folder: Folder, tables: Kinds, label: str) -> Kinds:
    """Without the files that are no part of their dataset. Refuses a dataset whose log alone can tell."""
    entries = cache(folder.entries)
    parents = {kind: set[str]() for kind in ("parquet", "arrow")}
    for name, kind in tables.items():
        parents.get(kind, set()).add(posixpath.dirname(name))

    for parent in sorted({above for name in parents["parquet"] for above in _folders_above(folder, name)}):
        system = next((system for log, system in _LOG_FOLDERS.items() if log in entries(parent)), None)
        metadata = entries(posixpath.join(parent, "metadata")) if "metadata" in entries(parent) else []
        if any(".metadata.json" in name for name in metadata):
            system = "an Iceberg"
        if system:
            raise BatchError(
                f"{label} holds {system} table, whose files include deleted and rewritten rows; "
                f"export its current version to Parquet. {_AS_THEY_LIE}"
            )

    saved = {
        parent: _saved_files(folder, parent, entries(parent), entries(posixpath.join(parent, "..")))
        for parent in parents["arrow"]
        if "state.json" in entries(parent)
    }

    def is_live(name: str) -> bool:
        parent, base = posixpath.split(name)
        listed = saved.get(parent)
        return not _is_scaffolding(name) and (listed is None or base in listed)

    return {name: kind for name, kind in tables.items() if is_live(name)}


def _folders_above(folder: Folder, name: str) -> Iterator[str]:
    """A folder and those that it lies in. Past the input's own, only as far as they are parts of a table."""
    while name:
        yield name
        name = posixpath.dirname(name)
    yield ""
    for part in reversed(folder.location.split("/")):
        if "=" not in part and part != "data":
            return
        name = posixpath.join(name, "..")
        yield name


def _saved_files(folder: Folder, parent: str, entries: list[str], above: list[str]) -> set[str] | None:
    """The files of a dataset that `datasets` saved: none, for a split that its DatasetDict dropped."""
    state = _read_json(folder, posixpath.join(parent, "state.json"))
    if "_data_files" not in state:
        return None
    if parent and "dataset_dict.json" in above:
        root, split = posixpath.split(parent)
        if split not in _read_json(folder, posixpath.join(root, "dataset_dict.json")).get("splits", [split]):
            return set()
    try:
        listed = {entry["filename"] for entry in state["_data_files"]}
    except (KeyError, TypeError):
        raise BatchError(f"{posixpath.join(parent, 'state.json')} is damaged; {_AS_THEY_LIE}") from None
    if missing := listed.difference(entries):
        name = posixpath.join(parent, min(missing))
        raise BatchError(f"the dataset lacks {name}, which its state.json lists; {_AS_THEY_LIE}")
    return listed


def _read_json(folder: Folder, name: str) -> dict[str, Any]:
    with InputFile(folder, name, name).open() as file:
        value = json.load(file)
    return value if isinstance(value, dict) else {}


def _metadata(names: Iterable[str], media: Kinds) -> Kinds:
    """The tables that list an imagefolder's pictures."""
    found = [name for name in names if media and posixpath.basename(name) in _METADATA_FILES]
    return {name: name.rpartition(".")[2] for name in found}


def _without_download_logs(tables: Kinds, names: list[str]) -> Kinds:
    """img2dataset lists the URLs of `00000.tar`, or of the folder `00000`, in `00000.parquet`."""
    shards = {name.removesuffix(".tar") for name in tables if name.endswith(".tar")}
    stats = {name.removesuffix("_stats.json") for name in names if name.endswith("_stats.json")}
    shards |= stats.intersection(map(posixpath.dirname, names))
    logs = {f"{shard}.parquet" for shard in shards}
    return {name: kind for name, kind in tables.items() if name not in logs}


def _require_one_kind(tables: Kinds, label: str) -> None:
    kinds = sorted(set(tables.values()))
    if len(kinds) > 1 and not set(kinds) <= set(ARCHIVE_KINDS):
        examples = {kind: name for name, kind in tables.items()}.values()
        patterns = " or ".join(sorted(f"'**/*{posixpath.splitext(name)[1]}'" for name in examples))
        raise BatchError(f"{label} holds {' and '.join(kinds)} files; choose with a pattern: {patterns}")


def _refuse_media_in_tables(
    folder: Folder, tables: Kinds, label: str, options: RowOptions, limits: Limits
) -> None:
    """Or a dataset's logo would be taken for the dataset. One table speaks for its folder."""
    firsts = {posixpath.dirname(name): name for name, kind in tables.items() if kind in ("parquet", "arrow")}
    for name in firsts.values():
        try:
            has_pictures = embeds_media(InputFile(folder, name, name), options, limits)
        except MMProcError:  # it is then among the files that the warning counts
            continue
        if has_pictures:
            raise BatchError(
                f"{label} holds media files, and also tables with media such as {name}; choose the tables "
                f"with the pattern '**/*{posixpath.splitext(name)[1]}', or the files with --plain-files"
            )


def _partitions(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Each file's cells from Hive's folders, as in `year=2024/`. Plain integers become integers."""
    found: dict[str, dict[str, Any]] = {}
    for name in names:
        pairs = [part.partition("=") for part in name.split("/")[:-1] if "=" in part]
        found[name] = {unquote(key): None if text == _HIVE_NULL else unquote(text) for key, _, text in pairs}
    filled = [(cells, key) for cells in found.values() for key in cells if cells[key] is not None]
    textual = {key for cells, key in filled if not _PLAIN_INTEGER.fullmatch(cells[key])}
    for cells, key in filled:
        if key not in textual:
            cells[key] = int(cells[key])
    return found


def _samples_reader(
    folder: Folder, names: list[str], media: Kinds, label: str, options: RowOptions
) -> Reader:
    """Pictures with their captions beside them, read as an archive of the same files is."""

    def read(name: str) -> bytes:
        with located(name):
            try:
                with folder.open(name) as file:
                    return file.read()
            except OSError as error:
                raise SourceError(error.strerror or "it cannot be read") from None

    used = [name for name in names if name in media or name.rpartition(".")[2].lower() in TEXT_EXTENSIONS]
    used.sort(key=lambda name: (key_of(name), name))

    def samples() -> Samples:
        for key, group in itertools.groupby(used, key_of):
            members = [
                ArchivedFile(name, media.get(name), partial(read, name), folder.media_source(name))
                for name in group
            ]
            if any(member.kind for member in members):
                yield key, members

    return TableRows(samples_table(samples, label, options), options, label).read


def _warn_of_skipped(names: set[str]) -> None:
    skipped = [name for name in names if not name.endswith(".jsonl")]  # as an output is
    if skipped:
        message = f"skipping {len(skipped)} file(s) that are not images, videos, audio or PDFs"
        warnings.warn(f"{message}, such as {min(skipped)!r}", stacklevel=1)
