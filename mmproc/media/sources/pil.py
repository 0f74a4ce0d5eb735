"""A PIL image that the caller made."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import BinaryIO

from blake3 import blake3
from PIL import Image

from mmproc.errors import DecodeError
from mmproc.forks import ForkSafeLock
from mmproc.media.failures import IMAGE_BYTES_PER_PIXEL
from mmproc.media.geometry import ORIENTATION_TAG, known_orientation
from mmproc.media.pil_images import (
    profile_and_alpha,
    size_and_orientation,
    stated_sample_range,
    strips,
    tiff_pixel_aspect,
)
from mmproc.media.pillow_internals import file_of_pages, has_lost_its_file, is_unloaded, refusing_damage
from mmproc.media.sources.base import Source

_file_lock = ForkSafeLock()  # a PIL image reads its file on first use, which two threads must not share


class PillowSource(Source):
    """The caller's image, at the frame that it is on.

    `size` is that of the loaded image, and `orientation` is still to be applied to it.
    """

    def __init__(self, image: Image.Image) -> None:
        self.name = f"PIL image of {image.width}x{image.height}"
        self._image = image
        self._is_loaded = False
        with self.reading(), _file_lock:
            self.size, self.orientation = size_and_orientation(image)
            self.profile, self.has_alpha = profile_and_alpha(image)
            # A caller who has moved on to another page has chosen it.
            has_more = image.format == "TIFF" and getattr(image, "is_animated", False)
            self.may_hide_pages = has_more and image.tell() == 0
            self.pixel_aspect = tiff_pixel_aspect(image) if image.format == "TIFF" else 1
            # The caller may have edited the parsed EXIF. But asking for it would load a PNG, and a TIFF
            # is turned as it loads.
            if not (is_unloaded(image) and image.format in ("TIFF", "PNG")):
                with suppress(Exception):  # damaged EXIF counts as none
                    tag = image.getexif().get(ORIENTATION_TAG, self.orientation)
                    self.orientation = known_orientation(tag)

    @contextmanager
    def file_of_pages(self) -> Iterator[BinaryIO | None]:
        """A TIFF's file, if it is still open. It is left where it was."""
        with _file_lock, ExitStack() as stack:
            if file := file_of_pages(self._image):
                stack.callback(file.seek, file.tell())
            yield file

    def load(self) -> Image.Image:
        """The image with its pixels in memory. It is still the caller's, and must not be changed."""
        if not self._is_loaded:
            with _file_lock:
                if has_lost_its_file(self._image):
                    raise DecodeError("its file was closed before its pixels were loaded")
                with refusing_damage() if self._image.format == "TIFF" else nullcontext():
                    self._image.load()
            self._is_loaded = True
        return self._image

    def digest(self) -> bytes:
        with self.reading(IMAGE_BYTES_PER_PIXEL * self.size[0] * self.size[1]):
            image = self.load()
            palette = image.getpalette("RGBA") if image.mode in ("P", "PA") else None
            info = [image.info.get(key) for key in ("transparency", "icc_profile")]
            # Stored cache keys depend on the repr of this tuple.
            header = (
                "PIL",
                image.mode,
                image.size,
                self.orientation,
                palette,
                info,
                stated_sample_range(image),
            )
            hasher = blake3(repr(header).encode())
            for _, strip in strips(image):
                hasher.update(strip.tobytes())
            return hasher.digest()
