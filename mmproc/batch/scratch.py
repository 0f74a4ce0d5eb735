"""A job's own files: temporary ones that even `kill -9` does not leave behind, and failures to write."""

from __future__ import annotations

import os
import pickle
import sqlite3
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, TypeVar

from mmproc.errors import BatchError


@contextmanager
def scratch_file() -> Iterator[Path]:
    """The path of an empty file, which this user's other processes on this machine can open too."""
    with tempfile.TemporaryFile() as nameless:
        if (path := Path(f"/proc/{os.getpid()}/fd/{nameless.fileno()}")).exists():
            yield path
            return
    with tempfile.NamedTemporaryFile(prefix="mmproc-rows-") as named:  # with no /proc, it needs a name
        yield Path(named.name)


@contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn an `OSError` inside, such as a full disk, into a `BatchError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise BatchError(f"cannot write {path}: {error.strerror or error}") from None


V = TypeVar("V")


class DiskDict(Generic[V]):
    """Text keys with picklable values, in SQLite's temporary database, which even `kill -9` removes.

    About 2 MB of it is in memory. One thread at a time may use it.
    """

    def __init__(self) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._length = 0
        self._execute("PRAGMA journal_mode = OFF")
        self._execute("CREATE TABLE entries (key BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID")

    def __len__(self) -> int:
        return self._length

    def add(self, key: str, value: V) -> bool:
        """Store a value under a new key. False, and no change, if the key is taken."""
        cursor = self._execute(
            "INSERT OR IGNORE INTO entries VALUES (?, ?)", _bytes(key), pickle.dumps(value)
        )
        self._length += cursor.rowcount
        return cursor.rowcount == 1

    def put(self, key: str, value: V) -> None:
        """Store a value in place of any that the key has."""
        if not self.add(key, value):
            self._execute("UPDATE entries SET value = ? WHERE key = ?", pickle.dumps(value), _bytes(key))

    def get(self, key: str) -> V | None:
        if not self._length:
            return None
        entry = self._execute("SELECT value FROM entries WHERE key = ?", _bytes(key)).fetchone()
        return None if entry is None else pickle.loads(entry[0])

    def items(self) -> Iterator[tuple[str, V]]:
        """In the order of the keys."""
        for key, value in self._execute("SELECT key, value FROM entries ORDER BY key"):
            yield key.decode(errors="surrogatepass"), pickle.loads(value)

    def _execute(self, statement: str, *values: Any) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise BatchError(f"cannot keep the rows' ids in the temporary folder: {error}") from None


def _bytes(key: str) -> bytes:
    return key.encode(errors="surrogatepass")  # an id may be a file name that is not UTF-8
