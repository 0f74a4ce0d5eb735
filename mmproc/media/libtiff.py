"""Hearing the errors of libtiff, with which Pillow decodes compressed TIFFs.

When libtiff meets damaged fax data, it fills in the lost rows and reports success. The only sign is a call
to its error handler, which by default prints to standard error, and Pillow offers no way to replace that.
Nor can tifffile stand in: without imagecodecs it reads neither fax nor LZW. So the handler is set by ctypes.

libtiff has one handler for the whole process. Ours is in place only while some thread is inside
`refusing_damage`, and passes the errors of every other thread on to the one that it replaced.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from mmproc.errors import DecodeError
from mmproc.forks import ForkSafeLock
from mmproc.media.pillow_internals import libtiff_function

# Takes the name of the function that failed, a printf template and its arguments.
_HandlerType = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)


class _ErrorHandler:
    """Installed when the first thread starts to listen, and removed when the last one stops."""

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
