"""The deep TIFFs that Pillow refuses or misreads, such as float RGB and 16-bit planes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tifffile
from PIL import Image

from mmproc.errors import DecodeError, MissingDependencyError
from mmproc.limits import Limits
from mmproc.media.arrays import Pixels, Size, to_8_bits
from mmproc.media.colour import flatten
from mmproc.media.image import Picture
from mmproc.media.options import DecodeOptions
from mmproc.media.orientation import ORIENTATION_TAG, known_orientation
from mmproc.media.pillow import check_page
from mmproc.media.sources import Encoded

_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB = 0, 1, 2
_PREMULTIPLIED, _STRAIGHT = 1, 2


class DeepTiffPicture(Picture):
    def __init__(self, source: Encoded, limits: Limits, page: int) -> None:
        self._source, self._page = source, page
        with self._open() as found:
            self.size = int(found.imagewidth), int(found.imagelength)
            self.orientation = known_orientation(found.tags.valueof(ORIENTATION_TAG))
            limits.check_pixels(*self.size)
            limits.check(
                "max_decoded_bytes", max(found.nbytes, math.prod(found.chunks)), "too many decoded bytes"
            )
            if found.photometric not in (_WHITE_IS_ZERO, _BLACK_IS_ZERO, _RGB) or found.imagedepth != 1:
                raise DecodeError("a TIFF with these samples must be a flat grey or RGB picture")
            ends = [
                start + length for start, length in zip(found.dataoffsets, found.databytecounts, strict=False)
            ]
            if len(ends) < math.prod(found.chunked) or max(ends) > source.size:
                raise DecodeError("the TIFF is truncated: its data ends early")

    @contextmanager
    def _open(self) -> Iterator[Any]:
        with self._source.open() as file, tifffile.TiffFile(file) as tiff:
            if self._page:
                check_page(self._page, len(tiff.pages))
            yield tiff.pages[self._page]

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        with self._open() as page:
            try:
                samples = page.asarray(squeeze=False, maxworkers=1)  # (planes, 1, H, W, interleaved)
            except (ImportError, ValueError) as error:
                if "imagecodecs" not in str(error):
                    raise
                raise MissingDependencyError(
                    "this TIFF's compression needs: pip install imagecodecs"
                ) from error
            colours, extra = 3 if page.photometric == _RGB else 1, next(iter(page.extrasamples), 0)
            samples = np.moveaxis(samples[:, 0], 0, -1).reshape(*self.size[::-1], -1)
            pixels = to_8_bits(samples[..., :colours])
            pixels = 255 - pixels if page.photometric == _WHITE_IS_ZERO else pixels
            mode = "RGB" if colours == 3 else "L"
            if extra in (_PREMULTIPLIED, _STRAIGHT):
                pixels = np.dstack([pixels, to_8_bits(samples[..., colours])])
                mode += "a" if extra == _PREMULTIPLIED else "A"
            image = Image.frombytes(mode, self.size, pixels.tobytes())
            image.info["icc_profile"] = page.iccprofile
        self._source.check_unchanged()
        return flatten(image, options)
