"""MiniCPM-V 4.6: an item's number, and then each picture's overview and its rows of slices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.encodings import (
    Arrays,
    Checkpoint,
    Encoding,
    ItemPlan,
    MediaItem,
    ModelInputs,
    Pieces,
    Run,
    Tokenizer,
)
from mmproc.encodings.vllm import Field, Fields, VllmItem
from mmproc.grounding import tagged
from mmproc.image_processors import Pixels
from mmproc.kernel.operations import patchify_joined
from mmproc.protocols.formats.calls import XmlCallParser

_REF = ("<ref>", "</ref>")
_KEY_SUFFIXES = {"image": "", "video": "_videos"}


class MiniCpmEncoding(Encoding):
    """The model takes one strip of all the patches of a modality."""

    control_pattern = r"</?(image|slice|image_id)>|<\|(vision|audio)_\w+\|>"
    box_formats = (tagged(_REF, ("<box>", "</box>")), tagged(_REF, ("<point>", "</point>"), corners=1))
    tool_parser = XmlCallParser()

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {"image": "<|image_pad|>", "video": "<|video_pad|>"}

    def expand(self, plan: ItemPlan, number: int = 0) -> Pieces:
        overview, *sliced = plan.views
        picture: list[str | Run] = ["<image>", Run(overview.num_tokens), "</image>"]
        for slices in sliced:
            for row, column in np.ndindex(slices.tile_grid):
                opening = "\n<slice>" if row > 0 and column == 0 else "<slice>"
                picture += [opening, Run(math.prod(slices.token_grid)), "</slice>"]
        label = f"<image_id>{number}</image_id>" if plan.facts["use_image_id"] else ""
        return [label, *picture * (1 if plan.frames is None else len(plan.frames))]

    @classmethod
    def pixel_values(cls, items: Sequence[MediaItem]) -> NDArray[Any]:
        return patchify_joined([(tile[None], item.layout) for item in items for tile in in_token_order(item)])

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        arrays: Arrays = {}
        for modality, suffix in _KEY_SUFFIXES.items():
            if items := [item for item in inputs.items if item.modality == modality]:
                sizes = np.array(
                    [tile.shape[:2] for item in items for tile in in_token_order(item)], np.int32
                )
                arrays[f"pixel_values{suffix}"] = cls.pixel_values(items)[None]
                arrays[f"target_sizes{suffix}"] = sizes // items[0].layout.patch_size
        return arrays

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        """transformers has one strip of patches for all of an item's slices, and vLLM one for each."""
        item = source.item
        suffix, prefix = ("", "") if item.modality == "image" else ("_videos", "video_")
        strip = source.tensors[f"pixel_values{suffix}"][0]
        sizes = source.tensors[f"target_sizes{suffix}"].long()
        widths = (sizes.prod(-1) * item.layout.patch_size).tolist()
        padded = strip.new_zeros(len(widths), *strip.shape[:-1], max(widths))
        for row, piece in zip(padded, strip.split(widths, dim=-1), strict=True):
            row[..., : piece.shape[-1]] = piece
        return {
            f"{prefix}pixel_values": Field(padded),
            f"{prefix}tgt_sizes": Field(sizes),
            f"{prefix}use_vit_merger": Field([item.facts["downsample_mode"] != "4x"], on_cpu=True),
        }


def in_token_order(item: MediaItem) -> list[Pixels]:
    """The (height, width, 3) pixels of each of the item's runs: frame by frame, the overview first."""
    frames = len(item.views[0].pixels)
    by_frame = [np.split(view.pixels, frames) for view in item.views]
    return [tile for stacks in zip(*by_frame, strict=True) for stack in stacks for tile in stack]
