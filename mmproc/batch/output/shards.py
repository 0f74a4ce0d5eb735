"""A folder of preprocessed rows: safetensors shards, and an index that says which row is where."""

from __future__ import annotations

import operator
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self, overload

from safetensors import SafetensorError, safe_open

from mmproc.backends.base import Prepared
from mmproc.batch.output import codec
from mmproc.batch.output.ledger import Ledger
from mmproc.batch.output.records import SHARD_KIND, read_records, sort_key
from mmproc.batch.rows.row import Row
from mmproc.batch.scratch import writing
from mmproc.errors import BatchError, located
from mmproc.inputs import ModelInputs
from mmproc.protocols.config.generation_config import GenerationConfig

_INDEX = "index.jsonl"
# A shard is written when it reaches any of these.
_SHARD_BYTES = 128 * 2**20
_SHARD_ROWS = 512
_SHARD_SECONDS = 10


def _shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:06d}.safetensors"


def claim_folder(folder: Path) -> Path:
    """The index's path in a folder that is new, empty or already ours."""
    with writing(folder):
        if folder.exists() and not folder.is_dir():
            raise BatchError(f"{folder} is a file; shards go in a folder")
        folder.mkdir(parents=True, exist_ok=True)
        names = [name for name in os.listdir(folder) if not name.startswith(".") and name != "lost+found"]
    if names and _INDEX not in names:
        raise BatchError(f"{folder} holds other files, so it is left as it is; use a new or empty folder")
    return folder / _INDEX


class ShardWriter:
    """Gathers prepared rows into shards, and adds them to the index.

    A shard is on disk before the index names it. One that it does not name yet may be written again.
    """

    def __init__(self, index: Ledger) -> None:
        self._index = index
        for number in sorted(index.shards):
            path = _shard_path(index.path.parent, number)
            if not path.exists():
                raise BatchError(f"{path} is missing; restore it, or delete its lines from {_INDEX}")
        self._number = 1 + max(index.shards, default=-1)
        self._rows: list[tuple[Row, Prepared]] = []
        self._bytes = 0
        self._first_row_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._flush()

    def add(self, row: Row, prepared: Prepared) -> None:
        if not self._rows:
            self._bytes = 0
            self._first_row_time = time.monotonic()
        self._rows.append((row, prepared))
        self._bytes += prepared.nbytes

    def flush_if_due(self) -> None:
        is_old = time.monotonic() - self._first_row_time > _SHARD_SECONDS
        if is_old or self._bytes >= _SHARD_BYTES or len(self._rows) >= _SHARD_ROWS:
            self._flush()

    def _flush(self) -> None:
        rows, self._rows = self._rows, []
        if not rows:
            return
        number = self._number
        self._number += 1
        path = _shard_path(self._index.path.parent, number)
        with writing(path):
            _write_durably(path, codec.encode([prepared for _, prepared in rows]))
        for offset, (row, prepared) in enumerate(rows):
            fields = {"shard": number, "row": offset, "prompt_tokens": prepared.num_tokens}
            self._index.append(row, fields, provenance=prepared.provenance)


def _write_durably(path: Path, data: bytes) -> None:
    """Give the file its name only once it is whole, and return only once a power cut cannot undo that."""
    draft = path.with_name(".shard.draft")
    try:
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class _StoredRow(NamedTuple):
    """Where a row lies. These sort into input order."""

    sort_key: str
    id: str
    shard: int
    offset: int
    """Its number within the shard."""


class Shards(Sequence[ModelInputs]):
    """The rows that `preprocess` wrote, in input order. Each is read when it is asked for.

    It pickles and holds no open file, so it serves as a dataset for torch's `DataLoader`.
    """

    ids: list[str]
    """Each row's id."""
    errors: dict[str, str]
    """The message, by id, of each row that failed and so is not here."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self._folder = Path(folder).expanduser().absolute()
        self.errors = {}
        self._rows: list[_StoredRow] = []
        if not os.path.exists(self._folder / _INDEX):
            raise BatchError(f"{self._folder} is not a folder of shards: it has no {_INDEX}")
        for number, (_, record) in enumerate(read_records(self._folder / _INDEX, SHARD_KIND)):
            row, fields = record.row, record.fields
            if record.failure:
                self.errors[row.id] = record.failure.message
            else:
                self._rows.append(_StoredRow(sort_key(row, number), row.id, fields["shard"], fields["row"]))
        self._rows.sort()
        self.ids = [row.id for row in self._rows]

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> ModelInputs: ...
    @overload
    def __getitem__(self, index: slice) -> list[ModelInputs]: ...
    def __getitem__(self, index: int | slice) -> ModelInputs | list[ModelInputs]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        inputs = self._read(index).inputs
        assert inputs is not None
        return inputs

    def config(self, index: int) -> GenerationConfig:
        """The generation options that the row came with."""
        return self._read(index).config

    def _read(self, index: int) -> Prepared:
        row = self._rows[operator.index(index)]
        path = _shard_path(self._folder, row.shard)
        with located(str(path)):
            try:
                with safe_open(path, "np") as file:
                    codec.check_version(file.metadata())
                    return codec.decode(file.get_tensor, row.offset)
            except (OSError, SafetensorError, ValueError) as error:
                raise BatchError(f"the shard is missing or damaged: {error}") from None
