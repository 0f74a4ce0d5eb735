"""Qwen3-VL and Qwen3.5."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mmproc.inputs import MediaItem
from mmproc.models import Media, ModelAdapter, joined


class Qwen3Adapter(ModelAdapter):
    """The first decoder layers add "deepstack" features. They travel as further columns of an item's."""

    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        output = self.run_tower(items)
        return torch.cat([joined(part) for part in (output.pooler_output, *output.deepstack_features)], dim=1)

    def decode(
        self, input_ids: Tensor, positions: Tensor, media: Media | None, arguments: Mapping[str, Any]
    ) -> Tensor:
        if media is not None:
            mask = torch.zeros_like(input_ids, dtype=torch.bool).index_fill_(0, media.rows, True)
            _, *deepstack = media.features.split(self.decoder.config.hidden_size, dim=1)
            arguments = {**arguments, "visual_pos_masks": mask[None], "deepstack_visual_embeds": deepstack}
        return super().decode(input_ids, positions, media, arguments)


class Qwen35Adapter(ModelAdapter):
    """Most decoder layers are gated delta nets. Unlike Qwen3-VL, it has no deepstack features."""

    recurrent_mixer = "linear_attn"
