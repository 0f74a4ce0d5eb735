"""MiniCPM-V and MiniCPM-OCR."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmproc.families.minicpm.tokens import in_token_order
from mmproc.inputs import MediaItem
from mmproc.models import PictureAdapter, patchify, upload


class MiniCpmAdapter(PictureAdapter):
    """The decoder is Qwen3.5's. The tower reads an item's overviews and slices as one strip of patches."""

    recurrent_mixer = "linear_attn"

    def encode_item(self, item: MediaItem) -> Sequence[Tensor]:
        tiles = in_token_order(item)
        strip = torch.cat([patchify(upload(tile[None], self.device), item.layout) for tile in tiles], dim=-1)
        sizes = upload([tile.shape[:2] for tile in tiles], self.device, "int32") // item.layout.patch_size
        output = self.model.model.get_image_features(
            strip[None].to(self.dtype), sizes, downsample_mode=item.facts["downsample_mode"], return_dict=True
        )
        return list(output.pooler_output)


class MiniCpm47Adapter(MiniCpmAdapter):
    """MiniCPM-V 4.7, whose decoder takes positions on three axes."""

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions[:, None]
