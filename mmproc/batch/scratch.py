"""A job's own files: temporary ones that even `kill -9` does not leave behind, and failures to write."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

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
