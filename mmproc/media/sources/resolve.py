"""From whatever a user passes to a `Source`."""

from __future__ import annotations

import binascii
import io
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from typing import Any
from urllib.parse import unquote, unquote_to_bytes

import numpy as np

from mmproc.errors import MMProcError, SourceError, located
from mmproc.limits import Limits
from mmproc.media.formats import identify
from mmproc.media.sources.base import ArraySource, Borrowed, BytesSource, Encoded, FrameList, Source
from mmproc.media.sources.files import CHUNK_BYTES, FileSource, spool
from mmproc.media.sources.policy import MediaPolicy
from mmproc.media.sources.storage import ObjectDownload
from mmproc.media.sources.transfer import FailedDownload
from mmproc.media.sources.urls import ANY_URL, DATA_URL, FILE_URL, is_object_url, is_remote, printable

_FROM_URL_SAFE_BASE64 = bytes.maketrans(b"-_", b"+/")
_DOWNLOADS_AT_ONCE = 16

SizeCheck = Callable[[int], None]
"""Takes a count of bytes, and raises if an item may not be that large."""


def open_source(value: Any, policy: MediaPolicy, limits: Limits, modality: str = "video") -> Source:
    """Open a path, URL, bytes, file object, PIL image, array or list of frames.

    A URL is downloaded here; a local file is not read yet. With `modality="image"`, the lower byte limit
    of images stops a download early. A file that was opened here before is borrowed, and stays open.
    """

    def check_size(size: int) -> None:
        limits.check("max_item_bytes", size, "too many bytes")
        if modality == "image":
            limits.check("max_image_bytes", size, "too many bytes for an image")

    if isinstance(value, FailedDownload):
        raise value.error
    if isinstance(value, Encoded):
        with located(value.name):
            check_size(value.size)
        return Borrowed(value)
    if isinstance(value, list | tuple):
        return _open_frames(value, policy, limits)
    if isinstance(value, os.PathLike):
        return _open_file([os.fsdecode(value)], policy, check_size)
    if isinstance(value, str):
        return _open_text(value, policy, limits, check_size)
    if isinstance(value, bytes | bytearray | memoryview):
        size = memoryview(value).nbytes
        name = f"data of {size:,} bytes"
        with located(name):
            check_size(size)
        return BytesSource(bytes(value), name)
    if _is_pil_image(value):
        from mmproc.media.sources.pil import PillowSource

        return PillowSource(value)
    if hasattr(value, "read"):
        return _open_stream(value, check_size)
    if hasattr(value, "__array__"):
        return _open_array(value)
    raise SourceError(
        f"expected a path, URL, bytes, file object, PIL image or array, got {type(value).__name__}"
    )


def _is_pil_image(value: Any) -> bool:
    """Asked without importing Pillow: whoever made such an image has imported it."""
    module = sys.modules.get("PIL.Image")
    return module is not None and isinstance(value, module.Image)


def _open_text(text: str, policy: MediaPolicy, limits: Limits, check_size: SizeCheck) -> Source:
    if data_url := DATA_URL.match(text):
        is_base64 = data_url["media_type"].strip().lower().endswith("base64")
        return _open_inline(text, data_url.end(), "data URL", check_size, is_base64=is_base64)
    if file_url := FILE_URL.match(text):
        path = text[file_url.end() :]  # often pasted after "file://" with no escaping
        return _open_file([unquote(path, errors="surrogateescape"), path], policy, check_size)
    if url := ANY_URL.match(text):
        name = printable(text)
        with located(name):
            if not is_remote(text):
                known = "http, https, s3, gs, hf, file or data"
                raise SourceError(f"{url['scheme']} URLs are not supported; use {known}")
            if is_object_url(text):
                return ObjectDownload(name, policy, limits, check_size).run(text)
            from mmproc.media.sources.download import Download

            return Download(name, policy, limits, check_size).run(text.strip())
    if _is_bare_base64(text):
        return _open_inline(text, 0, "base64 text", check_size, is_base64=True)
    return _open_file([text], policy, check_size)


def _is_bare_base64(text: str) -> bool:
    """Whether the text is no path, but the base64 of a file whose format is known."""
    if not re.fullmatch(r"[A-Za-z0-9+/]{32}", text[:32]) or "." in text:
        return False
    return identify(binascii.a2b_base64(text[:32])) is not None


def _open_inline(text: str, start: int, name: str, check_size: SizeCheck, *, is_base64: bool) -> Source:
    """The bytes that `text` spells out from `start` on. Too long a text is refused before it is copied."""
    length = len(text) - start
    fewest_bytes = length // 2 if is_base64 else length // 3  # allowing for line breaks and escapes
    with located(name):
        check_size(fewest_bytes)
        data = unquote_to_bytes(text[start:].encode(errors="replace"))
        if is_base64:
            data = _decode_base64(data)
        check_size(len(data))
    return BytesSource(data, name)


def _decode_base64(text: bytes) -> bytes:
    """Either alphabet is read, with or without padding and line breaks."""
    digits = text.translate(_FROM_URL_SAFE_BASE64, delete=b" \t\r\n").rstrip(b"=")
    padding = b"=" * (-len(digits) % 4)
    try:
        return binascii.a2b_base64(digits + padding, strict_mode=True)
    except binascii.Error as error:
        raise SourceError(f"the base64 is malformed ({error})") from None


def _open_file(spellings: list[str], policy: MediaPolicy, check_size: SizeCheck) -> Source:
    """Open the first that exists of `spellings`, the ways to read what the user wrote."""
    likeliest = spellings[0]
    name = printable(likeliest)
    with located(name):
        if not likeliest or "\0" in likeliest:
            raise SourceError("not a path or URL")
        try:
            distinct = list(dict.fromkeys([os.path.expanduser(likeliest), *spellings]))
            source = FileSource(policy.locate(distinct), name)
        except UnicodeError:
            raise SourceError("not a path or URL") from None
        check_size(source.size)
        return source


def _open_stream(file: Any, check_size: SizeCheck) -> Source:
    """Read a file object from its start, and leave its position as it was, so that it can be used again."""
    name = printable(file.name) if isinstance(getattr(file, "name", None), str) else "file object"
    with located(name), ExitStack() as stack:
        if isinstance(file, io.TextIOBase):
            raise SourceError("the file is open in text mode; open it with 'rb'")
        try:
            if isinstance(file, io.BytesIO):
                data = file.getvalue()
                check_size(len(data))
                return BytesSource(data, name)
            if hasattr(file, "seekable") and file.seekable():
                stack.callback(file.seek, file.tell())
                file.seek(0, os.SEEK_END)
                check_size(file.tell())
                file.seek(0)
            return spool(_read_chunks(file, check_size), name)
        except MMProcError:
            raise
        except (OSError, TypeError, ValueError) as error:
            raise SourceError(f"cannot be read ({error})") from error


def _read_chunks(file: Any, check_size: SizeCheck) -> Iterator[bytes]:
    size = 0
    while chunk := file.read(CHUNK_BYTES):
        size += len(chunk)
        check_size(size)
        yield chunk


def _open_array(value: Any) -> Source:
    if hasattr(value, "detach"):  # a torch tensor, on any device and of any float type
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value
    array = np.asarray(value)
    if array.dtype.kind not in "buif":
        raise SourceError(f"an array of pixels must hold integers or floats, got {array.dtype}")
    return ArraySource(array)


def _open_frames(values: Sequence[Any], policy: MediaPolicy, limits: Limits) -> Source:
    if not values:
        raise SourceError("the list of frames is empty")
    if any(isinstance(value, list | tuple) for value in values):
        raise SourceError("a list of frames holds images, not lists; pass pixels as a NumPy array")
    limits.check("max_source_frames", len(values), "too many frames in the list")
    open_frame = partial(open_source, policy=policy, limits=limits, modality="image")
    urls = list(dict.fromkeys(filter(is_remote, values)))
    downloads = _download_frames(urls, open_frame, limits)
    return FrameList([downloads[value] if is_remote(value) else open_frame(value) for value in values])


def _download_frames(
    urls: list[str], open_frame: Callable[[str], Source], limits: Limits
) -> dict[str, Source]:
    """Fetch several at once, under one limit for their total size."""
    downloads: dict[str, Source] = {}
    total_bytes = 0
    pool = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
    try:
        for url, frame in zip(urls, pool.map(open_frame, urls), strict=True):
            assert isinstance(frame, Encoded)
            downloads[url] = frame
            total_bytes += frame.size
            limits.check("max_download_bytes", total_bytes, "too many bytes to download for a list of frames")
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return downloads
