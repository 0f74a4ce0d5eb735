"""The content of an item, wherever it lives, and the sources that are in memory: bytes, arrays and frames."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, BinaryIO, Self

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from mmproc.media.failures import decoder_errors
from mmproc.media.formats import HEAD_BYTES, identify


class Source(ABC):
    """The content of one image or video. Any thread may read it until `close`. `name` is safe to print."""

    name: str
    may_hide_pages = False
    """It is a PIL image at the first page of a TIFF that goes on."""
    holds_frames = False
    """Whether, as a video, it is bare frames with no times of their own."""

    @abstractmethod
    def digest(self) -> bytes:
        """A hash of all the content. What is decoded later is this content, or an error."""

    def close(self) -> None:  # noqa: B027 - most sources hold nothing open
        """Give back what the source holds. A caller's own file or image stays open."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def reading(self, working_bytes: int = 0) -> decoder_errors:
        """A `with` block that turns whatever a decoder raises into a refusal that names this source."""
        return decoder_errors(working_bytes, self.name)


class Encoded(Source):
    """A source that is an image or video file of `size` bytes, on disk or in memory, still to be decoded."""

    size: int

    @abstractmethod
    def open(self) -> BinaryIO:
        """A new file object with a position of its own, for the caller to close."""

    @abstractmethod
    def read(self) -> bytes:
        """All the bytes."""

    def check_unchanged(self) -> None:
        """Refuse if the content is no longer what it was when the source was opened."""

    def identity(self) -> Hashable:
        """A value that only sources of this content have. It may be quicker to find than the digest."""
        return self.digest()

    def kind(self) -> str | None:
        """The format, as `formats.identify` names it."""
        with self.open() as file:
            return identify(file.read(HEAD_BYTES))


class Borrowed(Encoded):
    """A source that someone else has opened, and will close."""

    def __init__(self, source: Encoded) -> None:
        self.name = source.name
        self.size = source.size
        self.original = source

    def open(self) -> BinaryIO:
        return self.original.open()

    def read(self) -> bytes:
        return self.original.read()

    def digest(self) -> bytes:
        return self.original.digest()

    def check_unchanged(self) -> None:
        self.original.check_unchanged()

    def identity(self) -> Hashable:
        return self.original.identity()


class BytesSource(Encoded):
    """The bytes of an image or video file."""

    def __init__(self, data: bytes, name: str) -> None:
        self.name = name
        self.size = len(data)
        self._data = data
        self._digest: bytes | None = None

    def open(self) -> BinaryIO:
        return io.BytesIO(self._data)

    def read(self) -> bytes:
        return self._data

    def digest(self) -> bytes:
        if self._digest is None:
            self._digest = blake3(self._data).digest()
        return self._digest


class ArraySource(Source):
    """The pixels of an image or of a video's frames, in the caller's own layout and sample type."""

    holds_frames = True

    def __init__(self, array: NDArray[Any]) -> None:
        self.name = f"array of shape {array.shape}"
        self.array = array

    def digest(self) -> bytes:
        hasher = blake3(f"array {self.array.dtype.str} {self.array.shape}".encode())
        frames = self.array if self.array.ndim > 3 else [self.array]
        for frame in frames:  # one at a time, since a strided array must be copied
            hasher.update(np.ascontiguousarray(frame).reshape(-1).view(np.uint8).data)
        return hasher.digest()


class FrameList(Source):
    """A video given as images, each a source of its own."""

    holds_frames = True

    def __init__(self, frames: Sequence[Source]) -> None:
        self.name = f"list of {len(frames)} frames"
        self.frames = frames

    def digest(self) -> bytes:
        return blake3(b"frames" + b"".join(frame.digest() for frame in self.frames)).digest()

    def close(self) -> None:
        for frame in self.frames:
            frame.close()
