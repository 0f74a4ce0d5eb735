"""Lets a uuid stand for a source that was sent before, through a record in the cache."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mmproc.errors import CacheDisabledError
from mmproc.image_processors import Clip, MediaOptions, Pixels
from mmproc.processing.items.loader import Loader, uuid_miss, uuids_of
from mmproc.processing.items.opening import Header, Item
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
            self.loader.cache.put({self._key(item.part, item.options): _to_record(item) for item in named})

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
                items.append(_from_record(record, part, options))
        return [item for item in items if _agrees_with_header(item)]

    def _key(self, part: MediaPart, options: MediaOptions) -> str:
        return self.loader.keys.of_uuid(part.modality, part.uuid, options.get("dpi"))


def _agrees_with_header(item: Item) -> bool:
    """Whether what the part says of its source, such as its page or frame times, is true of the header."""
    header, options = item.header, item.options
    if "pdfium" in header.decoder and "checked" not in header.decoder:  # its stored page may be blank
        return False
    if header.clip is None:
        return bool(options.get("page", header.page) == header.page)
    stated_fps = options.get("source_fps")
    if stated_fps is None and header.fps_is_source_rate:
        stated_fps = item.part.options.get("fps")
    if stated_fps is not None and not math.isclose(stated_fps, header.clip.fps):
        return False
    if options.get("source_duration", header.clip.duration) != header.clip.duration:
        return False
    times = np.array(options.get("timestamps", header.clip.times))
    return times.shape == header.clip.times.shape and np.allclose(times, header.clip.times, rtol=0, atol=1e-6)


def _to_record(item: Item) -> Pixels:
    """A line of JSON, then the frame times as little-endian float64. The record's key carries the version."""
    header, clip = item.header, item.header.clip
    reading = [header.decoder, header.page, header.given_frames, header.fps_is_source_rate]
    timing = None if clip is None else [clip.fps, clip.duration, clip.constant_rate]
    line = json.dumps([item.digest().hex(), header.size, reading, timing]).encode()
    times = b"" if clip is None else clip.times.astype("<f8").tobytes()
    return np.frombuffer(line + b"\n" + times, np.uint8)


def _from_record(record: Pixels, part: MediaPart, options: MediaOptions) -> Item:
    line, _, times = record.tobytes().partition(b"\n")
    digest, (width, height), reading, timing = json.loads(line)
    decoder, page, given_frames, fps_is_source_rate = reading
    clip = None
    if timing is not None:
        fps, duration, constant_rate = timing
        clip = Clip(np.frombuffer(times, "<f8"), fps, duration, constant_rate)
    header = Header((width, height), decoder, page, given_frames, fps_is_source_rate, clip)
    return Item(part, options, header, known_digest=bytes.fromhex(digest))
