"""LLaVA-1.5, LLaVA-NeXT and LLaVA-OneVision."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mmproc.inputs import MediaItem
from mmproc.models import PictureAdapter, TileAdapter


class LlavaAdapter(TileAdapter):
    """An image is one tile."""


class NextAdapter(PictureAdapter):
    """The model joins an image's tiles by its size, drops their padding, and ends each row with a newline."""

    def encode_item(self, item: MediaItem) -> Sequence[Tensor]:
        return self.encode_image(item)

    def encode_image(self, item: MediaItem, **options: Any) -> Sequence[Tensor]:
        sizes = torch.tensor([item.facts["image_size"][::-1]])
        output = self.model.model.get_image_features(self.patches(item), sizes, return_dict=True, **options)
        return list(output.pooler_output)


class OneVisionAdapter(NextAdapter):
    """A video's frames are pooled, and an image is not tiled if its prompt has others."""

    def encode_item(self, item: MediaItem) -> Sequence[Tensor]:
        if item.modality == "video":
            output = self.model.model.get_video_features(self.patches(item)[None], return_dict=True)
            return list(output.pooler_output)
        is_tiled = len(item.views) > 1
        return self.encode_image(item, batch_num_images=[1 if is_tiled else 2])
