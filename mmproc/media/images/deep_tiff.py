"""The TIFFs that Pillow refuses or misreads, such as float RGB, 16-bit planes and CMYK with alpha."""

from __future__ import annotations

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from mmproc.errors import DecodeError, MissingDependencyError
from mmproc.limits import Limits
from mmproc.media.arrays import Pixels, Size, laid_on, to_8_bits
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.documents.tiff_pages import Directory
from mmproc.media.images.base import Picture
from mmproc.media.images.colour import to_pixels
from mmproc.media.images.tiff_segments import can_read_segments, read_segments
from mmproc.media.orientation import ORIENTATION_TAG, known_orientation
from mmproc.media.pil_images import BLACK_IS_ZERO, WHITE_IS_ZERO, TiffTag, pixel_aspect
from mmproc.media.sources.base import Encoded

_RGB, _CMYK = 2, 5  # values of TiffTag.PHOTOMETRIC
_JPEG = 7  # a compression
_MODES = {WHITE_IS_ZERO: "L", BLACK_IS_ZERO: "L", _RGB: "RGB", _CMYK: "CMYK"}
_PREMULTIPLIED, _STRAIGHT = 1, 2  # the kinds of extra channel that are alpha

# tifffile logs each bad tag that it passes over, which reaches standard error unless logging is set up.
_thread = threading.local()
logging.getLogger("tifffile").addFilter(lambda _: not getattr(_thread, "reading", False))


class DeepTiffPicture(Picture):
    """One page of a TIFF, decoded by tifffile."""

    def __init__(self, source: Encoded, limits: Limits, directory: Directory) -> None:
        self._source = source
        self._directory = directory
        with self._open_page() as header:
            self.size = int(header.imagewidth), int(header.imagelength)
            self.orientation = known_orientation(header.tags.valueof(ORIENTATION_TAG))
            limits.check_pixels(*self.size)
            decoded_bytes = max(header.nbytes, math.prod(header.chunks))  # a tile may outgrow the picture
            limits.check("max_decoded_bytes", decoded_bytes, "too many decoded bytes")
            self.pixel_aspect = pixel_aspect(*header.resolution)
            self.profile = header.iccprofile
            self.has_alpha = bool(header.extrasamples)
            self._photometric = header.photometric
            if TiffTag.PHOTOMETRIC not in header.tags:
                self._photometric = _implied_photometric(header)
                self.treatments = ["taken as RGB"]
            if self._photometric not in _MODES or header.imagedepth != 1:
                raise DecodeError("a TIFF with these samples must be a flat grey, RGB or CMYK picture")
            if _is_cut_short(header, source.size):
                raise DecodeError("the TIFF is truncated: its data ends early")

    @contextmanager
    def _open_page(self) -> Iterator[Any]:
        _thread.reading = True
        try:
            with self._source.open() as file, tifffile.TiffFile(file) as tiff:
                yield tiff.pages[self._directory.number]
        finally:
            _thread.reading = False

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        with self._open_page() as page:
            colour, alpha = _colour_and_alpha(page, self._photometric, self._read_samples(page))
            profile = page.iccprofile
        self._source.check_unchanged()
        image = Image.frombytes(_MODES[self._photometric], self.size, colour.tobytes())
        image.info["icc_profile"] = profile
        rgb = to_pixels(image, options)
        return rgb if alpha is None else laid_on(np.dstack([rgb, alpha]), options.background)

    def _read_samples(self, page: Any) -> NDArray[Any]:
        """(H, W, C), whether the file interleaves its channels or keeps them in planes."""
        try:
            planes: NDArray[Any] = page.asarray(squeeze=False, maxworkers=1)  # (planes, 1, H, W, interleaved)
        except (ImportError, ValueError) as error:
            if "imagecodecs" not in str(error):
                raise
            if not can_read_segments(page):
                raise MissingDependencyError("this TIFF needs: pip install imagecodecs") from error
            planes = read_segments(page)
        width, height = self.size
        return np.moveaxis(planes[:, 0], 0, -1).reshape(height, width, -1)


def _implied_photometric(page: Any) -> int:
    """Three colour channels are RGB. One may count from black or from white, and four may be CMYK or RGBA."""
    if page.samplesperpixel - len(page.extrasamples) != 3 or page.compression == _JPEG:
        raise DecodeError(
            "the TIFF does not say what its samples mean: it has no PhotometricInterpretation tag"
        )
    return _RGB


def _is_cut_short(page: Any, file_size: int) -> bool:
    """Whether one of the page's strips or tiles is missing, or ends beyond the file."""
    ends = [start + length for start, length in zip(page.dataoffsets, page.databytecounts, strict=False)]
    return len(ends) < math.prod(page.chunked) or max(ends) > file_size


def _colour_and_alpha(page: Any, photometric: int, samples: NDArray[Any]) -> tuple[Pixels, Pixels | None]:
    """The 8-bit colour channels, not premultiplied, and the (H, W, 1) alpha if there is one."""
    channels = Image.getmodebands(_MODES[photometric])
    colour = to_8_bits(samples[..., :channels])
    if photometric == WHITE_IS_ZERO:
        colour = 255 - colour
    extra_channel = next(iter(page.extrasamples), None)
    if extra_channel not in (_PREMULTIPLIED, _STRAIGHT):
        return colour, None
    alpha = to_8_bits(samples[..., channels, None])
    if extra_channel == _PREMULTIPLIED:
        colour = np.minimum(colour * np.uint16(255) // np.maximum(alpha, 1), 255).astype(np.uint8)
    return colour, alpha
