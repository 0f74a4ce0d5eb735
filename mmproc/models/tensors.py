"""From host arrays to what a model reads on its device."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from mmproc.inputs import FRACTION_STEPS
from mmproc.kernel.layout import PatchLayout


def upload(values: ArrayLike, device: torch.device, dtype: str | None = None) -> Tensor:
    """A copy on the device. To a GPU it goes from pinned memory, and the host does not wait."""
    array = np.asarray(values, dtype)
    pinned = device.type == "cuda"
    staged = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=pinned)
    staged.numpy()[...] = array
    return staged.to(device, non_blocking=pinned)


def unpack_positions(packed: Tensor) -> Tensor:
    """The inverse of `inputs.pack_positions`, in float32, for an adapter whose family has fractions."""
    return (packed & 0xFFFFFFFF).float() + (packed >> 32).float() / FRACTION_STEPS


def patchify(frames: Tensor, layout: PatchLayout) -> Tensor:
    """What the kernel's `patchify` gives for (T, H, W, 3) uint8, computed on the frames' device."""
    dtype = getattr(torch, layout.precision)
    levels, channel_axis = _arrange(frames, layout)
    values = levels.contiguous().to(dtype)
    scale, mean, std = layout.coefficients()
    if layout.rescale is not None:
        values.mul_(float(scale))
    device_mean, device_std = upload([mean, std], frames.device).to(dtype)
    values.movedim(channel_axis, -1).sub_(device_mean).div_(device_std)
    return values.view(layout.shape(*frames.shape[:3])).to(getattr(torch, layout.dtype))


def _arrange(frames: Tensor, layout: PatchLayout) -> tuple[Tensor, int]:
    """A view of the frames with its axes in the layout's order, and which of them is the channel."""
    if layout.order == "pictures":
        return frames.permute(0, 3, 1, 2), 1
    count, height, width, _ = frames.shape
    patch, block, depth = layout.patch_size, layout.block_size, layout.temporal_size
    missing = -count % depth
    if missing:
        frames = torch.cat([frames, frames[-1:].expand(missing, -1, -1, -1)])
    side = patch * block
    split = frames.view(-1, depth, height // side, block, patch, width // side, block, patch, 3)
    group, frame, block_row, row, y, block_column, column, x, channel = range(split.ndim)
    patches = group, block_row, block_column, row, column
    axes = {
        "channels_first": (*patches, channel, frame, y, x),
        "channels_last": (*patches, frame, y, x, channel),
        "strip": (channel, frame, y, *patches, x),
    }[layout.order]
    return split.permute(axes), axes.index(channel)
