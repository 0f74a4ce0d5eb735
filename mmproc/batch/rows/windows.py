"""Turns a row with a long recording into a row for each window of time."""

from __future__ import annotations

import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from blake3 import blake3

from mmproc import checks
from mmproc.batch.rows.kinds import replace_sources
from mmproc.batch.rows.pages import MOST_BYTES_TO_COPY, Counted, file_id
from mmproc.batch.rows.requests import parse_row
from mmproc.batch.rows.row import RawRow
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.scratch import DiskDict
from mmproc.errors import MMProcError, OptionError, RequestError
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy, Source, is_remote, open_audio, open_source, open_video
from mmproc.media.sources.base import Encoded
from mmproc.processing.messages import media_parts, parse_messages
from mmproc.processing.parts import MediaPart
from mmproc.processing.spellings import file_source
from mmproc.protocols.openai.responses import Failure
from mmproc.worker import Worker

_TIMED_KINDS = ("video", "audio")
_SHORTEST_REST = 500  # milliseconds. Encoders pad a recording by a frame or so, which is not worth a row


@dataclass(frozen=True)
class _Timer:
    policy: MediaPolicy
    limits: Limits
    decoding: DecodeOptions

    def __call__(self, part: MediaPart) -> int:
        """The recording's length in milliseconds."""
        with open_source(part.source, self.policy, self.limits) as source:
            if not isinstance(source, Encoded):
                raise RequestError(f"--every cuts a file into windows, and this {part.modality} is no file")
            if part.modality == "video":
                seconds = open_video(source, self.decoding, self.limits).duration
            else:
                seconds = open_audio(source, self.limits, allow_damaged=self.decoding.allow_damaged).duration
        return max(1, round(1000 * seconds))


class WindowCutter:
    """Times each recording once, in a process of its own, so that a crash costs one file."""

    def __init__(
        self,
        options: RowOptions,
        policy: MediaPolicy,
        limits: Limits,
        decoding: DecodeOptions,
        timeout: float,
        counted: Counted,
    ) -> None:
        assert options.every is not None
        self._every = round(1000 * options.every)
        self._options = options
        self._limits = limits
        self._counted = counted
        self._worker = Worker(_Timer(policy, limits, decoding), timeout)
        self._lengths = DiskDict[
            int | Failure
        ]()  # by the row's number, so that every pass gives the same rows

    def close(self) -> None:
        self._worker.close()

    def rows(self, rows: Iterable[RawRow]) -> Iterator[RawRow]:
        """The rows, with a row for each window in place of one that has a recording."""
        archived_names, has_recordings = DiskDict[bool](), False
        for number, raw in enumerate(rows):
            recordings = self._recordings(raw)
            has_recordings |= recordings != []
            if not recordings:
                yield raw
                continue
            try:
                yield from self._cut(str(number), raw, file_id(raw, archived_names), recordings)
            except (OptionError, RequestError) as error:
                yield raw._replace(failure=Failure.of(error))
        self.close()
        if not has_recordings:
            raise OptionError("--every has nothing to apply to: the input gives no recording")

    def _recordings(self, raw: RawRow) -> list[MediaPart] | None:
        """None for a row that cannot be read, which fails in its turn."""
        if raw.failure or not isinstance(raw.value, Mapping):
            return None
        try:
            request = parse_row(self._options.with_defaults(raw.value))
            parts = media_parts(parse_messages(request.messages, self._limits))
        except MMProcError:
            return None
        return [part for part in parts if part.modality in _TIMED_KINDS]

    def _cut(self, key: str, raw: RawRow, name: str, recordings: list[MediaPart]) -> Iterator[RawRow]:
        if len(recordings) > 1:
            raise RequestError(f"--every cuts one recording into windows, and the row has {len(recordings)}")
        (part,) = recordings
        length = self._length(key, name, part)
        if isinstance(length, Failure):
            yield raw._replace(failure=length)
            return
        first, last = _wanted_span(part.options, length)
        shortest = min(_SHORTEST_REST, self._every // 10)
        edges = [first, *range(first + self._every, last - shortest, self._every), last]

        fields, content = _with_long_file_shared(raw.value, part.source)
        fields.pop("id", None)
        for start, end in pairwise(edges):
            value = {
                **fields,
                "custom_id": f"{name}#t={_seconds(start)},{_seconds(end)}",
                "start_time": start / 1000,
            }
            if end < last:  # the last window takes all that is left
                value["end_time"] = end / 1000
            yield raw._replace(value=value, document=content, duration=length / 1000, table_row=None)

    def _length(self, key: str, name: str, part: MediaPart) -> int | Failure:
        """A file that is unchanged is not opened again, and one that is gone has the length that it had."""
        if (length := self._lengths.get(key)) is None:
            earlier, _, is_unchanged = self._counted(f"{name}#t") or (None, False, False)
            length = earlier if earlier and is_unchanged else self._worker.run(pickle.dumps(part, protocol=5))
            if earlier and isinstance(length, Failure):
                length = earlier
            self._lengths.add(key, length)
        return length


def _wanted_span(options: Mapping[str, Any], length: int) -> tuple[int, int]:
    """The part of the recording that the row's own `start_time` and `end_time` take, in milliseconds."""
    start = checks.number("start_time", options.get("start_time", 0), most=math.inf)
    end = checks.positive("end_time", options.get("end_time", length / 1000), most=math.inf)
    first, last = (round(min(1000 * time, length)) for time in (start, end))
    if first >= last:
        raise OptionError(
            f"there is nothing from {start:g} s to {end:g} s in a recording of {length / 1000:g} s"
        )
    return first, last


def _with_long_file_shared(fields: Mapping[str, Any], source: Any) -> tuple[dict[str, Any], bytes | None]:
    """The fields with a long file's hash in place of its bytes, and those bytes: see `RawRow.document`."""
    if isinstance(source, bytes) and len(source) > MOST_BYTES_TO_COPY:
        for name, cell in fields.items():
            if file_source(cell) is source:
                return {**fields, name: blake3(source).hexdigest()}, source
    return dict(fields), None


def _seconds(milliseconds: int) -> str:
    return f"{milliseconds / 1000:.3f}".rstrip("0").rstrip(".")


class KeptDownloads:
    """Keeps the last row's downloads for the next, which may be another window of the same recording."""

    def __init__(self, policy: MediaPolicy, limits: Limits) -> None:
        self._policy = policy
        self._limits = limits
        self._sources: dict[str, Source] = {}

    def put_in(self, messages: Any) -> Any:
        """A copy of the messages, with a download in place of each URL."""
        earlier, self._sources = self._sources, {}

        def downloaded(name: str) -> Source | str:
            if is_remote(name) and name not in self._sources:
                self._sources[name] = earlier.get(name) or open_source(name, self._policy, self._limits)
            return self._sources.get(name, name)

        return replace_sources({"messages": messages}, downloaded)["messages"]
