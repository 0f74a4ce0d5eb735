"""MiniCPM: an item's number, and then each picture's overview and its rows of slices."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.encodings import (
    Arrays,
    Checkpoint,
    Encoding,
    Ints,
    ItemPlan,
    MediaItem,
    ModelInputs,
    Pieces,
    Run,
    Span,
    Tokenizer,
)
from mmproc.encodings.vllm import Field, Fields, VllmItem
from mmproc.grounding import tagged
from mmproc.image_processors import Pixels, ViewPlan
from mmproc.kernel.operations import patchify_joined
from mmproc.protocols.formats.calls import XmlCallParser

_REF = ("<ref>", "</ref>")
_KEY_SUFFIXES = {"image": "", "video": "_videos"}


class MiniCpmEncoding(Encoding):
    """The model takes one strip of all the patches of a modality."""

    control_pattern = r"</?(image|slice|image_id)>|<\|(vision|audio)_\w+\|>"
    box_formats = (tagged(_REF, ("<box>", "</box>")), tagged(_REF, ("<point>", "</point>"), corners=1))
    tool_parser = XmlCallParser()
    model_facts = ("downsample_mode",)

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


class MiniCpm47Encoding(MiniCpmEncoding):
    """MiniCPM-V 4.7 numbers no video, and places a picture's runs and tags on one canvas of positions."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        names = ("image_start", "image_end", "slice_start", "slice_end", "newline")
        self._tag_ids = {checkpoint.config.get(f"{name}_id") for name in names}

    def expand(self, plan: ItemPlan, number: int = 0) -> Pieces:
        if plan.frames is not None:
            plan = replace(plan, facts={**plan.facts, "use_image_id": False})
        return super().expand(plan, number)

    def prompt_positions(self, input_ids: Ints, items: Sequence[tuple[ItemPlan, Sequence[Span]]]) -> Ints:
        """Tags and newlines straight after a picture stay at its origin, and the text resumes past it."""
        positions = np.empty((3, len(input_ids)), np.int64)
        text_start = next_position = 0
        for plan, spans in items:
            canvas = _canvas_positions(plan.views)
            for overview in spans[:: sum(view.num_tiles for view in plan.views)]:
                start = overview.offset - 1  # its opening tag
                text_length = max(start - text_start, 0)
                positions[:, text_start:start] = np.arange(next_position, next_position + text_length)
                origin = next_position + text_length
                text_start = end = start + canvas.shape[1]
                while text_start < len(input_ids) and input_ids[text_start] in self._tag_ids:
                    text_start += 1
                positions[:, start:end] = np.maximum(origin + canvas, 0)
                positions[:, end:text_start] = origin
                next_position = origin + int(canvas.max()) + 1
        positions[:, text_start:] = np.arange(next_position, next_position + len(input_ids) - text_start)
        return positions

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        return {**super().media_arrays(inputs), "mm_token_type_ids": np.array([inputs.token_type_ids])}


def _canvas_positions(views: Sequence[ViewPlan]) -> Ints:
    """(3, tokens) for one picture from its first tag to its last, counted from the canvas's corner.

    The slices tile the canvas, and the overview is spread over it. Its tags lie just outside two corners,
    a slice's tags on the slice's corners, and a newline just past the end of its row.
    """
    overview, *sliced = views
    (rows, columns), (slice_height, slice_width) = views[-1].tile_grid, views[-1].token_grid
    height, width = rows * slice_height, columns * slice_width
    spread = product(*map(_spread, (height, width), overview.token_grid))
    points = [(-1, -1), *spread, (height, width)]
    for row, column in np.ndindex(rows, columns) if sliced else ():
        top, left = row * slice_height, column * slice_width
        if row > 0 and column == 0:
            points.append((top - 1, width))
        cells = list(product(range(top, top + slice_height), range(left, left + slice_width)))
        points += [cells[0], *cells, cells[-1]]
    return np.pad(np.array(points, np.int64).T, ((1, 0), (0, 0)))


def _spread(length: int, count: int) -> list[int]:
    """`count` whole numbers from 0 to `length` - 1. Halves round as in torch's float32 `linspace`."""
    last, steps = np.float32(length - 1), np.arange(count, dtype=np.float32)
    stride = last / np.float32(max(count - 1, 1))
    values = np.where(steps < max(count // 2, 1), stride * steps, last - stride * steps[::-1])
    return [round(value) for value in values.tolist()]


def in_token_order(item: MediaItem) -> list[Pixels]:
    """The (height, width, 3) pixels of each of the item's runs: frame by frame, the overview first."""
    frames = len(item.views[0].pixels)
    by_frame = [np.split(view.pixels, frames) for view in item.views]
    return [tile for stacks in zip(*by_frame, strict=True) for stack in stacks for tile in stack]
