"""Reads the ways in which other tools spell a list, a record, an image or a video."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from mmproc import checks
from mmproc.errors import LimitError, located
from mmproc.media.audio.reader import is_array_with_rate

_JOINED_FRAMES = re.compile(r"data:video/jpeg;base64,", re.IGNORECASE)


def described(value: Any) -> str:
    """Names a wrong value without printing it, since it may be a picture's bytes."""
    if value is None:
        return "None"
    if isinstance(value, list | tuple) and not value:
        return "an empty list"
    return f"a {type(value).__name__}"


def as_list(value: Any) -> list[Any] | None:
    """The entries of a list, an array, a generator or the like. None if the value is no such thing."""
    if isinstance(value, list):
        return value
    if isinstance(value, str | bytes | bytearray | Mapping | set) or hasattr(value, "model_dump"):
        return None
    return list(value) if isinstance(value, Iterable) and getattr(value, "ndim", 1) == 1 else None


def as_fields(value: Any) -> dict[str, Any] | None:
    """A new dict of a mapping's or a pydantic model's fields. None if the value is neither.

    Nulls are left out: tables and API clients fill the fields that a record lacks with them.
    """
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if not isinstance(value, Mapping):
        return None
    return {str(name): entry for name, entry in value.items() if entry is not None}


def plain_data(value: Any) -> Any:
    """A copy of nested data in dicts, lists and Python's scalars, which a template can write as JSON."""
    try:
        return _plain_data(value)
    except RecursionError:
        raise LimitError("the request is nested too deeply") from None


def _plain_data(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    elif hasattr(value, "model_dump"):
        value = value.model_dump(exclude_none=True)
    if isinstance(value, Mapping):
        return {key: _plain_data(entry) for key, entry in value.items()}
    entries = as_list(value)
    return value if entries is None else [_plain_data(entry) for entry in entries]


def is_file_struct(value: Any) -> bool:
    """Whether this is `{"bytes": ..., "path": ...}`, as Hugging Face datasets store a file."""
    return isinstance(value, Mapping) and bool(value) and value.keys() <= {"bytes", "path"}


def file_source(value: Any) -> Any:
    """The source in a file struct, where the path is only a name if there are bytes. Others pass through."""
    if not is_file_struct(value):
        return value
    return value.get("path") if value.get("bytes") is None else value["bytes"]


def holds_objects(value: Any) -> bool:
    """Whether this is a list, or a NumPy array that stands for one, as opposed to an array of pixels."""
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU")


def is_frames_with_metadata(value: Any) -> bool:
    """Whether this is the `(frames, metadata)` that the video loaders of vLLM and transformers return."""
    if not isinstance(value, list | tuple) or len(value) != 2:
        return False
    frames, metadata = value
    is_record = hasattr(metadata, "frames_indices") or isinstance(metadata, Mapping)
    are_frames = isinstance(frames, list | tuple) or hasattr(frames, "__array__")
    return are_frames and is_record and "fps" in _metadata_fields(metadata)


def is_one_item(value: Any) -> bool:
    """Whether this pair is one item with its timing, and not a list of two."""
    return is_frames_with_metadata(value) or is_array_with_rate(value)


def video_source(value: Any) -> tuple[Any, dict[str, Any]]:
    """The source that `open_source` takes, and the options that the video's spelling brings with it."""
    options: dict[str, Any] = {}
    if is_frames_with_metadata(value):
        value, metadata = value
        with located("the video's metadata"):
            options = _timing(_metadata_fields(metadata))
    if isinstance(value, str) and (prefix := _JOINED_FRAMES.match(value)):
        return [f"data:image/jpeg;base64,{frame}" for frame in value[prefix.end() :].split(",")], options
    if holds_objects(value):
        return [file_source(frame) for frame in value], options
    return file_source(value), options


def _metadata_fields(metadata: Any) -> Mapping[str, Any]:
    return dict(metadata) if isinstance(metadata, Mapping) else vars(metadata)


def _timing(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """`fps` is the whole video's rate, and `frames_indices` says which of its frames these are."""
    fps, indices = checks.positive("fps", metadata["fps"]), plain_data(metadata.get("frames_indices"))
    options: dict[str, Any] = {}
    if indices is None:
        options["source_fps"] = fps
    elif isinstance(indices, list):
        options["timestamps"] = [checks.integer("each of frames_indices", index) / fps for index in indices]
    else:
        raise checks.refusal("frames_indices", "a list of integers", indices)
    if indices is not None and metadata.get("total_num_frames") is not None:
        options["source_duration"] = checks.count("total_num_frames", metadata["total_num_frames"]) / fps
    if metadata.get("do_sample_frames") is not None:
        options["do_sample_frames"] = metadata["do_sample_frames"]
    return options
