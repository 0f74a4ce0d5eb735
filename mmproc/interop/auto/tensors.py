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
    """While this is entered, the kernel resizes the thread's uint8 pictures, and stacking keeps their layout.

    Processors reach torch's `interpolate` by many routes, and by then they have chosen the size and filter.
    torch's own `stack` would store each channel apart, which is slow, and slow again to undo.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.interpolate and _is_kernel_resize(args[0], kwargs):
            height, width = kwargs["size"]
            return _resize(args[0], height, width, kwargs["mode"])
        if func is torch.stack and _is_stack_of_pictures(*args, **kwargs):
            return _stack(*args, **kwargs)
        return func(*args, **kwargs)


def _is_stack_of_pictures(parts: Sequence[torch.Tensor], dim: int = 0, **others: Any) -> bool:
    """Whether all have their channels together, and the new axis goes before those of a picture."""
    if others or not parts or not all(is_rgb(part) and part.stride(-3) == 1 for part in parts):
        return False
    return len({part.shape for part in parts}) == 1 and 0 <= dim <= parts[0].ndim - 3


def _stack(parts: Sequence[torch.Tensor], dim: int = 0) -> torch.Tensor:
    return torch.stack([part.movedim(-3, -1) for part in parts], dim).movedim(-1, -3)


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
