"""Checks media options, and layers the processor's, the request's and the part's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np

from mmproc import checks
from mmproc.checks import Check
from mmproc.errors import OptionError

MediaOptions = Mapping[str, Any]
"""Checked options for one modality, under their main names. An option that is not set is absent."""

_ALIASES = {
    "target_frames": "num_frames",
    "nframes": "num_frames",
    "video_start": "start_time",
    "video_end": "end_time",
    "sample_fps": "source_fps",
    "audio": "use_audio_in_video",
    "load_audio_from_video": "use_audio_in_video",
}
# FastDeploy's options for a whole processor, with the group that each belongs to.
_PREFIXED = {
    f"{modality}_{name}": (f"{modality}s_kwargs", name)
    for modality, names in {
        "image": "min_pixels max_pixels",
        "video": "min_pixels max_pixels min_frames max_frames target_frames fps frames_sample",
    }.items()
    for name in names.split()
}
_RANGES = (
    ("min_pixels", "max_pixels"),
    ("shortest_edge", "longest_edge"),
    ("min_frames", "max_frames"),
    ("start_time", "end_time"),
)
_ORDERED_PAIRS = (*_RANGES, ("min_frames", "num_frames"), ("num_frames", "max_frames"))
_FRAME_CHOICE = ("fps", "num_frames", "do_sample_frames")
_SMALLEST_RATE = 1e-6
_LATEST_SECONDS = 1e12


def rate(name: str, value: Any) -> float:
    """Frames a second, or seconds: above 0, and large enough to divide by."""
    checks.positive(name, value)
    return checks.number(name, value, least=_SMALLEST_RATE)


def edges(*names: str) -> Check:
    """A check for transformers' `size` option: a mapping from some of `names` to counts."""
    return partial(_edges, names)  # which pickles


def _edges(names: Iterable[str], name: str, value: Any) -> dict[str, int]:
    return checked(checks.mapping(name, value), dict.fromkeys(names, checks.count), f"key of {name}")


def times(name: str, value: Any) -> tuple[float, ...]:
    """A list of seconds."""
    if not isinstance(value, list | tuple) and np.ndim(value) != 1:
        raise checks.refusal(name, "a list of seconds", value)
    return tuple(checks.number(f"each of {name}", time, most=_LATEST_SECONDS) for time in value)


SAMPLING: Mapping[str, Check] = {
    "fps": rate,
    "num_frames": checks.count,
    "min_frames": checks.count,
    "max_frames": checks.count,
    "start_time": checks.number,
    "end_time": rate,
    "do_sample_frames": checks.flag,
}
"""The options that choose a video's frames, in every family."""


def main_name(name: str) -> str:
    """The name that planning reads, for an option that has several spellings."""
    return _ALIASES.get(name, name)


def grouped_by_modality(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A copy with FastDeploy's names moved into transformers' groups. FastDeploy writes −1 for "not set".

    `{"video_max_frames": 8}` becomes `{"videos_kwargs": {"max_frames": 8}}`.
    """
    grouped = {name: value for name, value in kwargs.items() if name not in _PREFIXED}
    for spelling, (group, name) in _PREFIXED.items():
        value = kwargs.get(spelling)
        if value is None or (isinstance(value, int | float) and value == -1):
            continue
        members = checks.mapping(group, grouped.get(group))
        if name in members:
            raise OptionError(f"{name} is given twice, the second time as {spelling}")
        grouped[group] = {**members, name: value}
    return grouped


def checked(given: Mapping[str, Any], table: Mapping[str, Check], what: str = "option") -> dict[str, Any]:
    """Check each value, and the values against each other. None means not set."""
    options: dict[str, Any] = {}
    for spelling, value in given.items():
        name = main_name(spelling)
        if name not in table:
            raise OptionError(checks.unknown(what, spelling, table))
        if value is not None:
            value = table[name](spelling, value)
            if options.setdefault(name, value) != value:
                raise OptionError(f"{name} is given twice, the second time as {spelling}")
    check_ranges(options)
    return options


def check_ranges(options: MediaOptions, pairs: Iterable[tuple[str, str]] = _ORDERED_PAIRS) -> None:
    """Refuse a lower bound that is above its upper one. Each pair names the two, in that order."""
    for low, high in pairs:
        if options.get(low, 0) > options.get(high, math.inf):
            raise OptionError(f"{low} ({options[low]}) is above {high} ({options[high]})")


def check_frame_choice(options: MediaOptions) -> None:
    """Refuse a rate together with a count of frames."""
    if "fps" in options and "num_frames" in options:
        raise OptionError("give fps or num_frames, not both")


def layered(general: MediaOptions, specific: MediaOptions) -> MediaOptions:
    """`specific` laid over `general`, without the options of `general` that would contradict it.

    So `{"num_frames": 8}` over `{"fps": 2, "max_pixels": 9000}` drops the `fps`, and keeps `max_pixels`.
    An inherited `num_frames` is moved to within the new `min_frames` and `max_frames`.
    """
    contradicted = _contradicted(general, specific)
    inherited = {name: value for name, value in general.items() if name not in contradicted}
    if "num_frames" in inherited:
        raised = max(inherited["num_frames"], specific.get("min_frames", 1))
        inherited["num_frames"] = min(raised, specific.get("max_frames", raised))
    return {**inherited, **specific}


def _contradicted(general: MediaOptions, specific: MediaOptions) -> set[str]:
    names: set[str] = set()
    if "fps" in specific or "num_frames" in specific or specific.get("do_sample_frames") is False:
        names.update(_FRAME_CHOICE)
    if "num_frames" in specific:
        names.update(("min_frames", "max_frames"))
    for low, high in _RANGES:
        if specific.get(low, 0) > general.get(high, math.inf):
            names.add(high)
        if general.get(low, 0) > specific.get(high, math.inf):
            names.add(low)
    return names
