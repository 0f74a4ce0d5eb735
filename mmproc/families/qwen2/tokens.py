"""Qwen2-VL, and Qwen2.5-VL, whose time positions follow the clock."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.encodings.base import Arrays, GridEncoding
from mmproc.grounding import BARE_CORNERS, BARE_LISTS, BARE_QUADS, JsonFormat, PatternFormat, tagged
from mmproc.image_processors import ItemPlan
from mmproc.inputs import Ints, Modality, ModelInputs

_OBJECT = ("<|object_ref_start|>", "<|object_ref_end|>")
_XML_POINTS = r'<points?(?P<numbers>(?:\s+[xy]\d*="[\d.]+")++)[^<>]*>(?P<label>[^<>]*)</points?>'


class Qwen2Encoding(GridEncoding):
    """An item is one run between the vision tokens that the template writes."""

    openers: Sequence[str] = ("<|vision_start|>",)
    closers: Sequence[str] = ("<|vision_end|>",)
    packable = True
    grounding_tokens = tuple(
        f"<|{name}_{edge}|>" for name in ("object_ref", "box", "quad") for edge in ("start", "end")
    )
    control_pattern = r"<\|(endoftext|im_\w+|(vision|audio)_\w+)\|>|<tts_\w+>"
    box_formats = (
        JsonFormat(),
        tagged(_OBJECT, ("<|box_start|>", "<|box_end|>")),
        tagged(_OBJECT, ("<|quad_start|>", "<|quad_end|>"), corners=4),
        PatternFormat(_XML_POINTS, corners=1),
        BARE_QUADS,
        BARE_CORNERS,
        BARE_LISTS,
    )

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {
            "image": tokenizer.named_tokens.get("image_token", "<|image_pad|>"),
            "video": tokenizer.named_tokens.get("video_token", "<|video_pad|>"),
        }
        self.frames_per_group: int = checkpoint.media_config("video").get("temporal_patch_size", 2)

    def markers(self, modality: Modality) -> Sequence[str]:
        """The second is FastDeploy's."""
        return (self.placeholders[modality], f"<|{modality}@placeholder|>")


class Qwen25Encoding(Qwen2Encoding):
    """A frame group's time position is its time in seconds, times the model's `tokens_per_second`."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self._tokens_per_second = checkpoint.config.get("vision_config", {}).get("tokens_per_second", 4)

    def positions(self, plan: ItemPlan, length: int) -> Ints:
        positions = super().positions(plan, length)
        frames = plan.frames
        if frames is None:
            return positions
        if frames.constant_rate:  # in float32, as the model does it: the truncation depends on that
            step = np.float32(self._tokens_per_second) * np.float32(self.frames_per_group / frames.fps)
            ticks = np.arange(plan.token_grid[0], dtype=np.float32) * step
        else:
            starts = np.array(frames.times[:: self.frames_per_group])
            ticks = (starts - starts[0]) * self._tokens_per_second + 1e-6
        groups, rows, columns = positions
        return np.stack([ticks.astype(np.int64)[groups], rows, columns])

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        arrays = super().media_arrays(inputs)
        if seconds := [item.layout.temporal_size / item.fps for item in inputs.items if item.fps]:
            arrays["second_per_grid_ts"] = np.array(seconds, np.float32)
        return arrays
