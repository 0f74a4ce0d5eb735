"""A temporary file that even `kill -9` does not leave behind."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def scratch_file() -> Iterator[Path]:
    """The path of an empty file, which this user's other processes on this machine can open too."""
    with tempfile.TemporaryFile() as nameless:
        if (path := Path(f"/proc/{os.getpid()}/fd/{nameless.fileno()}")).exists():
            yield path
            return
    with tempfile.NamedTemporaryFile(prefix="mmproc-rows-") as named:  # with no /proc, it needs a name
        yield Path(named.name)
