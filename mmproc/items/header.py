"""What planning needs to know of a source, and the cache record that lets a uuid stand for it."""

from __future__ import annotations

import json
from dataclasses import dataclass

import numpy as np

from mmproc.layout import Pixels
from mmproc.plan import Clip, Size


@dataclass(frozen=True)
class Header:
    size: Size
    page: int = 0
    clip: Clip | None = None
    given_frames: bool = False
    """The video is a list or array of frames, which are all kept unless an option asks for fewer."""
    fps_describes: bool = False
    """The frames came with no other timing, so the `fps` option is their rate, not one to sample at."""


def to_record(header: Header, digest: bytes) -> Pixels:
    """A line of JSON, then the frame times as little-endian float64. The record's key carries the version."""
    clip = header.clip
    timing = None if clip is None else [clip.fps, clip.duration, clip.constant_rate]
    facts = [digest.hex(), header.size, header.page, header.given_frames, header.fps_describes, timing]
    times = b"" if clip is None else clip.times.astype("<f8").tobytes()
    return np.frombuffer(json.dumps(facts).encode() + b"\n" + times, np.uint8)


def from_record(record: Pixels) -> tuple[Header, bytes]:
    facts, _, times = record.tobytes().partition(b"\n")
    digest, (width, height), page, given_frames, fps_describes, timing = json.loads(facts)
    clip = None if timing is None else Clip(np.frombuffer(times, "<f8"), *timing)
    return Header((width, height), page, clip, given_frames, fps_describes), bytes.fromhex(digest)
