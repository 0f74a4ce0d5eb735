"""Runs the vision tower once for each distinct item, and hands a step the features that its tokens take."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor, nn

from mmproc.errors import GenerationError, RequestError
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.device.internals import attention_of, set_attention
from mmproc.generation.scheduling.plan import Chunk
from mmproc.inputs import Ints, MediaItem
from mmproc.lru import Lru
from mmproc.models import Media, ModelAdapter
from mmproc.models.tensors import upload


class _Overlap(NamedTuple):
    """The part of one span of placeholders that a step computes."""

    request: EngineRequest
    item: MediaItem
    step_rows: Ints
    feature_rows: slice


def _overlaps(chunk: Chunk, first_row: int) -> Iterator[_Overlap]:
    """The placeholders in a chunk that starts at `first_row` of its step."""
    for item in chunk.request.prompt.items:
        first_feature = 0
        for offset, length in item.spans:
            start, stop = max(chunk.start, offset), min(chunk.stop, offset + length)
            if start < stop:
                step_rows = first_row + np.arange(start - chunk.start, stop - chunk.start)
                feature_rows = slice(first_feature + start - offset, first_feature + stop - offset)
                yield _Overlap(chunk.request, item, step_rows, feature_rows)
            first_feature += length


class VisionCache:
    """The vision tower's output by item key: what running prompts hold, and the most recent that fits."""

    def __init__(self, adapter: ModelAdapter, max_bytes: int, max_items: int | None = None) -> None:
        self.max_bytes = max_bytes
        self.num_encoded = 0
        self._adapter = adapter
        self._in_float32: ModelAdapter | None = None  # once the tower has overflowed float16
        self._recent = Lru[str, Tensor](max_bytes, max_items)
        self._alive: WeakValueDictionary[str, Tensor] = WeakValueDictionary()

    def media(self, chunks: list[Chunk]) -> Media | None:
        """The placeholder tokens among these chunks, packed in order, with their features."""
        overlaps: list[_Overlap] = []
        first_row = 0
        for chunk in chunks:
            if chunk.start < chunk.request.prompt.length:
                overlaps += _overlaps(chunk, first_row)
            first_row += chunk.stop - chunk.start
        if not overlaps:
            return None
        by_key = self._features({overlap.item.key: overlap.item for overlap in overlaps})
        for overlap in overlaps:
            overlap.request.features[overlap.item.key] = by_key[overlap.item.key]
        features = torch.cat([by_key[overlap.item.key][overlap.feature_rows] for overlap in overlaps])
        rows = np.concatenate([overlap.step_rows for overlap in overlaps])
        return Media(upload(rows, features.device), features)

    def clear(self) -> None:
        """Drop all but what running prompts hold."""
        self._recent.clear()

    def reset(self) -> None:
        """Drop everything."""
        self._recent.clear()
        self._alive = WeakValueDictionary()
        self._in_float32 = None  # its copy of the weights may be out of date

    def _features(self, items: dict[str, MediaItem]) -> dict[str, Tensor]:
        by_key = {key: features for key in items if (features := self._alive.get(key)) is not None}
        missing = [item for item in items.values() if item.key not in by_key]
        for modality in sorted({item.modality for item in missing}):
            by_key |= self._encode([item for item in missing if item.modality == modality])
        for key, features in by_key.items():
            self._recent.put(key, features, features.nbytes)
        return by_key

    def _encode(self, items: list[MediaItem]) -> dict[str, Tensor]:
        """Run the tower once over items of one modality."""
        features, sizes = self._run_tower(items), [item.num_tokens for item in items]
        if len(features) != sum(sizes):
            raise RequestError(
                f"{sum(sizes)} {items[0].modality} tokens stand for {len(features)} embeddings"
            )
        # Copies, since a view would keep every item's features alive.
        by_key = {item.key: part.clone() for item, part in zip(items, features.split(sizes), strict=True)}
        self._alive.update(by_key)
        self.num_encoded += len(items)
        return by_key

    def _run_tower(self, items: list[MediaItem]) -> Tensor:
        """A tower that was trained in bfloat16 can overflow float16. From then on, it runs in float32."""
        if self._in_float32 is None:
            features = self._adapter.encode(items)
            if features.dtype != torch.float16 or features.isfinite().all():
                return features
            self._in_float32 = _with_float32_tower(self._adapter)
        features = self._in_float32.encode(items).half()
        if not features.isfinite().all():
            raise GenerationError(
                f"the {items[0].modality}'s features are too large for float16; load with dtype='float32'"
            )
        return features


def _with_float32_tower(adapter: ModelAdapter) -> ModelAdapter:
    """A second adapter, which shares the decoder and has a float32 copy of the rest of the model."""
    shared = [adapter.decoder, adapter.model.get_output_embeddings()]
    copies: dict[int, Any] = {id(module): module for module in shared}
    copies |= {
        id(tensor): tensor for module in shared for tensor in (*module.parameters(), *module.buffers())
    }
    for tensor in (*adapter.model.parameters(), *adapter.model.buffers()):
        if id(tensor) not in copies and tensor.dtype == torch.float16:
            wide = tensor.detach().float()
            copies[id(tensor)] = nn.Parameter(wide, False) if isinstance(tensor, nn.Parameter) else wide
    twin = copy.deepcopy(adapter, copies)
    twin.dtype = torch.float32
    # The packed kernel is for half precision. `set_attn_implementation` would reset the shared decoder too.
    if config := getattr(twin.model.config, "vision_config", None):
        set_attention(config, "eager" if attention_of(config) == "eager" else "sdpa")
    return twin
