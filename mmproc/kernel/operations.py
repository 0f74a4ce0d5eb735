"""Resize and normalise-into-patches in native code, bit for bit as transformers does them with torch.

Both release the GIL and use AVX-512, AVX2 or NEON where the CPU has it. Every path gives the same bytes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from mmproc import checks
from mmproc.errors import OptionError
from mmproc.kernel import _kernel
from mmproc.kernel.layout import DTYPES, DType, PatchLayout, Pixels, stored_as

__all__ = ["Filter", "empty_patches", "patchify", "patchify_joined", "resize"]

Filter = Literal["bilinear", "bicubic", "lanczos"]  # in the order of the C enum
_Formula = tuple[float, list[float], list[float]]
_FILTERS = get_args(Filter)
_PATH = _kernel.paths()[0]
_LONGEST_CACHED_SIDE = 16384  # with the entry count, bounds the cached weights to about 25 MB
_HUGE_PAGE = 2 << 20
_ALWAYS_MAPPED = 32 << 20  # glibc reuses smaller blocks, but maps larger ones afresh each time
_cached_axis = lru_cache(maxsize=64)(_kernel.axis)


def resize(
    image: Pixels, height: int, width: int, filter: Filter = "bicubic", out: Pixels | None = None
) -> Pixels:
    """Resize (H, W, 3) uint8 with antialiasing, into `out` if given.

    Crops and other views with whole rows are read and written in place. Without `out`, an image that
    already has this size is returned itself.
    """
    checks.choice("filter", filter, _FILTERS)
    _check_pixels(image, "image", ("height", "width"))
    shape = (height, width, 3)
    if out is not None:
        _check_out(out, shape, np.uint8)
    elif image.shape == shape:
        return image
    try:
        axes = _axis(image.shape[0], height, filter), _axis(image.shape[1], width, filter)
        target = out if out is not None and _has_packed_rows(out) else np.empty(shape, np.uint8)
        _kernel.resize(_readable(image, target), target, *axes, _PATH)
    except (ValueError, TypeError, OverflowError) as error:
        raise OptionError(f"cannot resize {image.shape} to {shape}: {error}") from None
    if out is None or out is target:
        return target
    out[...] = target
    return out


def patchify(
    frames: Pixels, layout: PatchLayout, out: NDArray[Any] | None = None, dtype: DType | None = None
) -> NDArray[Any]:
    """Normalise (T, H, W, 3) uint8 into an array of `layout.shape(T, H, W)`, in `out` if given.

    `dtype` is the layout's by default. bfloat16 comes as uint16: see `mmproc.kernel.layout`.
    `out` may be a window of a larger array, such as `padded[:, :, :H, :W]`, if its last axis is contiguous.
    """
    _check_frames(frames, layout)
    dtype = checks.choice("dtype", dtype or layout.dtype, DTYPES)
    shape = layout.shape(*frames.shape[:3])
    if out is None:
        out = empty_patches(shape, dtype)
    _check_out(out, shape, DTYPES[dtype])
    try:
        table, formula = _values(layout, dtype)
        block_size = 1 if layout.order == "pictures" else layout.block_size
        patches = _by_patch(out, layout)
        _kernel.patchify(_readable(frames, out), patches, block_size, table, formula, _PATH)
    except (ValueError, TypeError, OverflowError) as error:
        raise OptionError(f"cannot cut {frames.shape} into {layout}: {error}") from None
    return out


def patchify_joined(parts: Sequence[tuple[Pixels, PatchLayout]], dtype: DType | None = None) -> NDArray[Any]:
    """`patchify` each (frames, layout) into one array, one after another along the layouts' `join_axis`.

    Pictures smaller than the largest are padded with zeros, below and to the right.
    """
    for frames, layout in parts:
        _check_frames(frames, layout)
    first_layout = parts[0][1]
    axis = first_layout.join_axis
    dtype = checks.choice("dtype", dtype or first_layout.dtype, DTYPES)
    shapes = [layout.shape(*frames.shape[:3]) for frames, layout in parts]
    joined_shape = [max(sizes) for sizes in zip(*shapes, strict=True)]
    joined_shape[axis] = sum(shape[axis] for shape in shapes)
    joined = empty_patches(tuple(joined_shape), dtype)
    start = 0
    for (frames, layout), shape in zip(parts, shapes, strict=True):
        stop = start + shape[axis]
        window = joined[:, :, start:stop] if layout.order == "strip" else joined[start:stop]
        if layout.order == "pictures":
            window = _pad_around(window, *shape[2:])
        patchify(frames, layout, window, dtype)
        start = stop
    return joined


def empty_patches(shape: tuple[int, ...], dtype: DType = "float32") -> NDArray[Any]:
    """An uninitialised array for `patchify` to fill.

    Page faults are half the cost of filling a large array. NumPy asks Linux for huge pages, but gets them
    only for the aligned middle, so a large array is cut from a block with room to align both ends.
    """
    storage = np.dtype(DTYPES[dtype])
    size = storage.itemsize * math.prod(shape)
    if size < _ALWAYS_MAPPED:
        return np.empty(shape, storage)
    block = np.empty(size + 2 * _HUGE_PAGE, np.uint8)
    return np.ndarray(shape, storage, block, offset=-block.ctypes.data % _HUGE_PAGE)


def _pad_around(pictures: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Zero (T, 3, H, W) outside its top left corner of this size, and return that corner."""
    pictures[:, :, height:] = 0
    pictures[:, :, :height, width:] = 0
    return pictures[:, :, :height, :width]


def _by_patch(out: NDArray[Any], layout: PatchLayout) -> NDArray[Any]:
    """`out` with the axes (patch, channel, frame, y, x), where a whole picture counts as one patch.

    The C code follows this view's strides, and so knows nothing of orders. Splitting an axis never copies.
    """
    side, depth = layout.patch_size, layout.temporal_size
    if layout.order == "pictures":
        return out[:, :, None]
    if layout.order == "strip":
        return out.reshape(3, depth, side, -1, side).transpose(3, 0, 1, 2, 4)
    if layout.order == "channels_last":
        return out.reshape(-1, depth, side, side, 3).transpose(0, 4, 1, 2, 3)
    return out.reshape(-1, 3, depth, side, side)


@lru_cache(maxsize=64)
def _values(layout: PatchLayout, dtype: DType) -> tuple[NDArray[Any], _Formula | None]:
    """The value of every level, and the coefficients if float32 arithmetic gives them, which is faster."""
    table = stored_as(layout.values(), dtype)
    if layout.precision != "float32":
        return table, None
    scale, mean, std = layout.coefficients()
    return table, (float(scale), mean.tolist(), std.tolist())


def _axis(in_size: int, out_size: int, filter: Filter) -> _kernel.Axis | None:
    if in_size == out_size:
        return None
    make = _cached_axis if max(in_size, out_size) <= _LONGEST_CACHED_SIDE else _kernel.axis
    return make(in_size, out_size, _FILTERS.index(filter))


def _has_packed_rows(pixels: Pixels) -> bool:
    return pixels.strides[-2:] == (3, 1)


def _readable(pixels: Pixels, out: NDArray[Any]) -> Pixels:
    """`pixels`, or a copy if the kernel could not read them, or would overwrite them."""
    return pixels if _has_packed_rows(pixels) and not np.may_share_memory(pixels, out) else pixels.copy()


def _check_frames(frames: Pixels, layout: PatchLayout) -> None:
    _check_pixels(frames, "frames", ("frames", "height", "width"))
    if min(layout.patch_size, layout.block_size, layout.temporal_size) < 1 or 0 in layout.std:
        raise OptionError(f"a layout needs positive sizes and a std other than 0, got {layout}")


def _check_pixels(pixels: Pixels, name: str, axes: tuple[str, ...]) -> None:
    is_uint8 = isinstance(pixels, np.ndarray) and pixels.dtype == np.uint8
    if not is_uint8 or pixels.ndim != len(axes) + 1 or pixels.shape[-1] != 3:
        raise OptionError(f"{name} must be uint8 of shape ({', '.join(axes)}, 3), got {_describe(pixels)}")


def _check_out(out: NDArray[Any], shape: tuple[int, ...], dtype: type[np.generic]) -> None:
    is_writable = isinstance(out, np.ndarray) and out.flags.writeable
    if not is_writable or out.dtype != dtype or out.shape != shape:
        raise OptionError(f"out must be writable {dtype.__name__} of shape {shape}, got {_describe(out)}")


def _describe(value: object) -> str:
    if not isinstance(value, np.ndarray):
        return type(value).__name__
    return f"{'' if value.flags.writeable else 'read-only '}{value.dtype} of shape {value.shape}"
