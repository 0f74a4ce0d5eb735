"""Writes a processor's final tensor in one pass from the resized uint8 pictures.

transformers normalises, pads, rearranges and joins in turn, and each step makes a float32 copy of the batch.
A *writer* runs the processor's own code with those steps switched off, so that its sizes, grids and refusals
hold, and then has the kernel write the tensor. A family's row says which writer fits its classes.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.overrides import TorchFunctionMode
from transformers import BatchFeature
from transformers.image_utils import SizeDict

from mmproc.image_processors import cut_into_tiles
from mmproc.interop import shared_memory
from mmproc.interop.auto.tensors import as_frames, as_tensor, in_torch_threads, is_rgb
from mmproc.kernel import operations
from mmproc.kernel.layout import PatchLayout, Pixels

_LEVELS_ONLY = {"do_rescale": False, "do_normalize": False}  # the pixels stay uint8
_UNJOINED = {**_LEVELS_ONLY, "do_pad": False, "return_tensors": None}


@dataclass(frozen=True)
class Call:
    """One call of an image or video processor's own `_preprocess`."""

    part: Any
    items: list[Any]
    args: tuple[Any, ...]
    options: Mapping[str, Any]

    def run(self, **changes: Any) -> BatchFeature:
        return self.part._preprocess(self.items, *self.args, **{**self.options, **changes})

    def dry_run(self) -> tuple[list[Pixels], BatchFeature]:
        """The resized pictures in order, and the result with only a shape for its pixel values.

        From the step that would normalise, the processor gets a tensor on torch's meta device, which costs
        nothing to rearrange.
        """
        pictures: list[Pixels] = []

        def collect(images: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            pictures.append(as_frames(images.to(torch.uint8)))  # it may have cast the levels to float
            return torch.empty(images.shape, device="meta")

        part = copy.copy(self.part)
        part.rescale_and_normalize = collect
        return pictures, replace(self, part=part).run(disable_grouping=True)


Writer = Callable[[Call, PatchLayout], BatchFeature | None]
"""What `call.run()` would give, or None to leave these options to it. The layout is of whole pictures."""


def stacked(call: Call, layout: PatchLayout) -> BatchFeature | None:
    """Pictures, or videos, stacked on a new first axis."""
    return None if call.options.get("do_pad") else padded(call, layout)


def padded(call: Call, layout: PatchLayout) -> BatchFeature | None:
    """The same, where `do_pad` fills each out with zeros to the largest's shape."""
    features = call.run(**_UNJOINED)
    for name in [name for name in features if name.startswith("pixel_values")]:
        entries = features[name]
        if len({entry.shape for entry in entries}) > 1 and not call.options.get("do_pad"):
            return None  # transformers has the error for this
        features[name] = _stack(entries, layout)
    return features.convert_to_tensors("pt")


def half_precision_tiles(call: Call, layout: PatchLayout) -> BatchFeature | None:
    """Every image's tiles end to end, normalised in bfloat16."""
    options = call.options
    if not options["do_rescale"] or not options["do_normalize"]:
        return None
    mean, std = (tuple(np.broadcast_to(options[name], 3).tolist()) for name in ("image_mean", "image_std"))
    layout = replace(layout, mean=mean, std=std, rescale=options["rescale_factor"], precision="bfloat16")
    features = call.run(**_UNJOINED)
    images = features["pixel_values"]
    counts = [len(tiles) for tiles in images]
    values, out = shared_memory.empty((sum(counts), *images[0].shape[1:]), torch.bfloat16)
    windows = np.split(out, np.cumsum(counts)[:-1])
    _patchify_each(list(zip(map(as_frames, images), windows, strict=True)), layout)
    features["pixel_values"] = values
    return features.convert_to_tensors("pt")


def masked_tiles(call: Call, layout: PatchLayout) -> BatchFeature | None:
    """(prompts, tiles, 3, H, W), padded with empty tiles, and a mask of pixels."""
    if not call.options["do_pad"]:
        return None
    features = call.run(**_UNJOINED)
    prompts = features.pop("pixel_values")
    side = call.options["max_image_size"]["longest_edge"]
    slots = len(prompts), max(map(len, prompts))
    values, values_out = shared_memory.empty((*slots, 3, side, side), torch.float32)
    mask, mask_out = shared_memory.empty((*slots, side, side), torch.int64)
    jobs = []
    for row, tiles in enumerate(prompts):
        jobs += [(as_frames(tile), values_out[row, slot, None]) for slot, tile in enumerate(tiles)]
        values_out[row, len(tiles) :] = 0
        mask_out[row, : len(tiles)] = 1
        mask_out[row, len(tiles) :] = 0
    _patchify_each(jobs, layout)
    return type(features)({"pixel_values": values, "pixel_attention_mask": mask, **features})


def tile_rows(call: Call, layout: PatchLayout) -> BatchFeature:
    """(prompts, tiles, 3, H, W), padded with empty tiles, and a mask of tiles."""
    pictures, features = call.dry_run()
    is_real = features["pixel_attention_mask"].numpy()
    values, out = shared_memory.empty(tuple(features["pixel_values"].shape), torch.float32)
    out[~is_real] = 0
    tiles = [tile[None] for frames in pictures for tile in frames]
    slots = [out[row, slot, None] for row, slot in np.argwhere(is_real)]
    _patchify_each(list(zip(tiles, slots, strict=True)), layout)
    features["pixel_values"] = values
    return features


def split_images(part: Any, images: torch.Tensor, max_image_size: Any, resample: Any = None) -> Any:
    """For `masked_tiles`: the tiles and thumbnail, with the rows and columns. Channels stay together."""
    side = max_image_size["longest_edge"]
    height, width = images.shape[-2:]
    rows, columns = height // side, width // side
    if not is_rgb(images) or len(images) != 1 or height % side or width % side or rows * columns < 2:
        return part.split_images(images, max_image_size, resample)
    tiles = np.empty((rows * columns + 1, side, side, 3), np.uint8)
    cut_into_tiles(as_frames(images)[0], tiles[:-1])
    tiles[-1:] = as_frames(part.resize(images, SizeDict(height=side, width=side), resample=resample))
    return as_tensor(tiles[None]), [rows], [columns]


def patches(call: Call, layout: PatchLayout) -> BatchFeature:
    """A row for each patch, and a grid for each item. Patches run in the layout's blocks."""
    layout = replace(
        layout,
        order="channels_first",
        patch_size=call.options["patch_size"],
        temporal_size=call.options.get("temporal_patch_size", 1),
    )
    values_name, grid_name = call.part.model_input_names[:2]
    pictures, grids = [], []
    for item in call.items:  # one at a time, since videos that go together are reordered by their shapes
        resized, features = replace(call, items=[item]).dry_run()
        pictures += resized
        grids.append(features[grid_name])
    features[values_name] = _join(pictures, layout).view(-1, *features[values_name].shape[1:])
    features[grid_name] = torch.cat(grids)
    return features


def merged_patches(call: Call, layout: PatchLayout) -> BatchFeature:
    """The same, where the patches that merge into one token follow each other."""
    return patches(call, replace(layout, order="channels_first", block_size=call.options["merge_size"]))


def strip(call: Call, layout: PatchLayout) -> BatchFeature:
    """One long picture of all the patches side by side."""
    layout = replace(layout, order="strip", patch_size=call.options["patch_size"])
    part = copy.copy(call.part)
    # On the meta device, its own `unfold` runs as Python, and takes longer than the pixels do.
    part.reshape_by_patch = lambda picture, _: torch.empty(
        layout.shape(1, *picture.shape[-2:]), device="meta"
    )
    with _KeepingLevels():
        pictures, features = replace(call, part=part).dry_run()
    features["pixel_values"] = _join(pictures, layout)[None]
    return features


class _KeepingLevels(TorchFunctionMode):
    """Skips `float()` on pictures, for a processor that casts them only to normalise them."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return args[0] if func is torch.Tensor.float and is_rgb(args[0]) else func(*args, **kwargs or {})


def padded_patches(call: Call, layout: PatchLayout) -> BatchFeature:
    """(pictures, patches, P·P·3), with each picture's patches padded by zeros.

    Cutting such patches from uint8 is cheap, so the processor does that, and normalising comes last.
    """
    features = call.run(**_LEVELS_ONLY)
    name = call.part.model_input_names[0]
    levels = features[name].numpy()
    side = math.isqrt(levels.shape[-1] // 3)
    values, out = shared_memory.empty(levels.shape, torch.float32)
    jobs = []
    for row, count in enumerate(_count_patches(features, name)):
        column_of_patches = levels[row, :count].reshape(1, -1, side, 3)
        jobs.append((column_of_patches, out[row, :count]))
        out[row, count:] = 0
    _patchify_each(jobs, replace(layout, order="channels_last", patch_size=side))
    features[name] = values
    return features


def _count_patches(features: BatchFeature, values_name: str) -> list[int]:
    """How many of each picture's patches are real. Padding has a position of −1, or a mask of 0."""
    is_real = torch.ones(features[values_name].shape[:2], dtype=torch.bool)
    for name, value in features.items():
        if name.endswith("_position_ids"):
            is_real = value[..., 0] >= 0
        elif name == "pixel_attention_mask":
            is_real = value > 0
    return is_real.sum(dim=1).tolist()


def _stack(entries: Sequence[torch.Tensor], layout: PatchLayout) -> torch.Tensor:
    """Entries of (3, H, W) or (N, 3, H, W), normalised and stacked, with zeros after the smaller ones."""
    largest = tuple(max(sizes) for sizes in zip(*(entry.shape for entry in entries), strict=True))
    values, out = shared_memory.empty((len(entries), *largest), torch.float32)
    jobs = []
    for entry, slot in zip(entries, out, strict=True):
        frames = as_frames(entry)
        count, height, width, _ = frames.shape
        pictures = slot.reshape(-1, *slot.shape[-3:])
        pictures[count:] = 0
        pictures[:count, :, height:] = 0
        pictures[:count, :, :height, width:] = 0
        jobs.append((frames, pictures[:count, :, :height, :width]))
    _patchify_each(jobs, layout)
    return values


def _join(pictures: Sequence[Pixels], layout: PatchLayout) -> torch.Tensor:
    """All the pictures' patches, end to end."""
    axis = layout.join_axis
    shapes = [layout.shape(*frames.shape[:3]) for frames in pictures]
    ends = np.cumsum([shape[axis] for shape in shapes]).tolist()
    values, out = shared_memory.empty((*shapes[0][:axis], ends[-1], *shapes[0][axis + 1 :]), torch.float32)
    _patchify_each(list(zip(pictures, np.split(out, ends[:-1], axis), strict=True)), layout)
    return values


def _patchify_each(jobs: Sequence[tuple[Pixels, NDArray[Any]]], layout: PatchLayout) -> None:
    """Normalise each job's frames into its window of the output."""
    in_torch_threads(lambda job: operations.patchify(job[0], layout, job[1]), jobs)
