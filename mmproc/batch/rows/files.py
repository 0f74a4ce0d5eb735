"""The files that a job's input names, on disk or in object storage, as bytes or as text."""

from __future__ import annotations

import glob
import gzip
import io
import json
import math
import os
import posixpath
import re
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO

from mmproc.batch.rows.kinds import is_hidden, is_relative_path, replace_sources
from mmproc.errors import BatchError, MMProcError, SourceError
from mmproc.media import MediaPolicy, object_store, storage_errors
from mmproc.media.formats import HEAD_BYTES
from mmproc.media.sources.urls import printable

LONGEST_ROW = 2**27
"""In characters: room for a data URL of 100 MB."""
TOO_LONG = f"a row is over the limit of {LONGEST_ROW:,} characters; name large media by a path or URL"

_GZIP_MAGIC = b"\x1f\x8b"
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of a byte that is not UTF-8
_READ_AHEAD_BYTES = 4 * 2**20
_HUB_LISTING_SECONDS = 60


class Folder(ABC):
    """A directory or a prefix in storage. Names are relative to it, with forward slashes."""

    is_local: bool
    location: str
    """Its absolute path or its URL."""
    base_dir: Path
    """Where the relative paths of local media start."""

    @abstractmethod
    def walk(self) -> list[str]:
        """Every file under it that is not hidden, sorted."""

    @abstractmethod
    def glob(self, pattern: str) -> list[str]:
        """The files that match, sorted."""

    @abstractmethod
    def entries(self, name: str) -> list[str]:
        """The names in one folder, hidden ones too. It may be "..". There are none if it cannot be listed."""

    @abstractmethod
    def open(self, name: str) -> BinaryIO: ...

    @abstractmethod
    def head(self, name: str) -> bytes:
        """Enough of a file's first bytes to tell its format."""

    @abstractmethod
    def version(self, name: str) -> Hashable:
        """Something that changes when the file does."""

    @abstractmethod
    def media_source(self, name: str) -> str:
        """How a row names one of its files."""


class LocalFolder(Folder):
    """A folder on disk."""

    is_local = True

    def __init__(self, path: Path) -> None:
        self.base_dir = path.absolute()
        self.location = os.path.realpath(path)
        self._prefix = os.path.join(self.base_dir, "")

    def walk(self) -> list[str]:
        with _naming_the_file():
            return sorted(self._files_under("", ()))

    def _files_under(self, prefix: str, parents: tuple[str, ...]) -> Iterator[str]:
        """Links are followed, except one that leads back to a folder above it."""
        real = os.path.realpath(self._prefix + prefix)
        if _leads_back(real, parents):
            return
        with os.scandir(self._prefix + prefix) as listing:
            entries = [(entry.name, entry.is_dir()) for entry in listing if not is_hidden(entry.name)]
        for name, is_folder in entries:
            if is_folder:
                yield from self._files_under(f"{prefix}{name}/", (*parents, real))
            else:
                yield prefix + name

    def glob(self, pattern: str) -> list[str]:
        names = set(self._matches("", re.split("/+", pattern), ()))
        return sorted(name for name in names if not (self.base_dir / name).is_dir() and not is_hidden(name))

    def _matches(self, prefix: str, parts: list[str], parents: tuple[str, ...]) -> Iterator[str]:
        """`glob`'s own `**` would follow a cycle of links."""
        part, *rest = parts
        folder = self._prefix + prefix
        if part == "**":
            if not _leads_back(real := os.path.realpath(folder), parents):
                yield from self._matches(prefix, rest or ["*"], parents)
                for name in glob.glob("*/", root_dir=folder):
                    yield from self._matches(prefix + name, parts, (*parents, real))
        elif rest:
            for name in glob.glob(f"{part}/", root_dir=folder):
                yield from self._matches(prefix + name, rest, (*parents, os.path.realpath(folder)))
        else:
            yield from (prefix + name for name in glob.glob(part, root_dir=folder))

    def entries(self, name: str) -> list[str]:
        try:
            return os.listdir(self.base_dir / name)
        except OSError:
            return []

    def head(self, name: str) -> bytes:
        with _naming_the_file():  # such as a link to a folder that is not mounted
            if not stat.S_ISREG(os.stat(self.base_dir / name).st_mode):  # a pipe would never answer
                return b""
            with self.open(name) as file:
                return file.read(HEAD_BYTES)

    def open(self, name: str) -> BinaryIO:
        return (self.base_dir / name).open("rb")

    def version(self, name: str) -> Hashable:
        try:
            status = os.stat(os.path.join(self._prefix, name))
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns

    def media_source(self, name: str) -> str:
        return f"./{name}"


class StorageFolder(Folder):
    """A prefix in object storage."""

    is_local = False

    def __init__(self, url: str, policy: MediaPolicy) -> None:
        self.base_dir = Path.cwd()
        self.location = url.rstrip("/")
        self._listed_at = -math.inf
        self._policy = policy

    def is_file(self, name: str) -> bool:
        store, path = object_store(self.media_source(name), self._policy)
        with storage_errors():
            self._forget_listings(store)
            try:
                return bool(store.info(path)["type"] == "file")
            except FileNotFoundError:
                return False

    def walk(self) -> list[str]:
        return self.glob("**")

    def glob(self, pattern: str) -> list[str]:
        store, root = object_store(self.location, self._policy)
        with storage_errors():
            self._forget_listings(store)
            found = store.glob(f"{root}/{pattern}", detail=True)
        names = [path.removeprefix(f"{root}/") for path, info in found.items() if info["type"] == "file"]
        return sorted(name for name in names if not is_hidden(name) and not name.endswith("/"))

    def entries(self, name: str) -> list[str]:
        try:
            store, path = object_store(self.media_source(name), self._policy)
            with storage_errors():
                return [posixpath.basename(entry.rstrip("/")) for entry in store.ls(path, detail=False)]
        except SourceError:
            return []

    def head(self, name: str) -> bytes:
        store, path = object_store(self.media_source(name), self._policy)
        with storage_errors(), store.open(path, "rb", cache_type="none") as file:
            return bytes(file.read(HEAD_BYTES))

    def open(self, name: str) -> BinaryIO:
        store, path = object_store(self.media_source(name), self._policy)
        with storage_errors():
            file: BinaryIO = store.open(path, "rb", block_size=_READ_AHEAD_BYTES)
        return file

    def version(self, name: str) -> Hashable:
        store, path = object_store(self.media_source(name), self._policy)
        with storage_errors():
            self._forget_listings(store)
            info = store.info(path)
        return tuple(str(info.get(key)) for key in ("size", "ETag", "etag", "blob_id"))

    def media_source(self, name: str) -> str:
        scheme, _, path = f"{self.location}/{name}".partition("://")
        return f"{scheme}://{posixpath.normpath(path)}"

    def _forget_listings(self, store: Any) -> None:
        """The Hub tells of one file by listing its whole folder, and allows about two requests a second."""
        is_hub = self.location.lower().startswith("hf:")
        if not is_hub or time.monotonic() - self._listed_at > _HUB_LISTING_SECONDS:
            store.invalidate_cache()
            self._listed_at = time.monotonic()


class InputFile:
    """A file that rows are read from. It knows if it is rewritten meanwhile. Errors call it `label`."""

    def __init__(self, folder: Folder, name: str, label: str) -> None:
        self.folder = folder
        self.name = name
        self.label = label if folder.is_local else printable(label)
        self._version = folder.version(name)

    @contextmanager
    def open(self) -> Iterator[BinaryIO]:
        """The file's bytes. Whatever a format's reader raises inside becomes a refusal that names it."""
        try:
            with self.folder.open(self.name) as file:
                yield file
        except Exception as error:  # on damaged bytes, the readers raise almost every type
            self.check_unchanged()
            if isinstance(error, MMProcError) and not isinstance(error, SourceError):
                raise
            raise BatchError(
                f"cannot read {self.label}: {getattr(error, 'strerror', None) or error}"
            ) from None

    def check_unchanged(self) -> None:
        if self.folder.version(self.name) != self._version:
            raise BatchError(
                f"{self.label} changed while the job was running, so the job stopped. "
                "Finished rows are kept: run it again to resume"
            )

    @property
    def lies_in_base_dir(self) -> bool:
        """Whether its rows' relative paths start where the job's do."""
        return self.folder.is_local and "/" not in self.name

    def with_paths_beside(self, row: Any) -> Any:
        """A copy of one of its rows, in which relative paths of media start beside this file."""
        return replace_sources(row, self._beside)

    def _beside(self, source: str) -> str:
        if not is_relative_path(source):
            return source
        joined = posixpath.join(posixpath.dirname(self.name), source)
        return joined if self.folder.is_local else self.folder.media_source(joined)


def _leads_back(folder: str, parents: tuple[str, ...]) -> bool:
    return any(Path(parent).is_relative_to(folder) for parent in parents)


@contextmanager
def _naming_the_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BatchError(f"cannot read {error.filename}: {error.strerror}") from None


@contextmanager
def open_text(file: InputFile) -> Iterator[TextIO]:
    """UTF-8, UTF-16 or UTF-32, gzipped or not. A byte that is not UTF-8 is kept for `misencoding`."""
    with file.open() as stored:
        data: Any = gzip.GzipFile(fileobj=stored) if _head(stored).startswith(_GZIP_MAGIC) else stored
        encoding = json.detect_encoding(_head(data))
        on_error = "surrogateescape" if encoding.startswith("utf-8") else "replace"
        with io.TextIOWrapper(data, encoding, on_error) as text:
            yield text


def numbered_lines(text: TextIO, label: str) -> Iterator[tuple[int, str]]:
    """Each line with its number, from 1. No more of a line is read than a row may have."""
    for number, line in enumerate(iter(partial(text.readline, LONGEST_ROW + 1), ""), 1):
        if len(line) > LONGEST_ROW:
            raise BatchError(f"{label}, line {number}: {TOO_LONG}")
        yield number, line


def misencoding(text: str) -> str | None:
    """What is wrong with text from `open_text`, if it had a byte that is not UTF-8."""
    escaped = None if text.isascii() else _ESCAPED_BYTE.search(text)
    return f"byte 0x{ord(escaped[0]) & 0xFF:02X} is not UTF-8; save the file as UTF-8" if escaped else None


def _head(data: Any) -> bytes:
    head: bytes = data.read(4)
    data.seek(0)
    return head
