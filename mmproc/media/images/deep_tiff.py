"""The TIFFs that Pillow refuses or misreads, such as float RGB, 16-bit planes and CMYK with alpha.

tifffile reads them, so this is imported only for such a file. It cannot undo some compressions, such as LZW,
without imagecodecs. But compression works on bytes, whatever they stand for. So each *segment*, a strip or
a tile, is then wrapped as a TIFF of plain 8-bit grey, which Pillow's libtiff unpacks.
"""

from __future__ import annotations

import io
import logging
import math
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image

from mmproc.errors import DecodeError, MissingDependencyError
from mmproc.kernel.layout import Pixels, Size
from mmproc.limits import Limits
from mmproc.media.arrays import laid_on, to_8_bits
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.geometry import ORIENTATION_TAG, known_orientation
from mmproc.media.images.base import Picture
from mmproc.media.images.colour import to_pixels
from mmproc.media.images.pillow import load_whole, open_with_pillow
from mmproc.media.pil_images import BLACK_IS_ZERO, WHITE_IS_ZERO, TiffTag, pixel_aspect
from mmproc.media.sources.base import Encoded

# LZW, Deflate, PackBits, old Deflate, LZMA and Zstandard.
_BYTE_COMPRESSIONS = (5, 8, 32773, 32946, 34925, 50000)
_NO_PREDICTOR, _HORIZONTAL, _FLOATING_POINT = 1, 2, 3
_LONG = 4  # a type of field
_HEADER_BYTES = 8

_RGB, _CMYK = 2, 5  # values of TiffTag.PHOTOMETRIC
_JPEG = 7  # a compression
_MODES = {WHITE_IS_ZERO: "L", BLACK_IS_ZERO: "L", _RGB: "RGB", _CMYK: "CMYK"}
_PREMULTIPLIED, _STRAIGHT = 1, 2  # the kinds of extra channel that are alpha

# tifffile logs each bad tag that it passes over, which reaches standard error unless logging is set up.
_thread = threading.local()
logging.getLogger("tifffile").addFilter(lambda _: not getattr(_thread, "reading", False))


class DeepTiffPicture(Picture):
    """One page of a TIFF, decoded by tifffile."""

    def __init__(self, source: Encoded, limits: Limits, directory_number: int) -> None:
        self._source = source
        self._directory_number = directory_number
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
                yield tiff.pages[self._directory_number]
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


def can_read_segments(page: Any) -> bool:
    """Whether `read_segments` reads this tifffile page."""
    has_known_predictor = page.predictor in (_NO_PREDICTOR, _HORIZONTAL, _FLOATING_POINT)
    has_whole_bytes = page.bitspersample in (8, 16, 32, 64)
    return page.compression in _BYTE_COMPRESSIONS and has_known_predictor and has_whole_bytes


def read_segments(page: Any) -> NDArray[Any]:
    """(planes, 1, H, W, interleaved channels), as tifffile gives them."""
    planes, _, height, width, channels = page.shaped
    rows, columns = (page.tilelength, page.tilewidth) if page.is_tiled else (page.rowsperstrip, width)
    sample_type = page.dtype.newbyteorder(page.parent.byteorder)
    out = np.empty(page.shaped, page.dtype)
    corners = product(range(planes), range(0, height, rows), range(0, width, columns))
    for (plane, top, left), offset, length in zip(
        corners, page.dataoffsets, page.databytecounts, strict=False
    ):
        target = out[plane, 0, top : top + rows, left : left + columns]
        page.parent.filehandle.seek(offset)
        packed = page.parent.filehandle.read(length)
        unpacked = _unpack(packed, page, columns * channels * sample_type.itemsize, len(target))
        target[:] = _to_samples(unpacked, page.predictor, sample_type, channels)[:, : target.shape[1]]
    return out


def _unpack(packed: bytes, page: Any, row_bytes: int, rows: int) -> NDArray[Any]:
    """(rows, row_bytes) uint8."""
    tags = {
        TiffTag.WIDTH: row_bytes,
        TiffTag.HEIGHT: rows,
        TiffTag.BITS_PER_SAMPLE: 8,
        TiffTag.COMPRESSION: page.compression,
        TiffTag.PHOTOMETRIC: BLACK_IS_ZERO,
        TiffTag.FILL_ORDER: page.fillorder,
        TiffTag.STRIP_OFFSETS: _HEADER_BYTES,
        TiffTag.STRIP_BYTE_COUNTS: len(packed),
    }
    header = struct.pack("<4sI", b"II*\0", _HEADER_BYTES + len(packed))
    entries = [struct.pack("<HHII", tag, _LONG, 1, value) for tag, value in tags.items()]
    no_next_directory = bytes(4)
    directory = b"".join([struct.pack("<H", len(tags)), *entries, no_next_directory])
    image = open_with_pillow(io.BytesIO(header + packed + directory))
    load_whole(image)
    return np.array(image)


def _to_samples(
    data: NDArray[Any], predictor: int, sample_type: np.dtype[Any], channels: int
) -> NDArray[Any]:
    """(rows, columns, channels). A predictor stores each value as its difference from the one to its left."""
    shape = len(data), -1, channels
    if predictor == _FLOATING_POINT:  # of bytes, and a row has all its samples' highest bytes first
        summed = data.reshape(shape).cumsum(axis=1, dtype=np.uint8)
        by_sample = summed.reshape(len(data), sample_type.itemsize, -1).swapaxes(1, 2).copy()
        return by_sample.view(sample_type.newbyteorder(">")).reshape(shape)
    samples = data.view(sample_type).reshape(shape).astype(sample_type.newbyteorder("="))
    if predictor == _HORIZONTAL:
        integers = samples.view(f"u{sample_type.itemsize}")
        integers.cumsum(axis=1, dtype=integers.dtype, out=integers)
    return samples
