"""A dictionary on disk, so that a job's memory does not grow with its rows."""

from __future__ import annotations

import pickle
import sqlite3
import weakref
from collections.abc import Iterator
from typing import Any, Generic, TypeVar

from mmproc.errors import BatchError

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
