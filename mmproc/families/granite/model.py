"""GraniteDocling."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmproc.families.qwen3.model import Qwen3Adapter
from mmproc.inputs import MediaItem


class GraniteAdapter(Qwen3Adapter):
    """The first decoder layers add "deepstack" features, as in Qwen3-VL. The tower reads each tile alone."""

    packed_vision = False

    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        at_once = 1 if self.device.type == "cpu" else 32  # one tile's activations fit a CPU's cache
        features = []
        for item in items:
            for tiles in self.patches(item).split(at_once):
                output = self.model.model.vision_model(tiles, fine=item.facts["fine_route"], return_dict=True)
                features.append(torch.cat([output.pooler_output, *output.deepstack_features], dim=1))
        return torch.cat(features)

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions[:1]

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden) / float(self.decoder.config.logits_scaling)
