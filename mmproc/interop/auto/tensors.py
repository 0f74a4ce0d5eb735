"""The kernel's operations on torch tensors of shape (..., 3, H, W), as transformers holds pictures.

Decoders and the kernel keep a pixel's three channels together. A tensor here is a view of such memory
with its axes in transformers' order, so pictures pass between the two without a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from mmproc.kernel import operations
from mmproc.kernel.layout import PatchLayout, Pixels
from mmproc.threads import in_threads


def is_rgb(pictures: Any) -> bool:
    """Whether the kernel can read this: a uint8 tensor of three channels, on the CPU."""
    if not isinstance(pictures, torch.Tensor) or pictures.ndim < 3 or pictures.numel() == 0:
        return False
    return pictures.dtype == torch.uint8 and pictures.is_cpu and pictures.shape[-3] == 3


def as_tensor(pixels: Pixels) -> torch.Tensor:
    """(..., H, W, 3) seen as (..., 3, H, W)."""
    writable = np.require(pixels, requirements="W")  # torch has no read-only tensors
    return torch.from_numpy(writable).movedim(-1, -3)


def as_frames(pictures: torch.Tensor) -> Pixels:
    """(..., 3, H, W) as (N, H, W, 3), copied only if each channel is stored apart."""
    planes = pictures.numpy().reshape(-1, *pictures.shape[-3:])
    if planes.strides[1] == 1:
        return np.moveaxis(planes, 1, -1)
    return np.stack([planes[:, channel] for channel in range(3)], axis=-1)


def normalising_layout(
    do_rescale: bool, rescale_factor: float, do_normalize: bool, image_mean: Any, image_std: Any
) -> PatchLayout | None:
    """The layout of whole pictures that rounds as transformers does, or None if the kernel has none."""
    if torch.get_default_dtype() != torch.float32:
        return None
    if not do_normalize:
        return PatchLayout(1, 1, 1, (0, 0, 0), (1, 1, 1), "pictures", rescale_factor) if do_rescale else None
    if np.shape(image_mean) not in [(), (1,), (3,)] or np.shape(image_std) not in [(), (1,), (3,)]:
        return None
    # transformers scales the mean and std up to the levels, and leaves the levels alone.
    white = np.float32(1 / rescale_factor if do_rescale else 1)
    mean = np.broadcast_to(np.asarray(image_mean, np.float32) * white, 3)
    std = np.broadcast_to(np.asarray(image_std, np.float32) * white, 3)
    if not std.all():
        return None
    return PatchLayout(1, 1, 1, tuple(mean.tolist()), tuple(std.tolist()), "pictures", rescale=1.0)


def in_torch_threads(work: Callable[[Any], Any], jobs: Sequence[Any]) -> list[Any]:
    """`work` on each job, in as many threads as torch may use. In a DataLoader's worker, that is one."""
    return in_threads(work, jobs, min(torch.get_num_threads(), len(jobs)))


class KeepingChannelsTogether(TorchFunctionMode):
    """While this is entered, the kernel resizes the thread's uint8 pictures, and copies keep their layout.

    Processors reach torch's `interpolate` by many routes, and by then they have chosen the size and filter.
    torch's own `stack` or `pad` would store each channel apart, which is slow, and slow again to undo.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.interpolate and _is_kernel_resize(args[0], kwargs):
            height, width = kwargs["size"]
            return _resize(args[0], height, width, kwargs["mode"])
        copy = _COPIES.get(func)
        result = copy(*args, **kwargs) if copy else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result


def _has_channels_together(pictures: Any) -> bool:
    return is_rgb(pictures) and pictures.stride(-3) == 1


def _pixels(pictures: torch.Tensor) -> Pixels:
    """The same memory as (..., H, W, 3)."""
    return pictures.movedim(-3, -1).numpy()


def _stack(tensors: Sequence[torch.Tensor], dim: int = 0, **others: Any) -> Any:
    if others or not _can_join(tensors, dim, extra_axes=1) or len({part.shape for part in tensors}) > 1:
        return NotImplemented
    return torch.stack([part.movedim(-3, -1) for part in tensors], dim).movedim(-1, -3)


def _cat(tensors: Sequence[torch.Tensor], dim: int = 0, **others: Any) -> Any:
    if others or not _can_join(tensors, dim, extra_axes=0):
        return NotImplemented
    if len({part.shape[:dim] + part.shape[dim + 1 :] for part in tensors}) > 1:
        return NotImplemented  # torch has the error for this
    return torch.cat([part.movedim(-3, -1) for part in tensors], dim).movedim(-1, -3)


def _can_join(parts: Sequence[torch.Tensor], dim: int, extra_axes: int) -> bool:
    """Whether all have their channels together, and the joined axis comes before those of a picture."""
    are_together = len(parts) > 0 and all(map(_has_channels_together, parts))
    return are_together and 0 <= dim < parts[0].ndim + extra_axes - 3


def _contiguous(pictures: torch.Tensor, **others: Any) -> Any:
    """Tiles are made contiguous so that their leading axes can be viewed as one, which this allows too."""
    if others or not _has_channels_together(pictures) or pictures.ndim < 5:
        return NotImplemented
    return as_tensor(np.ascontiguousarray(_pixels(pictures)))


def _pad(pictures: torch.Tensor, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Any:
    if not _has_channels_together(pictures) or len(pad) != 4 or min(pad) < 0 or mode != "constant" or value:
        return NotImplemented
    left, right, top, bottom = pad
    *leading, _, height, width = pictures.shape
    padded = np.zeros((*leading, top + height + bottom, left + width + right, 3), np.uint8)
    padded[..., top : top + height, left : left + width, :] = _pixels(pictures)
    return as_tensor(padded)


def _paint(pictures: torch.Tensor, index: Any, colour: Any) -> Any:
    """`pictures[..., rows, columns] = colour`, a whole row at a time, for a padding's colour."""
    is_window = isinstance(index, tuple) and all(part is ... or isinstance(part, slice) for part in index)
    if not (is_window and is_rgb(colour) and colour.shape == (3, 1, 1) and _has_channels_together(pictures)):
        return NotImplemented
    if not is_rgb(window := pictures[index]):
        return NotImplemented
    _pixels(window)[...] = np.tile(colour.numpy().ravel(), (window.shape[-1], 1))
    return None


def _gather(input: torch.Tensor, dim: int, index: torch.Tensor, **others: Any) -> Any:
    """One picture's patches, (1, N, levels), reordered whole and not level by level."""
    is_patches = input.dtype == torch.uint8 and input.ndim == 3 and len(input) == 1
    if others or not is_patches or dim not in (1, -2) or index.shape != input.shape or index.stride(2) != 0:
        return NotImplemented
    return input[0].index_select(0, index[0, :, 0])[None]


# Each takes the arguments of torch's function, and returns NotImplemented to leave the call to it.
_COPIES: dict[Any, Callable[..., Any]] = {
    torch.stack: _stack,
    torch.cat: _cat,
    torch.Tensor.contiguous: _contiguous,
    torch.nn.functional.pad: _pad,
    torch.Tensor.__setitem__: _paint,
    torch.Tensor.gather: _gather,
}


def _is_kernel_resize(pictures: torch.Tensor, options: Mapping[str, Any]) -> bool:
    size = options["size"]
    has_size = isinstance(size, Sequence) and len(size) == 2 and min(size) > 0
    has_filter = options["mode"] in get_args(operations.Filter) and options["antialias"]
    is_batch = is_rgb(pictures) and pictures.ndim == 4
    return is_batch and has_size and has_filter and not options["align_corners"]


def _resize(pictures: torch.Tensor, height: int, width: int, filter: operations.Filter) -> torch.Tensor:
    resized = np.empty((len(pictures), height, width, 3), np.uint8)

    def resize_one(index: int) -> None:
        operations.resize(as_frames(pictures[index])[0], height, width, filter, resized[index])

    in_torch_threads(resize_one, range(len(pictures)))
    return as_tensor(resized)
