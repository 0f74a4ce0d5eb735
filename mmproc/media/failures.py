"""Telling a damaged file from a lack of memory or of a package, whatever a decoder raises."""

from __future__ import annotations

import errno
import re
import struct
from contextlib import nullcontext
from typing import NoReturn

import numpy as np

from mmproc.errors import DecodeError, LimitError, MissingDependencyError, MMProcError, located

IMAGE_BYTES_PER_PIXEL = 16
VIDEO_BYTES_PER_PIXEL = 128
"""About the most that decoding takes, for each pixel of an image or of one frame."""

_NO_MEMORY = "there is not enough memory to decode it"
# How C libraries say it through their wrappers. -9 is Pillow's code, and a thread needs a stack.
_MEMORY_WORDS = re.compile(
    "out of memory|insufficient memory|allocate memory|memory allocation|bad_alloc|decoder error -9"
    "|can't start new thread|failed to map segment",
    re.IGNORECASE,
)


class Damage:
    """Refuses the file at the first sign of damage or, if damage is `allowed`, keeps a list of it."""

    def __init__(self, *, allowed: bool) -> None:
        self.allowed = allowed
        self.losses: list[str] = []

    def report(self, message: str) -> None:
        if not self.allowed:
            raise DecodeError(message)
        if message not in self.losses:
            self.losses.append(message)


def is_lack_of_memory(error: BaseException) -> bool:
    """FFmpeg gives EAGAIN when it cannot start a thread."""
    has_the_code = getattr(error, "errno", None) in (errno.ENOMEM, errno.EAGAIN)
    return isinstance(error, MemoryError) or has_the_code or _MEMORY_WORDS.search(str(error)) is not None


class decoder_errors:
    """Turns whatever a decoder raises in its `with` block into a refusal, which may name the file.

    Some decoders report a failed allocation as bad data. So the file is blamed only if `working_bytes`,
    about the most that decoding it takes, can be had.
    """

    def __init__(self, working_bytes: int = 0, name: str | None = None) -> None:
        self._working_bytes = working_bytes
        self._name = name

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, Exception):  # on damaged bytes, decoders raise almost every type
            with nullcontext() if self._name is None else located(self._name):
                _refuse(error, self._working_bytes)


def _refuse(error: Exception, working_bytes: int) -> NoReturn:
    if isinstance(error, MMProcError) and not isinstance(error, DecodeError):
        raise error
    if is_lack_of_memory(error) or not _can_allocate(working_bytes):
        raise LimitError(_NO_MEMORY) from error
    if isinstance(error, DecodeError):
        raise error
    if isinstance(error, ImportError):
        raise MissingDependencyError(f"a package that reads it cannot be imported ({error})") from error
    raise DecodeError(f"the file is truncated, damaged or unsupported{_detail(error)}") from error


def _can_allocate(size: int) -> bool:
    try:
        np.empty(size, np.uint8)  # its pages are never touched, so this costs no real memory
    except MemoryError:
        return False
    return True


def _detail(error: Exception) -> str:
    """A decoder's own words in brackets, or "" where they would tell a user nothing."""
    cause = str(getattr(error, "strerror", None) or error).strip()
    if not cause or isinstance(error, LookupError | TypeError | struct.error):
        return ""
    return f" ({cause:.200})"
