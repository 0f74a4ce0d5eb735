"""JPEG XL: the size read by hand, since pillow-jxl-plugin decodes a file as it opens it."""

from __future__ import annotations

from importlib.metadata import version
from typing import BinaryIO

import numpy as np
from PIL import Image

from mmproc.cores import available_cores
from mmproc.errors import DecodeError, MissingDependencyError
from mmproc.kernel.layout import Pixels, Size
from mmproc.media.arrays import to_8_bits
from mmproc.media.boxes import ByteRange, boxes
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.geometry import turned, upright
from mmproc.media.hdr import Hdr
from mmproc.media.images.base import Picture
from mmproc.media.images.colour import to_pixels
from mmproc.media.images.pillow import decode_with_pillow
from mmproc.media.sources.base import Encoded

_SIGNATURE = b"\xff\x0a"
_HEADER_BYTES = 16
_WORKING_BYTES_PER_PIXEL = 32
_SIDE_BITS = (9, 13, 18, 30)
_ASPECT_RATIOS = {1: (1, 1), 2: (12, 10), 3: (4, 3), 4: (3, 2), 5: (16, 9), 6: (5, 4), 7: (2, 1)}


class JpegXlPicture(Picture):
    """A JPEG XL file. `size` is already upright, because its decoder turns it."""

    def __init__(self, source: Encoded, file: BinaryIO) -> None:
        try:
            from pillow_jxl import Decoder
        except ModuleNotFoundError:
            raise MissingDependencyError(
                "JPEG XL images need the extra jxl: pip install 'mmproc[jxl]'"
            ) from None
        self._make_decoder = Decoder
        self._source = source
        stored_size, self._stated_orientation = _read_header(_Bits(_header_bytes(file, source.size)))
        self.size = turned(stored_size, self._stated_orientation)
        self.treatments = [f"pillow-jxl-plugin {version('pillow-jxl-plugin')}"]
        self.has_alpha = True  # only decoding tells, and what profile it has

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        # The plug-in ends the process if it cannot allocate, where NumPy raises MemoryError.
        np.empty((*self.size, _WORKING_BYTES_PER_PIXEL), np.uint8)
        decoder = self._make_decoder(num_threads=available_cores())
        is_jpeg, info, data, profile, *_ = decoder(self._source.read())
        if is_jpeg:  # a repacked JPEG comes back as that file, which is not turned
            return upright(decode_with_pillow(bytes(data), options), self._stated_orientation)
        size = info.width, info.height
        if info.mode == "LA" and len(data) == 4 * info.width * info.height:  # Pillow has no 16-bit LA
            data = to_8_bits(np.frombuffer(data, np.uint16).reshape(info.height, -1)).tobytes()
        image = Image.frombytes("F" if info.mode == "F;16" else info.mode, size, data)
        image.info["icc_profile"] = profile
        return to_pixels(image, options, Hdr.from_profile(profile))


def _header_bytes(file: BinaryIO, size: int) -> bytes:
    """What follows the signature of the coded stream, which is the whole file, or else lies in boxes."""
    file.seek(0)
    stream = file.read(_HEADER_BYTES)
    if not stream.startswith(_SIGNATURE):
        stream = b""
        for kind, body in boxes(file, ByteRange(0, size)):
            if kind in (b"jxlc", b"jxlp") and len(stream) < _HEADER_BYTES:
                start = file.seek(body.start + 4 if kind == b"jxlp" else body.start)  # parts are numbered
                stream += file.read(min(max(body.end - start, 0), _HEADER_BYTES))
    if not stream.startswith(_SIGNATURE):
        raise DecodeError("the JPEG XL file is truncated or damaged: it holds no picture")
    return stream.removeprefix(_SIGNATURE)


class _Bits:
    """Takes numbers from the front of some bytes, lowest bit first."""

    def __init__(self, data: bytes) -> None:
        self._rest = int.from_bytes(data, "little")

    def take(self, count: int) -> int:
        self._rest, value = divmod(self._rest, 1 << count)
        return value


def _read_header(bits: _Bits) -> tuple[Size, int]:
    """The stored size, and the orientation."""
    in_eights = bits.take(1)

    def side() -> int:
        return 8 * (bits.take(5) + 1) if in_eights else bits.take(_SIDE_BITS[bits.take(2)]) + 1

    height = side()
    ratio = _ASPECT_RATIOS.get(bits.take(3))
    width = height * ratio[0] // ratio[1] if ratio else side()
    all_default = bits.take(1)
    has_orientation = not all_default and bits.take(1)
    orientation = bits.take(3) + 1 if has_orientation else 1
    return (width, height), orientation
