"""Gemma 4."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmproc.families.gemma4.sound import pieces_of
from mmproc.inputs import MediaItem
from mmproc.models import AttentionLayer, CannotPageError, Media, PictureAdapter, upload


class Gemma4Adapter(PictureAdapter):
    """Windowed and full layers differ in their heads, and the last layers may read earlier ones' KV."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        config = model.config
        placeholders = [config.image_token_id, config.video_token_id, config.audio_token_id]
        self._placeholders = upload([token for token in placeholders if token is not None], self.device)

    def kv_shape(self, index: int) -> tuple[int, int]:
        attention = self.decoder.layers[index].self_attn
        return self.num_heads // attention.num_key_value_groups, attention.head_dim

    def layer_spec(self, index: int) -> AttentionLayer:
        config = self.decoder.config
        if config.use_bidirectional_attention == "all":
            raise CannotPageError(
                "this Gemma's text attends both ways, so its keys and values cannot be kept"
            )
        window = self.decoder.layers[index].self_attn.sliding_window
        spec = AttentionLayer(*self.kv_shape(index), window)
        if config.use_bidirectional_attention == "vision" and window:
            spec = replace(spec, two_way="within_window")
        with_kv = range(self.num_layers - config.num_kv_shared_layers)
        if index not in with_kv:
            alike = [layer for layer in with_kv if config.layer_types[layer] == config.layer_types[index]]
            spec = replace(spec, shares_with=alike[-1])
        return spec

    def encode_item(self, item: MediaItem) -> Sequence[Tensor]:
        """An item's frames are alike, so they need none of the padding that transformers' processor adds."""
        if item.modality == "audio":
            return [self._encode_sound(piece) for piece in pieces_of(item.values, item.facts["frames"])]
        frames, rows, columns = item.grid_thw
        patches = self.patches(item).view(frames, rows * columns, -1)
        y, x = np.divmod(np.arange(rows * columns), columns)
        positions = upload(np.column_stack([x, y]), self.device).expand(frames, -1, -1)
        return list(self.model.model.get_image_features(patches, positions, return_dict=True).pooler_output)

    def _encode_sound(self, piece: NDArray[np.float32]) -> Tensor:
        features = upload(piece[None], self.device).to(self.dtype)
        mask = torch.ones(features.shape[:2], dtype=torch.bool, device=self.device)
        heard: Tensor = self.model.model.get_audio_features(features, mask, return_dict=True).pooler_output[0]
        return heard

    def decode(
        self, input_ids: Tensor, positions: Tensor, media: Media | None, arguments: Mapping[str, Any]
    ) -> Tensor:
        is_placeholder = (input_ids[:, None] == self._placeholders).any(1)
        input_ids = torch.where(is_placeholder, self.decoder.config.pad_token_id, input_ids)
        if getattr(self.decoder, "hidden_size_per_layer_input", 0):
            arguments = {
                **arguments,
                "per_layer_inputs": self.decoder.get_per_layer_inputs(input_ids[None], None),
            }
        return super().decode(input_ids, positions, media, arguments)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.decoder.config.final_logit_softcapping
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)


class UnifiedAdapter(Gemma4Adapter):
    """As in transformers' `generate`, an image attends to all of itself in every layer."""

    def layer_spec(self, index: int) -> AttentionLayer:
        spec = super().layer_spec(index)
        return replace(spec, two_way="whole") if self.decoder.config.use_bidirectional_attention else spec
