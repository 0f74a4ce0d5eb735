"""HunyuanOCR: patches in raster order, within a budget of pixels."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from mmproc.checkpoint.files import Checkpoint
from mmproc.image_processors import (
    CLIP_COLOURS,
    Frames,
    Grid,
    ItemPlan,
    MediaOptions,
    Modality,
    PatchImageProcessor,
    PatchLayout,
    Size,
)
from mmproc.image_processors.patches import MAX_ASPECT

_ENDS = 2  # learned tokens, one before the picture and one after


class HunyuanImageProcessor(PatchImageProcessor):
    """The tower adds a token to each row of the grid, and one at each end of the picture."""

    coordinate_range = 1000
    defaults: ClassVar[Mapping[Modality, Mapping[str, Any]]] = {
        "image": {
            **CLIP_COLOURS,
            "patch_size": 16,
            "merge_size": 2,
            "temporal_patch_size": 1,
            "min_pixels": 512**2,
            "max_pixels": 2048**2,
        }
    }

    def read(self, checkpoint: Checkpoint, modality: Modality) -> dict[str, Any]:
        """transformers resizes with the bicubic filter, whatever the checkpoint says."""
        return super().read(checkpoint, modality) | {"resample": 3}

    def layout(self, modality: Modality) -> PatchLayout:
        return replace(super().layout(modality), block_size=1)

    def plan_at(self, size: Size, resized: Size, frames: Frames | None = None) -> ItemPlan:
        plan = super().plan_at(size, resized, frames)
        return replace(plan, token_count=self.grid_tokens(plan.grid_thw))

    def grid_tokens(self, grid_thw: Grid) -> int:
        rows: int = grid_thw[1] // self.settings["image"]["merge_size"]
        return super().grid_tokens(grid_thw) + rows + _ENDS

    def max_tokens(self, modality: Modality, options: MediaOptions) -> int:
        """The most rows are those of the tallest sliver."""
        cells = super().max_tokens(modality, options)
        return cells + min(math.isqrt(cells * MAX_ASPECT) + 1, cells) + _ENDS
