"""Every use of a name that Pillow does not promise to its callers.

tests/media/test_pillow_internals.py fails when one of them goes.
"""

from __future__ import annotations

import ctypes
import io
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from PIL import Image, _imaging

from mmproc.errors import DecodeError
from mmproc.forks import ForkSafeLock


def is_unloaded(image: Image.Image) -> bool:
    """Whether the pixels are still to be read from the image's file."""
    return bool(getattr(image, "tile", None))


def file_of(image: Image.Image) -> BinaryIO | None:
    """The file that an unloaded image will read, or None if the image has let go of it."""
    file: BinaryIO | None = getattr(image, "fp", None)
    return file


def file_of_pages(tiff: Image.Image) -> BinaryIO | None:
    """The file that a TIFF keeps for its other pages after it has loaded one, or None once that is closed."""
    file = getattr(tiff, "_fp", None)
    return cast(BinaryIO, file) if isinstance(file, io.IOBase) and not file.closed else None


def has_lost_its_file(image: Image.Image) -> bool:
    """Whether the image was closed before its pixels were loaded."""
    return is_unloaded(image) and hasattr(image, "fp") and file_of(image) is None


def keep_what_was_loaded(image: Any) -> None:
    """After loading has failed, make the pixels that it got to the image's own."""
    if is_unloaded(image):
        image.tile = []
        if image.format == "TIFF":
            image.load_end()  # turns it upright


def load_with_alpha(webp: Any) -> None:
    """Make an unloaded WebP load as RGBA, whatever its header says."""
    webp._mode = "RGBA"
    webp.rawmode = "RGBA"


def allocate(image: Image.Image, size: tuple[int, int]) -> None:
    """Give an unloaded image its memory, so that loading does not check `Image.MAX_IMAGE_PIXELS`."""
    image.im = Image.new(image.mode, size, None).im


def on_end_of_data(image: Any, callback: Callable[[], None]) -> None:
    """Call `callback` if loading asks for bytes past the file's end, before Pillow decides what to do."""
    read = image.load_read if image.format == "PNG" else image.fp.read  # a PNG's data lies in chunks

    def load_read(count: int) -> bytes:
        data: bytes = read(count)
        if not data:
            callback()
        return data

    image.load_read = load_read


def libtiff_function(name: str) -> Any | None:
    """A function of the libtiff that Pillow decodes with, or None if this build does not export it."""
    try:
        return getattr(ctypes.CDLL(_imaging.__file__), name)
    except (AttributeError, OSError):
        return None


# Takes the name of the function that failed, a printf template and its arguments.
_HandlerType = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)


class _ErrorHandler:
    """Hears the errors of libtiff, with which Pillow decodes compressed TIFFs.

    On damaged fax data, libtiff fills in the lost rows and reports success. The only sign is a call to its
    error handler, which by default prints to standard error, and Pillow offers no way to replace that. Nor
    can tifffile stand in: without imagecodecs it reads neither fax nor LZW. So the handler is set by ctypes.

    libtiff has one handler for the whole process. Ours is installed only while some thread is listening,
    and passes the errors of every other thread on to the one that it replaced.
    """

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._failures_by_thread: dict[int, list[bytes]] = {}
        self._callback = _HandlerType(self._on_error)
        self._replaced: Any = None
        self._set_handler = libtiff_function("TIFFSetErrorHandler")
        if self._set_handler is not None:
            self._set_handler.argtypes = [_HandlerType]
            self._set_handler.restype = _HandlerType

    @contextmanager
    def listening(self) -> Iterator[list[bytes]]:
        """A list that gathers the names of the functions that fail on this thread."""
        failures: list[bytes] = []
        if self._set_handler is None:
            yield failures
            return
        with self._lock:
            is_first = not self._failures_by_thread
            self._failures_by_thread[threading.get_ident()] = failures
            if is_first:
                self._replaced = self._set_handler(self._callback)
        try:
            yield failures
        finally:
            with self._lock:
                if len(self._failures_by_thread) == 1:
                    self._set_handler(self._replaced)
                del self._failures_by_thread[threading.get_ident()]

    def _on_error(self, function: bytes | None, template: bytes, arguments: int) -> None:
        failures = self._failures_by_thread.get(threading.get_ident())
        if failures is not None:
            failures.append(function or b"")
        elif self._replaced:  # the program's own use of Pillow
            self._replaced(function, template, arguments)


_handler = _ErrorHandler()


@contextmanager
def refusing_damage() -> Iterator[None]:
    """Keep libtiff quiet on this thread, and refuse if a decoder complained. A bad tag is passed over."""
    with _handler.listening() as failures:
        yield
    if any(b"Decode" in function for function in failures):
        raise DecodeError("the TIFF is damaged: some of its pixels cannot be decoded")
