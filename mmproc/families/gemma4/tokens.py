"""Gemma 4's tokens, and its patches padded to the budget."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.encodings import Arrays, Checkpoint, Encoding, Ints, ItemPlan, MediaItem, ModelInputs, Tokenizer
from mmproc.families.gemma4.formats import THOUGHTS, Gemma4CallParser
from mmproc.grounding import JsonFormat
from mmproc.kernel.operations import empty_patches, patchify


class Gemma4Encoding(Encoding):
    """An image is one run between its two tokens. A video is such a run for each frame, after its time."""

    reasoning_parser = THOUGHTS
    tool_parser = Gemma4CallParser()
    control_pattern = r"<\|(image|audio)\|?>|<(image|audio)\|>"
    box_formats = (JsonFormat(("box_2d",), ("point", "point_2d"), y_first=True),)
    packable = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        named = tokenizer.named_tokens
        self.placeholders = {"image": named.get("image_token", "<|image|>"), "video": "<|video|>"}
        self._start, self._end = named.get("boi_token", "<|image>"), named.get("eoi_token", "<image|>")

    def expand(self, plan: ItemPlan, number: int = 0) -> str:
        picture = self._start + self.placeholders[plan.modality] + self._end
        if plan.frames is None:
            return picture
        return " ".join(f"{int(time // 60):02}:{int(time % 60):02} {picture}" for time in plan.frames.times)

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        arrays: Arrays = {"mm_token_type_ids": np.array([inputs.token_type_ids])}
        if images := [item for item in inputs.items if item.modality == "image"]:
            arrays["pixel_values"], arrays["image_position_ids"] = _padded_patches(images)
        if videos := [item for item in inputs.items if item.modality == "video"]:
            arrays["pixel_values_videos"], arrays["video_position_ids"] = _padded_patches(videos)
            arrays["num_frames_per_video"] = np.array([len(item.pixels) for item in videos], np.int64)
        return arrays

    @classmethod
    def packing_obstacle(cls, checkpoint: Checkpoint) -> str | None:
        """The unified model builds its masks in another way, which suits a packed row."""
        if checkpoint.model_type == "gemma4" and checkpoint.model_setting("use_bidirectional_attention"):
            return "its images attend both ways, and transformers misplaces them in a packed row"
        return super().packing_obstacle(checkpoint)


def _padded_patches(items: Sequence[MediaItem]) -> tuple[NDArray[Any], Ints]:
    """(images or frames, patches, values) and each patch's (x, y). Padding is 0 at the position (−1, −1)."""
    pictures = [(frame, item) for item in items for frame in item.pixels]
    length = max(item.facts["padded_patches"] for item in items)
    layout = items[0].layout
    values = empty_patches((len(pictures), length, 3 * layout.patch_size**2), layout.dtype)
    positions = np.full((len(pictures), length, 2), -1, np.int64)
    for index, (frame, item) in enumerate(pictures):
        _, rows, columns = item.grid_thw
        count = rows * columns
        patchify(frame[None], item.layout, values[index, :count])
        values[index, count:] = 0
        positions[index, :count, 1], positions[index, :count, 0] = np.divmod(np.arange(count), columns)
    return values, positions
