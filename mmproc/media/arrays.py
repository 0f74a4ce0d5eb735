"""From samples of any layout, depth and opacity to (H, W, 3) uint8."""

from __future__ import annotations

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.errors import DecodeError
from mmproc.kernel.layout import Pixels, Size
from mmproc.media.decode_options import WHITE, Colour
from mmproc.media.native import _pixels

SampleRange = tuple[float, float]  # the samples that stand for black and for white

_CHANNELS = (1, 3, 4)
_STRIP_SAMPLES = 1 << 18
_BLACK, _GREY = (0, 0, 0), (128, 128, 128)
_LIGHT = 224  # a level that hardly shows on white
_COVERING = 64  # an alpha that shows


def size_of(pixels: NDArray[Any]) -> Size:
    """The (width, height) of an (H, W, C) array."""
    return pixels.shape[1], pixels.shape[0]


def channels_last(array: NDArray[Any], *, video: bool = False) -> NDArray[Any]:
    """A (H, W, C) view of an image, or a (T, H, W, C) view of a video. An unclear layout is refused."""
    time_axis = "T, " if video else ""
    frame_shape = array.shape[1:] if video else array.shape
    if array.size and len(frame_shape) == 2:
        is_one_image_as_video = video and frame_shape[-1] in _CHANNELS
        if not is_one_image_as_video:
            return array[..., None]
    if array.size and len(frame_shape) == 3:
        first, last = frame_shape[0], frame_shape[-1]
        if first not in _CHANNELS and last <= 4:
            return array
        if first in _CHANNELS and last not in _CHANNELS:
            return np.moveaxis(array, -3, -1)
        if last == 3 and first != 3:  # an RGB image of one or four rows
            return array
        if first in _CHANNELS:
            raise DecodeError(
                f"the layout is ambiguous: it could be ({time_axis}H, W, C) or ({time_axis}C, H, W); "
                "pass PIL images instead"
            )
    raise DecodeError(
        f"{'a video' if video else 'an image'} must be a non-empty array of shape ({time_axis}H, W, C), "
        f"({time_axis}C, H, W) or ({time_axis}H, W), with 1, 3 or 4 channels"
    )


def infer_sample_range(samples: NDArray[Any]) -> SampleRange:
    """Black and white for these samples: by their type if that tells, else the usual range that holds them.

    Samples that fit no usual range, such as a depth map's, are stretched between their extremes and 0.
    """
    kind = samples.dtype.kind
    if kind == "b":
        return 0, 1
    if kind == "u" and samples.itemsize <= 2:
        return 0, np.iinfo(samples.dtype).max
    low, high = _finite_extremes(samples)
    if kind == "f":
        if low >= -0.1 and high <= 1.1:  # filters overshoot a little
            return 0, 1
        if low >= -25 and 16 < high <= 280:
            return 0, 255
    elif low >= 0 and high <= 255:
        return 0, 255
    elif low >= 0 and high <= 65535:
        return 0, min(np.iinfo(samples.dtype).max, 65535)
    return min(low, 0), max(high, 0)


def _finite_extremes(samples: NDArray[Any]) -> tuple[float, float]:
    low, high = float(samples.min()), float(samples.max())
    if np.isfinite([low, high]).all():
        return low, high
    finite = samples[np.isfinite(samples)]
    return float(finite.min(initial=0)), float(finite.max(initial=0))


def to_8_bits(samples: NDArray[Any], sample_range: SampleRange | None = None) -> Pixels:
    """Scale `sample_range`, or else the inferred range, to 0-255. uint8 samples are returned as they are."""
    if samples.dtype == np.uint8:
        return samples
    black, white = sample_range or infer_sample_range(samples)
    out = np.empty(samples.shape, np.uint8)
    rows = max(_STRIP_SAMPLES // samples[0].size, 1)
    for top in range(0, len(samples), rows):
        with np.errstate(invalid="ignore", over="ignore"):  # NaN becomes black
            strip = (samples[top : top + rows].astype(np.float64) - black) * (255 / (white - black))
        out[top : top + rows] = np.rint(np.nan_to_num(strip, copy=False).clip(0, 255))
    return out


def to_rgb(pixels: Pixels, background: Colour = WHITE) -> Pixels:
    """A new RGB array from (H, W, C) grey, grey and alpha, RGB or RGBA of any strides."""
    out = np.empty((*pixels.shape[:2], 3), np.uint8)
    _pixels.flatten(pixels, out, background)
    return out


def laid_on(pixels: Pixels, background: Colour | None) -> Pixels:
    """As `to_rgb`. With no `background` it is white, or a darker one if white would hide the picture."""
    on_background = to_rgb(pixels, background or WHITE)
    if background is not None or pixels.shape[2] not in (2, 4):
        return on_background
    alpha = pixels[..., -1]
    if alpha.min() >= _COVERING:
        return on_background
    if on_background.min() >= _LIGHT:
        on_black = to_rgb(pixels, _BLACK)
        return on_black if on_black.max() >= _COVERING else on_background
    return to_rgb(pixels, _GREY) if _has_white_shapes(pixels[..., :-1], alpha >= _COVERING) else on_background


def _has_white_shapes(colours: Pixels, covered: NDArray[np.bool_]) -> bool:
    """Whether white makes much of the outline against the transparent ground, as a logo's lettering does.

    A white page with rounded corners has too little ground, and a cut-out with a pale fringe too little
    white. Grey then shows both the white and the dark parts.
    """
    count = np.count_nonzero
    if count(covered) > 0.9 * covered.size:
        return False
    # By its own colour: laid on white, any mid-tone that fades out would be pale at its edge.
    white = covered & (reduce(np.minimum, np.moveaxis(colours, -1, 0)) >= _LIGHT)
    inside = covered[1:-1, 1:-1]
    surrounded = covered[:-2, 1:-1] & covered[2:, 1:-1] & covered[1:-1, :-2] & covered[1:-1, 2:]
    outline = inside & ~surrounded
    white_outline = outline & white[1:-1, 1:-1]
    return bool(count(white) > 0.02 * count(covered) and count(white_outline) > 0.2 * count(outline))


def stretch(pixels: Pixels, size: Size) -> Pixels:
    """New RGB pixels of another shape."""
    from PIL import Image

    return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC))
