"""Reads the boxes and points in a model's answer. Each family lists the formats that its models write."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

__all__ = ["BoxFormat", "Detection", "JsonFormat", "PatternFormat", "tagged"]

_NUMBER = r"-?\d{1,9}(?:\.\d+)?"
_LONE_NUMBER = re.compile(rf"(?<![A-Za-z\d.]){_NUMBER}(?!\d)")  # not the 1 of x1
_LABEL_FIELDS = ("label", "text_content", "text", "name", "category", "description")
_MAX_OBJECT_DEPTH = 16


class Detection(NamedTuple):
    """One box or point of an answer, in pixels of the upright source."""

    label: str | None
    box: tuple[float, float, float, float] | None
    """Left, top, right and bottom. None if the model gave a point."""
    point: tuple[float, float]
    """The x and y of the point, or of the box's centre."""


class Shape(NamedTuple):
    """A point, two corners of a box, or four of a tilted one, in the model's coordinates."""

    label: str | None
    points: list[tuple[float, float]]
    coordinate_range: int | None


class Mention(NamedTuple):
    """The shapes that `text[start:end]` describes."""

    start: int
    end: int
    shapes: list[Shape]


@dataclass(frozen=True)
class BoxFormat(ABC):
    """One way of writing boxes or points."""

    _: KW_ONLY
    y_first: bool = False
    coordinate_range: int | None = None
    """For a format with a scale of its own. None stands for `MediaItem.coordinate_range`."""

    @abstractmethod
    def mentions(self, text: str) -> Iterator[Mention]:
        """Every use of this format in the text."""

    def shapes(self, label: str | None, numbers: Sequence[float], corners: int) -> list[Shape]:
        """A shape for every `corners` pairs of numbers. A lone pair is always a point."""
        xs, ys = (numbers[1::2], numbers[::2]) if self.y_first else (numbers[::2], numbers[1::2])
        points = list(zip(xs, ys, strict=False))
        size = 1 if len(numbers) == 2 else corners
        starts = range(0, len(points) - size + 1, size)
        return [Shape(label or None, points[start : start + size], self.coordinate_range) for start in starts]


@dataclass(frozen=True)
class PatternFormat(BoxFormat):
    """A regular expression with a group `numbers`, and perhaps a group `label`."""

    pattern: str
    corners: int = 2
    """The pairs of numbers in one shape: 1 for a point, 2 for a box, 4 for a tilted box."""

    def mentions(self, text: str) -> Iterator[Mention]:
        for match in re.finditer(self.pattern, text):
            label = (match.groupdict().get("label") or "").strip()
            numbers = [float(number) for number in _LONE_NUMBER.findall(match["numbers"])]
            yield Mention(*match.span(), self.shapes(label, numbers, self.corners))


def _object_pattern(depth: int) -> str:
    """Matches balanced braces, nested at most `depth` deep. Those inside a JSON string don't count."""
    pieces = [r'[^{}"\\]++', r'"(?:[^"\\]|\\.)*+"']
    if depth > 1:
        pieces.append(_object_pattern(depth - 1))
    return r"\{(?:" + "|".join(pieces) + r")*+\}"


@dataclass(frozen=True)
class JsonFormat(BoxFormat):
    """JSON objects such as `{"bbox_2d": [1, 2, 3, 4], "label": "cat"}`, wherever they are in the text.

    Each is read alone, so an answer that was cut short still gives those that it finished.
    """

    box_fields: tuple[str, ...] = ("bbox_2d", "bbox")
    point_fields: tuple[str, ...] = ("point_2d", "point", "coordinate")

    def mentions(self, text: str) -> Iterator[Mention]:
        shapes: list[Shape] = []
        decoder = json.JSONDecoder(object_hook=lambda fields: shapes.extend(self._in(fields)), strict=False)
        # A model in a loop opens thousands of objects. The decoder would read far on from each of them.
        closed_object = re.compile(_object_pattern(_MAX_OBJECT_DEPTH))
        end = 0
        for opening in re.finditer(r'\{\s*"', text):
            if opening.start() < end:
                continue
            match = closed_object.match(text, opening.start())
            if match is None:
                continue
            shapes.clear()
            try:
                decoder.decode(match.group())
            except (ValueError, RecursionError):
                continue
            end = match.end()
            if shapes:
                yield Mention(match.start(), end, shapes.copy())

    def _in(self, fields: dict[str, Any]) -> Iterator[Shape]:
        label = next((fields[name] for name in _LABEL_FIELDS if isinstance(fields.get(name), str)), None)
        for name, value in fields.items():
            if name in self.box_fields or name in self.point_fields:
                numbers = [float(number) for number in _LONE_NUMBER.findall(str(value))]
                yield from self.shapes(label, numbers, corners=2 if name in self.box_fields else 1)


def tagged(label_tags: tuple[str, str], tags: tuple[str, str], corners: int = 2) -> PatternFormat:
    """Numbers between `tags`, perhaps after a label between `label_tags`: `<ref>cat</ref><box>…</box>`."""
    label_start, label_end, start, end = map(re.escape, (*label_tags, *tags))
    label = rf"{label_start}(?P<label>(?:(?!{label_start}|{label_end})[\s\S])*+){label_end}\s*"
    return PatternFormat(rf"(?:{label})?(?P<numbers>(?:{start}[-\d.,\s()\[\]]*{end}\s*)+)", corners)


def find_shapes(formats: Sequence[BoxFormat], text: str) -> list[Shape]:
    """The shapes in the order of the text. Where two formats match the same characters, the first counts."""
    is_read = bytearray(len(text))
    mentions = []
    for box_format in formats:
        for mention in box_format.mentions(text):
            if not any(is_read[mention.start : mention.end]):
                is_read[mention.start : mention.end] = b"\1" * (mention.end - mention.start)
                mentions.append(mention)
    return [shape for mention in sorted(mentions, key=lambda each: each.start) for shape in mention.shapes]


def shared_range(formats: Sequence[BoxFormat]) -> int | None:
    """The scale that all the formats have as their own, if there is one. It is then the model's."""
    ranges = {box_format.coordinate_range for box_format in formats}
    return ranges.pop() if len(ranges) == 1 else None


def _bare(numbers: str, corners: int = 2) -> PatternFormat:
    """What is left of a tagged format once its special tokens are skipped: `the cat(1,2),(3,4)`.

    Words that run straight into the numbers are the label, back to the last bracket or the line's start.
    """
    label = r"(?<![^\n\])])[ ,;.]*+(?P<label>[^\n\[\]()<>]*+)(?<=\w)"
    return PatternFormat(rf"(?:{label})?(?P<numbers>{numbers})", corners)


def _in_brackets(count: int) -> str:
    return r"[\[(]\s*" + r"\s*,\s*".join([_NUMBER] * count) + r"\s*[\])]"


def _one_or_a_list(shape: str) -> str:
    return rf"(?:\[\s*)?{shape}(?:\s*,\s*{shape})*(?:\s*\])?"


BARE_LISTS = _bare(_one_or_a_list(_in_brackets(4)))
"""`[x1, y1, x2, y2]`, or a list of those."""
BARE_POINTS = _bare(_one_or_a_list(_in_brackets(2)), corners=1)
"""`[x, y]`, or a list of those."""
BARE_CORNERS = _bare(r",\s*".join([_in_brackets(2)] * 2))
"""`(x1,y1),(x2,y2)`."""
BARE_QUADS = _bare(",".join([_in_brackets(2)] * 4), corners=4)
"""`(x1,y1),(x2,y2),(x3,y3),(x4,y4)`."""
