"""LFM2-VL and LFM3-VL."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from mmproc.inputs import MediaItem
from mmproc.media_item import View
from mmproc.models import ModelAdapter, PictureAdapter, upload


class Lfm2Adapter(PictureAdapter):
    """Most decoder layers are short convolutions."""

    recurrent_mixer = "conv"

    def encode_item(self, item: MediaItem) -> Sequence[Tensor]:
        return [features for view in item.views for features in self._encode_view(view)]

    def _encode_view(self, view: View) -> Sequence[Tensor]:
        """A view's tiles are alike, so they need none of the padding that transformers' processor adds."""
        tiles, height, width, _ = view.pixels.shape
        rows, columns = height // view.layout.patch_size, width // view.layout.patch_size
        patches = self.view_patches(view).view(tiles, rows * columns, -1)
        shapes = upload([(rows, columns)] * tiles, self.device)
        mask = torch.ones(patches.shape[:2], dtype=torch.int32, device=self.device)
        return list(
            self.model.model.get_image_features(patches, shapes, mask, return_dict=True).pooler_output
        )


class Lfm3Adapter(ModelAdapter):
    """The tower reads rows of patches. The decoder mixes short convolutions, windows and full attention."""

    recurrent_mixer = "conv"
    packed_vision = False

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions[:1]
