"""The server's disk tier: one checksummed file for each entry."""

from __future__ import annotations

import errno
import fcntl
import itertools
import logging
import math
import os
import re
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import zmq
from blake3 import blake3

from mmproc.cache.endpoint import make_private_folder
from mmproc.cache.protocol import LARGE_BYTES, Shape
from mmproc.errors import CacheError
from mmproc.lru import Lru

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_SIGNATURE = b"MMPC" + _FORMAT_VERSION.to_bytes(4, "little")
_PREFIX = struct.Struct("<8s32sI")  # signature, checksum of what follows the prefix, length of the header
_OUR_FILE = re.compile(r"[0-9a-f]{64}(?P<unfinished>\.\d+\.part)?")
_BLOCK_BYTES = 4096
_MAX_FILES = 50_000  # all are listed at start-up, which must stay quick


class Entry(NamedTuple):
    """One cached array: its shape, and its bytes in whatever buffer they arrived in."""

    shape: Shape
    data: bytes | memoryview | zmq.Frame


class DiskTier:
    """An LRU of files in `folder`, which stays locked to this process. No fault of the disk raises."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.files = Lru[str, int](max_bytes)  # each file's size, by its name
        self.max_item_bytes = max_bytes - 2 * _BLOCK_BYTES
        self.corrupt = 0
        self.write_errors = 0
        self.lock = threading.Lock()  # callers hold it
        self._folder = folder
        self._writing: dict[str, Path] = {}  # for each name, the unfinished file that is to take it
        self._serials = itertools.count()
        make_private_folder(folder)
        self._folder_lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._folder_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CacheError(f"another cache server is using {folder}") from None
        self._admit_existing_files()

    def _admit_existing_files(self) -> None:
        """Take over an earlier server's entries, oldest first, and delete the writes that it left undone."""
        kept = []
        for file in os.scandir(self._folder):
            if match := _OUR_FILE.fullmatch(file.name):
                if match["unfinished"]:
                    self._remove(file.name)
                elif file.is_file(follow_symlinks=False):
                    status = file.stat()
                    kept.append((status.st_mtime_ns, file.name, status.st_size))
        for _, name, size in sorted(kept):
            self._admit(name, size)

    def touch(self, key: str) -> int:
        """Mark the entry as just used, for the next server too. Returns its file's size, or 0."""
        name = _name(key)
        size = self.files.get(name) or 0
        if size:
            now = time.time_ns()  # finer than the file system's own clock
            with suppress(OSError):
                os.utime(self._folder / name, ns=(now, now))
        return size

    def get(self, key: str) -> Entry | None:
        name = _name(key)
        size = self.files.get(name)
        if size is None or name in self._writing:
            return None
        try:
            with open(self._folder / name, "rb") as file, self._unlocked_if_large(size):
                entry = _unpack(key, memoryview(file.read(size)))
        except (OSError, ValueError, struct.error, msgspec.DecodeError):
            self.corrupt += 1
            self._remove(name)
            return None
        return entry if self.files.get(name) == size else None  # it may have been dropped meanwhile

    def put(self, key: str, entry: Entry) -> None:
        name = _name(key)
        header = msgspec.msgpack.encode((key, entry.shape))
        data = entry.data.buffer if isinstance(entry.data, zmq.Frame) else entry.data
        if not self._admit(name, _PREFIX.size + len(header) + len(data)):
            return
        part = self._writing[name] = self._folder / f"{name}.{next(self._serials)}.part"
        try:
            with self._unlocked_if_large(len(data)):
                _write(part, header, data)
            if self._writing.get(name) is part:  # else it was dropped or replaced meanwhile
                part.replace(self._folder / name)
                del self._writing[name]
                self.touch(key)
                return
        except OSError as error:
            self._remove(name)  # the key's old value must not come back after a restart
            if not self.write_errors:
                _warn(self._folder, error)
            self.write_errors += 1
        self._remove(part.name)

    def discard(self, key: str) -> None:
        self._remove(_name(key))

    def clear(self) -> None:
        for name in list(self.files):
            self._remove(name)

    def close(self) -> None:
        os.close(self._folder_lock)

    @contextmanager
    def _unlocked_if_large(self, size: int) -> Iterator[None]:
        """Let other requests be answered while a long video is read or written."""
        if size <= LARGE_BYTES:
            yield
            return
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()

    def _admit(self, name: str, size: int) -> bool:
        """Make room for a file, and say whether it fits."""
        size_on_disk = math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES
        cost = max(size_on_disk, self.files.max_bytes // _MAX_FILES)
        gone = self.files.put(name, size, cost)
        for old in gone:
            self._remove(old)
        return name not in gone

    def _remove(self, name: str) -> None:
        self.files.discard(name)
        self._writing.pop(name, None)
        with suppress(OSError):
            os.unlink(self._folder / name)


def open_disk(folder: Path, max_bytes: int) -> DiskTier | None:
    """The tier inside the user's folder, or None with a warning if the disk is already full."""
    try:
        return DiskTier(folder / "mmproc-entries", max_bytes)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            reason = "Not a directory" if error.errno == errno.EEXIST else error.strerror
            raise CacheError(f"cannot keep a cache in {folder}: {reason}") from None
        _warn(folder, error)
        return None


def _warn(folder: Path, error: OSError) -> None:
    logger.warning("warning: cannot write to %s (%s); new items stay in memory only", folder, error.strerror)


def _name(key: str) -> str:
    return blake3(key.encode()).hexdigest()


def _write(path: Path, header: bytes, data: bytes | memoryview) -> None:
    """No fsync: the page cache outlives this process, and the checksum catches a power cut."""
    prefix = _PREFIX.pack(_SIGNATURE, blake3(header).update(data).digest(), len(header))
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.writelines([prefix, header, data])


def _unpack(key: str, content: memoryview) -> Entry:
    signature, checksum, header_length = _PREFIX.unpack_from(content)
    body = content[_PREFIX.size :]
    if signature != _SIGNATURE or blake3(body).digest() != checksum:
        raise ValueError("damaged, or of another format version")
    stored_key, shape = msgspec.msgpack.decode(body[:header_length], type=tuple[str, Shape])
    if stored_key != key:
        raise ValueError("another key's entry")
    return Entry(shape, body[header_length:])
