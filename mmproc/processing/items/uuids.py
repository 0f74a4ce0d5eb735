"""Lets a uuid stand for a source that was sent before, through a record in the cache."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mmproc.cache import Record
from mmproc.errors import CacheDisabledError
from mmproc.image_processors import MediaOptions, Pixels
from mmproc.processing.items.loader import Loader, uuid_miss, uuids_of
from mmproc.processing.items.opening import Item
from mmproc.processing.items.planner import Planner
from mmproc.processing.parts import MediaPart


@dataclass(frozen=True)
class Uuids:
    """Writes and reads uuid records. A record holds a source's digest and header: enough to plan with."""

    planner: Planner
    loader: Loader

    def resolve(
        self, parts: Sequence[tuple[MediaPart, MediaOptions]], opened: Sequence[Item], *, remember: bool
    ) -> list[Item]:
        """An item for each part, in order: the opened one, or the one that the part's uuid stands for.

        With `remember`, the uuids of the opened items are first pointed at their data.
        """
        if remember:
            self._remember(opened)
        uuid_only = [(part, options) for part, options in parts if part.source is None]
        known = {item.part: item for item in (*opened, *self._recall(uuid_only, opened))}
        items = [known[part] for part, _ in parts if part in known]
        if unknown := [part for part, _ in parts if part not in known]:
            # Naming those whose pixels are gone as well saves the caller a second refusal.
            modalities = [part.modality for part, _ in parts]
            planned = [(item, self.planner.plan_item(item, modalities)) for item in items]
            raise uuid_miss([*unknown, *self.loader.without_pixels(planned)])
        return items

    def _remember(self, opened: Sequence[Item]) -> None:
        """Store a record for each item with a uuid. If its pixels are never cached, that is only a miss."""
        named = [item for item in opened if item.part.uuid is not None]
        if named and self.loader.cache is not None:
            self.loader.cache.put({self._key(item.part, item.options): to_record(item) for item in named})

    def _recall(self, parts: Sequence[tuple[MediaPart, MediaOptions]], opened: Sequence[Item]) -> list[Item]:
        """Items for the parts whose uuid is known, from this request's other parts or from the cache."""
        if not parts:
            return []
        if self.loader.cache is None:
            uuids = uuids_of([part for part, _ in parts])
            raise CacheDisabledError(f"the cache is off, so send these uuids with their data: {uuids}", uuids)
        siblings = {self._key(item.part, item.options): item for item in opened}
        records = self.loader.cache.get([self._key(part, options) for part, options in parts])
        items = []
        for (part, options), record in zip(parts, records, strict=True):
            if sibling := siblings.get(self._key(part, options)):
                items.append(replace(sibling, part=part, options=options))
            elif record is not None:
                items.append(from_record(record, part, options))
        return [item for item in items if item.part.kind.agrees(item.header, item.options, item.part.options)]

    def _key(self, part: MediaPart, options: MediaOptions) -> str:
        return self.loader.keys.of_uuid(part.modality, part.uuid, options.get("dpi"))


def to_record(item: Item) -> Record:
    """A line of JSON with the digest and the kind's values, then its bytes. The key carries the version."""
    values, tail = item.part.kind.store_header(item.header)
    return Record.of(json.dumps([item.digest().hex(), *values]).encode() + b"\n" + tail)


def from_record(record: Pixels, part: MediaPart, options: MediaOptions) -> Item:
    line, _, tail = record.tobytes().partition(b"\n")
    digest, *values = json.loads(line)
    return Item(part, options, part.kind.restore_header((values, tail)), known_digest=bytes.fromhex(digest))
