"""The server's disk tier: one checksummed file for each entry."""

from __future__ import annotations

import errno
import fcntl
import logging
import os
import re
import struct
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import zmq
from blake3 import blake3

from mmproc.cache.endpoint import make_private_folder
from mmproc.cache.lru import Lru
from mmproc.cache.protocol import Shape
from mmproc.errors import CacheError

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_SIGNATURE = b"MMPC" + _FORMAT_VERSION.to_bytes(4, "little")
_PREFIX = struct.Struct("<8s32sI")  # signature, checksum of what follows the prefix, length of the header
_OUR_FILE = re.compile(r"[0-9a-f]{64}(\.part)?")
_BLOCK_BYTES = 4096
_MAX_FILES = 50_000  # all are listed at start-up, which must stay quick


class Entry(NamedTuple):
    shape: Shape
    data: bytes | memoryview | zmq.Frame


class DiskTier:
    """An LRU of files in `folder`, which stays locked to this process. No fault of the disk raises."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.files = Lru[int](max_bytes)  # each file's size, by its name
        self.max_item_bytes = max_bytes - 2 * _BLOCK_BYTES
        self.corrupt = 0
        self.write_errors = 0
        self._folder = folder
        make_private_folder(folder)
        self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CacheError(f"another cache server is using {folder}") from None
        found = []
        for file in os.scandir(folder):
            if match := _OUR_FILE.fullmatch(file.name):
                if match[1]:  # a write that was cut short
                    self._remove(file.name)
                elif file.is_file(follow_symlinks=False):
                    status = file.stat()
                    found.append((status.st_mtime_ns, file.name, status.st_size))
        for _, name, size in sorted(found):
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
        if size is None:
            return None
        try:
            with open(self._folder / name, "rb") as file:
                return _unpack(key, memoryview(file.read(size)))
        except (OSError, ValueError, struct.error, msgspec.DecodeError):
            self.corrupt += 1
            self._remove(name)
            return None

    def put(self, key: str, entry: Entry) -> None:
        name = _name(key)
        header = msgspec.msgpack.encode((key, entry.shape))
        data = entry.data.buffer if isinstance(entry.data, zmq.Frame) else entry.data
        if not self._admit(name, _PREFIX.size + len(header) + len(data)):
            return
        checksum = blake3(header).update(data).digest()
        part = self._folder / f"{name}.part"
        try:
            # No fsync: the page cache outlives this process, and the checksum catches a power cut.
            with open(part, "wb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.writelines([_PREFIX.pack(_SIGNATURE, checksum, len(header)), header, data])
            part.replace(self._folder / name)
        except OSError as error:
            self._remove(part.name)
            self._remove(name)  # the key's old value must not come back after a restart
            if not self.write_errors:
                _warn(self._folder, error)
            self.write_errors += 1
        self.touch(key)

    def discard(self, key: str) -> None:
        self._remove(_name(key))

    def clear(self) -> None:
        for name in list(self.files):
            self._remove(name)

    def close(self) -> None:
        os.close(self._lock)

    def _admit(self, name: str, size: int) -> bool:
        """Make room for a file, and say whether it fits."""
        cost = max(size + -size % _BLOCK_BYTES, self.files.max_bytes // _MAX_FILES)
        gone = self.files.put(name, size, cost)
        for old in gone:
            self._remove(old)
        return name not in gone

    def _remove(self, name: str) -> None:
        self.files.discard(name)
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


def _unpack(key: str, content: memoryview) -> Entry:
    signature, checksum, header_length = _PREFIX.unpack_from(content)
    body = content[_PREFIX.size :]
    if signature != _SIGNATURE or blake3(body).digest() != checksum:
        raise ValueError("damaged, or of another format version")
    stored_key, shape = msgspec.msgpack.decode(body[:header_length], type=tuple[str, Shape])
    if stored_key != key:
        raise ValueError("another key's entry")
    return Entry(shape, body[header_length:])
