"""Sources on disk: a user's file, and the temporary file that holds a long stream."""

from __future__ import annotations

import errno
import io
import os
import stat
import time
import weakref
from collections.abc import Hashable, Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

from blake3 import blake3

from mmproc.errors import SourceError, located
from mmproc.lru import Lru
from mmproc.media.formats import IMAGE_FORMATS
from mmproc.media.sources.base import Borrowed, BytesSource, Encoded, Source

CHUNK_BYTES = 1 << 20
LONG_SECONDS = 60
"""A longer recording may be asked for window by window, so what was learnt of it is remembered."""
_MAX_BYTES_IN_MEMORY = 16 << 20
_SMALL_FILE_BYTES = 256 << 10
_COARSEST_TICK = 2  # seconds between the times that a file system can tell apart
_SINGLE_PICTURES = IMAGE_FORMATS - {"TIFF"}
_CHANGED = "the file changed while it was being read"

_digests = Lru[Hashable, bytes](max_items=64)  # so that a file is not hashed for each page or window


class FileSource(Encoded):
    """A file that is open only while it is read, so that a request may name thousands.

    A file that is rewritten in the meantime is refused. Otherwise its new pixels could be cached under the
    digest of the old ones.
    """

    def __init__(self, path: str, name: str) -> None:
        self.name = name
        self.path = os.path.abspath(path)
        self._digest: bytes | None = None
        status = self._stat()
        if not stat.S_ISREG(status.st_mode):  # a pipe or a device may never end
            raise SourceError("it is a folder" if stat.S_ISDIR(status.st_mode) else "not a regular file")
        self.size = status.st_size
        self._version = _version(status)
        # Two writes within one tick get the same time, so the time of a recent change proves nothing.
        was_left_alone = time.time() - status.st_ctime > _COARSEST_TICK
        self._reliable_ctime = status.st_ctime if was_left_alone else None

    @property
    def is_settled(self) -> bool:
        """Whether any later write would show in its times."""
        return self._reliable_ctime is not None

    def open(self) -> BinaryIO:
        try:
            file = open(self.path, "rb")  # noqa: SIM115
        except OSError as error:
            raise _unreadable(error) from None
        if _version(os.fstat(file.fileno())) != self._version:
            file.close()
            raise SourceError(_CHANGED)
        return file

    def read(self) -> bytes:
        with self.open() as file:
            data = _read(file, self.size)
            status = os.fstat(file.fileno())
        if _version(status) != self._version:
            raise SourceError(_CHANGED)
        must_hash_again = self._digest is not None and status.st_ctime != self._reliable_ctime
        if must_hash_again and blake3(data).digest() != self._digest:
            raise SourceError(_CHANGED)
        return data

    def check_unchanged(self) -> None:
        if _version(self._stat()) != self._version:
            raise SourceError(_CHANGED)

    def identity(self) -> Hashable:
        if self._reliable_ctime is None:
            return self._hash()
        return self._version, self._reliable_ctime

    def digest(self) -> bytes:
        """Unless it is one picture, it is remembered: each request may be for one piece of thousands."""
        with located(self.name):
            if self._digest is not None or self.kind() in _SINGLE_PICTURES:
                return self._hash()
            identity = self.identity()
            self._digest = _digests.get(identity) or self._hash()
            _digests.put(identity, self._digest)
            return self._digest

    def _hash(self) -> bytes:
        if self._digest is None:
            hasher = blake3()
            with self.open() as file:
                while chunk := _read(file, CHUNK_BYTES):
                    hasher.update(chunk)
            self._digest = hasher.digest()
        return self._digest

    def _stat(self) -> os.stat_result:
        try:
            return os.stat(self.path)
        except OSError as error:
            raise _unreadable(error) from None


def lasting_identity(source: Encoded) -> Hashable | None:
    """A key for what is learnt of a file on disk. None where finding one would take reading all of it."""
    if isinstance(source, Borrowed):
        return lasting_identity(source.original)
    is_settled = isinstance(source, SpooledSource) or (isinstance(source, FileSource) and source.is_settled)
    return source.identity() if is_settled else None


def _version(status: os.stat_result) -> tuple[int, ...]:
    """What changes when a file is replaced or written to."""
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


def _read(file: BinaryIO, size: int) -> bytes:
    try:
        return file.read(size)
    except OSError as error:
        raise _unreadable(error) from None


def _unreadable(error: OSError) -> SourceError:
    error.filename = None  # may be a data URL that lost its prefix
    return SourceError("file not found" if isinstance(error, FileNotFoundError) else error.strerror)


def in_memory_if_small(source: Source) -> Source:
    """A small JPEG or PNG file, read once. Any other source is returned as it is.

    Its header, digest and pixels would each open the file again, and every system call hands the GIL to
    another thread. That costs more than reading it all.
    """
    if not isinstance(source, FileSource) or source.size > _SMALL_FILE_BYTES:
        return source
    with located(source.name):
        in_memory = BytesSource(source.read(), source.name)
    return in_memory if in_memory.kind() in ("JPEG", "PNG") else source


def spool(chunks: Iterator[bytes], name: str) -> Encoded:
    """Collect a stream: in memory while it is small, then in a temporary file."""
    held = []
    size = 0
    for chunk in chunks:
        held.append(chunk)
        size += len(chunk)
        if size > _MAX_BYTES_IN_MEMORY:
            return SpooledSource(chain(held, chunks), name)
    return BytesSource(b"".join(held), name)


class SpooledSource(Encoded):
    """A long stream in a temporary file. The file has no name, so even `kill -9` leaves nothing behind."""

    def __init__(self, chunks: Iterable[bytes], name: str) -> None:
        import tempfile

        self.name = name
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._close_file = weakref.finalize(self, self._file.close)
        hasher = blake3()
        try:
            for chunk in chunks:
                hasher.update(chunk)
                self._file.write(chunk)
            self._file.flush()
        except BaseException:
            self.close()
            raise
        self.size = self._file.tell()
        self._digest = hasher.digest()

    def open(self) -> BinaryIO:
        return io.BufferedReader(_OwnPosition(os.dup(self._file.fileno()), self.size))

    def read(self) -> bytes:
        with self.open() as file:
            return file.read(self.size)

    def digest(self) -> bytes:
        return self._digest

    def close(self) -> None:
        self._close_file()


class _OwnPosition(io.RawIOBase):
    """Reads and then closes a duplicated descriptor, without moving the position that duplicates share."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = os.preadv(self._descriptor, [buffer], self._position)
        self._position += count
        return count

    def close(self) -> None:
        if not self.closed:
            os.close(self._descriptor)
        super().close()
