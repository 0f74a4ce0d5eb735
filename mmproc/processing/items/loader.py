"""Gets each planned item's array: from the cache, or else by having its kind decode it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmproc.cache import Cache, seal
from mmproc.errors import DecodeError, LimitError, UuidMissError, located
from mmproc.image_processors import ImageProcessor, ItemPlan, Pixels
from mmproc.media import DecodeOptions
from mmproc.media_item import MediaItem
from mmproc.processing.items.keys import Keys
from mmproc.processing.items.opening import Item
from mmproc.processing.kinds import kind_named
from mmproc.processing.parts import MediaPart
from mmproc.threads import in_threads

Planned = tuple[Item, ItemPlan]
_MOST_CHARACTERS = 100_000  # of a text layer; a dense page has a tenth of that


class Loaded(NamedTuple):
    """A request's items with their pixels."""

    items: list[MediaItem]
    """With no `spans` yet: packing gives those."""
    losses: list[str]
    """With `allow_damaged`, a sentence for each thing that was wrong with a file."""


class Loader:
    """Turns plans into `MediaItem`s. An item is one cache entry, however many views it has."""

    def __init__(
        self,
        model_type: str,
        family: ImageProcessor,
        decoding: DecodeOptions,
        cache: Cache | None,
        threads: int,
    ) -> None:
        self.cache = cache
        self.keys = Keys(model_type, decoding)
        self._family = family
        self._layouts = {modality: kind_named(modality).layout(family) for modality in family.options}
        self._item_keys = {
            name: Keys(model_type, kind_named(name).decoding(decoding)) for name in family.options
        }
        self._threads = threads

    def load_items(self, planned: Sequence[Planned]) -> Loaded:
        """Each item's read-only pixels. Damaged ones are never cached, so that no hit can hide a loss."""
        keys = [self._key(item, plan) for item, plan in planned]
        pixels = self._cached(dict(zip(keys, planned, strict=True)))
        missed = [(key, entry) for key, entry in zip(keys, planned, strict=True) if key not in pixels]
        to_render = {key: (item, plan) for key, (item, plan) in missed if item.reader is not None}
        if uuid_only := [item.part for key, (item, _) in missed if key not in to_render]:
            raise uuid_miss(uuid_only)
        rendered = self._render_all(to_render) if to_render else {}
        losses = {key: item.reader.losses for key, (item, _) in to_render.items() if item.reader is not None}
        undamaged = {key: _to_entry(array) for key, array in rendered.items() if not losses[key]}
        if undamaged and self.cache is not None:
            self.cache.put(undamaged)
        pixels |= rendered
        media_items = []
        sentences: list[str] = []
        for key, (item, plan) in zip(keys, planned, strict=True):
            media_items.append(self._media_item(plan, key, pixels[key]))
            sentences.extend(f"{item.part.where}: {loss}" for loss in losses.get(key, ()))
        return Loaded(media_items, sentences)

    def with_text_layers(self, loaded: Loaded, items: Sequence[Item]) -> Loaded:
        """The loaded items of these, each with its `text_layer`."""
        pairs = zip(loaded.items, map(self._text_layer, items), strict=True)
        return loaded._replace(
            items=[replace(each, text_layer=text) if text else each for each, text in pairs]
        )

    def _text_layer(self, item: Item) -> str:
        """It only speeds the engine up, so text that is damaged, or gone from the cache, is no error."""
        kind, header = item.part.kind, item.header
        if not kind.may_have_text(header):
            return ""
        key = self.keys.of_text_layer(item.digest(), header.decoder, header.page)
        if self.cache is not None and (entry := self.cache.get([key])[0]) is not None:
            return entry.tobytes().decode()[:-1]
        if item.reader is None:
            return ""
        try:
            data = kind.text_layer(item.reader)[:_MOST_CHARACTERS].encode(errors="ignore")
        except DecodeError:
            return ""
        if self.cache is not None:
            self.cache.put({key: np.frombuffer(data + b"\n", np.uint8)})  # so that no entry is empty
        return data.decode()

    def without_pixels(self, planned: Sequence[Planned]) -> list[MediaPart]:
        """The parts that have neither data to decode nor pixels in the cache."""
        named = [(self._key(item, plan), (item, plan)) for item, plan in planned if item.reader is None]
        cached = self._cached(dict(named))
        return [item.part for key, (item, _) in named if key not in cached]

    def _key(self, item: Item, plan: ItemPlan) -> str:
        fingerprint = self._family.fingerprint(plan)
        keys, header = self._item_keys[item.part.modality], item.header
        return keys.of_pixels(item.digest(), header.decoder, header.page, plan, fingerprint)

    def _cached(self, planned: Mapping[str, Planned]) -> dict[str, NDArray[Any]]:
        if self.cache is None or not planned:
            return {}
        hits = {}
        for (key, (item, plan)), entry in zip(planned.items(), self.cache.get(list(planned)), strict=True):
            if entry is not None and not item.part.kind.is_stale(item.header, entry):
                hits[key] = _from_entry(entry, plan)
        return hits

    def _render_all(self, planned: Mapping[str, Planned]) -> dict[str, NDArray[Any]]:
        """Items share out the threads, and a video spreads its share over its frames."""
        # Results outlive the workers. Taken from this thread's heap, their pages are reused next time.
        pixels = {key: _allocate(item, plan) for key, (item, plan) in planned.items()}
        workers = min(self._threads, len(planned))

        def render(key: str) -> None:
            item, plan = planned[key]
            with _working_on(item, plan):
                item.part.kind.load(self._family, item.reader, plan, pixels[key], self._threads // workers)

        in_threads(render, planned, workers)
        return {key: seal(array) for key, array in pixels.items()}

    def _media_item(self, plan: ItemPlan, key: str, pixels: NDArray[Any]) -> MediaItem:
        return MediaItem(
            modality=plan.modality,
            key=key,
            spans=(),
            pixels=pixels,
            grid_thw=plan.grid_thw,
            token_grid=plan.token_grid,
            layout=self._layouts[plan.modality],
            source_size=plan.source_size,
            resized_size=plan.resized_size,
            timestamps=None if plan.frames is None else plan.frames.times,
            fps=None if plan.frames is None else plan.frames.fps,
            coordinate_range=self._family.coordinate_range,
            view_plans=plan.views,
            source_box=plan.source_box,
            facts=dict(plan.facts),
        )


def uuids_of(parts: Sequence[MediaPart]) -> list[str]:
    """The parts' distinct uuids, in order."""
    return list(dict.fromkeys(part.uuid for part in parts if part.uuid))


def uuid_miss(parts: Sequence[MediaPart]) -> UuidMissError:
    """The error that asks for these parts' data."""
    uuids = uuids_of(parts)
    cause = "the cache does not hold these uuids for this model and these options"
    return UuidMissError(f"{cause}; send them again with their data: {uuids}", uuids)


def _to_entry(array: NDArray[Any]) -> Pixels:
    """A cache holds bytes. Their type is the plan's, and so is in the key: no tier has to know of it."""
    return array.view(np.uint8)


def _from_entry(entry: Pixels, plan: ItemPlan) -> NDArray[Any]:
    array = entry.view(plan.dtype)
    return array if array.flags.aligned else seal(array.copy())  # a small reply lies anywhere in its buffer


def _allocate(item: Item, plan: ItemPlan) -> NDArray[Any]:
    with _working_on(item, plan):
        return np.empty(plan.array_shape, plan.dtype)


@contextmanager
def _working_on(item: Item, plan: ItemPlan) -> Iterator[None]:
    """Name the item in any refusal, and make running out of memory one."""
    with located(item.part.where):
        try:
            yield
        except MemoryError:
            raise LimitError(f"there is not enough memory for pixels of shape {plan.shape}") from None
