"""Gets pixels for planned items: from the cache, or else by decoding and resizing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from blake3 import blake3

from mmproc.cache import Cache, seal
from mmproc.errors import CacheDisabledError, LimitError, UuidMissError, located
from mmproc.image_processors import ImageProcessor
from mmproc.items.header import from_record, to_record
from mmproc.items.opening import Item
from mmproc.items.threads import in_threads
from mmproc.layout import Pixels
from mmproc.media import DecodeOptions, ImageReader, VideoReader
from mmproc.messages import MediaPart
from mmproc.options import Options
from mmproc.plan import ItemPlan

FORMAT_VERSION = 1
"""Part of every key. Raise it when a source and plan come to give other pixels, or records change."""

Planned = tuple[Item, ItemPlan]


@dataclass(frozen=True)
class Loader:
    model_type: str
    family: ImageProcessor
    decoding: DecodeOptions
    cache: Cache | None
    threads: int

    def recall(self, parts: Sequence[tuple[MediaPart, Options]], opened: Sequence[Item]) -> list[Item | None]:
        """Items for parts that have only a uuid, from this request's other parts or from the cache."""
        if not parts:
            return []
        if self.cache is None:
            uuids = _uuids([part for part, _ in parts])
            raise CacheDisabledError(f"the cache is off, so send these uuids with their data: {uuids}", uuids)
        siblings = {(item.part.modality, item.part.uuid): item for item in opened}
        items: list[Item | None] = []
        records = self.cache.get([self._record_key(part) for part, _ in parts])
        for (part, options), record in zip(parts, records, strict=True):
            if sibling := siblings.get((part.modality, part.uuid)):
                items.append(Item(part, options, sibling.header, sibling.content, sibling.reader))
            else:
                items.append(None if record is None else Item(part, options, *from_record(record)))
        return items

    def miss(self, unknown: Sequence[MediaPart], planned: Sequence[Planned]) -> UuidMissError:
        """The error for `unknown` uuids. It also lists those whose pixels are gone, to save a second try."""
        recalled = [(item, plan) for item, plan in planned if item.reader is None]
        found = self._look_up([self._key(*entry) for entry in recalled])
        gone = [item.part for item, plan in recalled if self._key(item, plan) not in found]
        return _miss([*unknown, *gone])

    def load(self, planned: Sequence[Planned]) -> list[tuple[str, Pixels]]:
        """Each item's key and read-only pixels."""
        if not planned:
            return []
        digests = {id(item.content): item for item, _ in planned}
        digest_of = dict(zip(digests, map(Item.digest, digests.values()), strict=True))
        keys = [self._key(item, plan, digest_of[id(item.content)]) for item, plan in planned]
        found = self._look_up(keys)
        misses = {
            k: entry for k, entry in zip(keys, planned, strict=True) if k not in found and entry[0].reader
        }
        if gone := [
            item.part for k, (item, _) in zip(keys, planned, strict=True) if k not in {**found, **misses}
        ]:
            raise _miss(gone)

        workers = min(self.threads, len(misses))
        rendered = in_threads(
            lambda entry: self._render(*entry, self.threads // workers), misses.values(), workers
        )
        fresh = dict(zip(misses, rendered, strict=True))
        if self.cache is not None:
            records = {
                self._record_key(item.part): to_record(item.header, digest_of[id(item.content)])
                for item, _ in planned
                if item.part.uuid is not None and item.part.source is not None
            }
            if fresh or records:
                self.cache.put({**fresh, **records})
        pixels = {**found, **fresh}
        return [(key, pixels[key]) for key in keys]

    def _look_up(self, keys: Sequence[str]) -> Mapping[str, Pixels]:
        distinct = list(dict.fromkeys(keys))
        if self.cache is None or not distinct:
            return {}
        return {k: hit for k, hit in zip(distinct, self.cache.get(distinct), strict=True) if hit is not None}

    def _key(self, item: Item, plan: ItemPlan, digest: bytes | None = None) -> str:
        frames = plan.frames and (plan.frames.indices, plan.frames.times)
        return self._hash(
            digest or item.digest(), item.header.page, plan, frames, self.family.fingerprint(plan)
        )

    def _record_key(self, part: MediaPart) -> str:
        return self._hash("uuid", part.modality, part.uuid)

    def _hash(self, *facts: object) -> str:
        return blake3(repr((FORMAT_VERSION, self.model_type, self.decoding, facts)).encode()).hexdigest()

    def _render(self, item: Item, plan: ItemPlan, threads: int) -> Pixels:
        with located(item.part.where):
            try:
                out = np.empty((*plan.shape, 3), np.uint8)
                if isinstance(item.reader, ImageReader):
                    self.family.render_image(item.reader.decode(at_least=plan.resized_size), plan, out)
                elif item.reader is not None:
                    self._render_video(item.reader, plan, out, threads)
            except MemoryError:
                raise LimitError(f"there is not enough memory for pixels of shape {plan.shape}") from None
        return seal(out)

    def _render_video(self, reader: VideoReader, plan: ItemPlan, out: Pixels, threads: int) -> None:
        """Frames are resized as they arrive, so only a few are ever held at full size."""
        assert plan.frames is not None
        frames = reader.frames(plan.frames.indices, plan.resized_size, threads)
        jobs = zip(frames, plan.frames.times, out, strict=True)
        in_threads(
            lambda job: self.family.render_frame(job[0], job[1], plan, job[2]), jobs, threads, threads + 1
        )


def _uuids(parts: Sequence[MediaPart]) -> list[str]:
    return list(dict.fromkeys(part.uuid for part in parts if part.uuid))


def _miss(parts: Sequence[MediaPart]) -> UuidMissError:
    uuids = _uuids(parts)
    cause = "the cache does not hold these uuids for this model and these options"
    return UuidMissError(f"{cause}; send them again with their data: {uuids}", uuids)
