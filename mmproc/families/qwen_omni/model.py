"""The Omni models' thinkers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmproc.families.qwen3.model import Qwen3Adapter
from mmproc.inputs import MediaItem
from mmproc.models import ModelAdapter, upload
from mmproc.models.tensors import unpack_positions


class Omni25Adapter(ModelAdapter):
    """Qwen2.5-Omni."""

    packed_vision = False

    def __init__(self, model: Any) -> None:
        super().__init__(getattr(model, "thinker", model))

    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        if items[0].modality != "audio":
            return super().encode(items)
        return torch.cat([self.encode_sound(item) for item in items])

    def encode_sound(self, item: MediaItem) -> Tensor:
        """One at a time, so that a sound's features do not depend on what it was padded to."""
        features = upload(item.values[: item.facts["frames"]].T[None], self.device).to(self.dtype)
        mask = torch.ones_like(features[:, 0], dtype=torch.int64)
        heard: Tensor = self.model.get_audio_features(features, mask, return_dict=True).last_hidden_state
        return heard


class Omni3Adapter(Omni25Adapter, Qwen3Adapter):
    """Qwen3-Omni. Pictures have Qwen3-VL's deepstack features, and positions may be fractions."""

    def encode_sound(self, item: MediaItem) -> Tensor:
        """Sound adds nothing to the first layers, so its further columns are zeros."""
        heard = super().encode_sound(item)
        layers = len(self.model.config.vision_config.deepstack_visual_indexes)
        return torch.nn.functional.pad(heard, (0, layers * heard.shape[1]))

    def position_ids(self, positions: Tensor) -> Tensor:
        return unpack_positions(positions)[:, None]
