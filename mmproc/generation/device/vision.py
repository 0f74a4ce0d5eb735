"""Runs the vision tower once for each distinct item or tile, and hands a step its tokens' features."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from blake3 import blake3
from torch import Tensor, nn

from mmproc.errors import GenerationError, RequestError
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.device.internals import attention_of, set_attention
from mmproc.generation.scheduling.plan import Chunk
from mmproc.inputs import Ints, MediaItem, Span
from mmproc.lru import Lru
from mmproc.models import Media, ModelAdapter, TileAdapter
from mmproc.models.tensors import upload

_KNOWN_PIECES = 1 << 14  # the tiles of some thousand pages
_NOT_FOR_THE_TOWER = ("key", "spans", "pixels", "text_layer")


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
    """The vision tower's output by item key: what running prompts hold, and the most recent that fits.

    Items of different keys may show the same, as blank pages do, or share tiles, as pages with margins do. So
    an item is looked up again by the pixels of its *pieces*: its tiles, or else all of it.
    """

    def __init__(self, adapter: ModelAdapter, max_bytes: int, max_items: int | None = None) -> None:
        self.max_bytes = max_bytes
        self.num_encoded = 0
        self._adapter = adapter
        self._in_float32: ModelAdapter | None = None  # once the tower has overflowed float16
        self._recent = Lru[str, Tensor](max_bytes, max_items)
        self._alive: WeakValueDictionary[str, Tensor] = WeakValueDictionary()
        self._pieces = Lru[bytes, tuple[str, slice]](max_items=_KNOWN_PIECES)  # the latest item with each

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
        overlaps.sort(key=lambda overlap: overlap.step_rows[0])  # two items' spans may alternate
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
        self._pieces.clear()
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
        """The features of items of one modality. The tower runs once, over the pieces that are new."""
        digests = {item: _digests(item, isinstance(self._adapter, TileAdapter)) for item in items}
        by_digest = {digest: self._find(digest) for own in digests.values() for digest in own}
        missing = {digest for digest, features in by_digest.items() if features is None}
        new: dict[MediaItem, list[bytes]] = {}
        for item, own in digests.items():
            if indices := {digest: index for index, digest in enumerate(own) if digest in missing}:
                missing.difference_update(indices)
                is_whole = len(indices) == len(own)
                new[item if is_whole else _with_tiles(item, list(indices.values()))] = list(indices)
        for own, features in zip(new.values(), self._tower_features(list(new)), strict=True):
            by_digest.update(zip(own, features.tensor_split(len(own)), strict=True))

        by_key = {}
        for item, own in digests.items():
            # A copy, since a view would keep every item's features alive.
            by_key[item.key] = torch.cat([part for each in own if (part := by_digest[each]) is not None])
            size = item.num_tokens // len(own)
            for index, digest in enumerate(own):
                self._pieces.put(digest, (item.key, slice(index * size, (index + 1) * size)))
        self._alive.update(by_key)
        return by_key

    def _find(self, digest: bytes) -> Tensor | None:
        key, rows = self._pieces.get(digest) or ("", slice(0))
        features = self._alive.get(key)
        return None if features is None else features[rows]

    def _tower_features(self, items: list[MediaItem]) -> list[Tensor]:
        if not items:
            return []
        features, sizes = self._run_tower(items), [item.num_tokens for item in items]
        if len(features) != sum(sizes):
            raise RequestError(
                f"{sum(sizes)} {items[0].modality} tokens stand for {len(features)} embeddings"
            )
        self.num_encoded += len(items)
        return list(features.split_with_sizes(sizes))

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


def _digests(item: MediaItem, by_tile: bool) -> list[bytes]:
    """A digest of what the tower is given for each of an item's pieces, which share its tokens evenly."""
    tiles = [tile for view in item.views for tile in view.pixels] if by_tile else []
    forms = {(view.pixels.shape[1:], view.layout) for view in item.views} if by_tile else set()
    if len(forms) == 1 and item.num_tokens % len(tiles) == 0:
        arrays, facts = tiles, [*forms, item.num_tokens // len(tiles)]
    else:
        named = [getattr(item, each.name) for each in fields(item) if each.name not in _NOT_FOR_THE_TOWER]
        arrays, facts = [item.pixels], [*named, item.pixels.shape, item.num_tokens]
    start = repr(facts).encode()
    return [blake3(start).update(np.ascontiguousarray(each).view(np.uint8).data).digest() for each in arrays]


def _with_tiles(item: MediaItem, indices: list[int]) -> MediaItem:
    """An item of only these tiles, for the tower."""
    tiles = [tile for view in item.views for tile in view.pixels]
    span = Span(0, item.num_tokens // len(tiles) * len(indices))
    pixels = np.stack([tiles[index] for index in indices])
    return replace(item, pixels=pixels, spans=(span,), layout=item.views[0].layout, view_plans=())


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
