"""The start-up check of the direct route: small samples, and how two of vLLM's prompts differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmproc.kernel.layout import Pixels
from mmproc.media_item import Modality

# Another resampling filter moves a smooth picture by a level or two. A wrong scale, order or layout moves it
# by tens of levels.
_TOLERANCE = 0.02  # of the pixels' range: 5 levels
# vLLM's processors lay out a prompt with these, and its models do without them.
_UNREAD_FIELDS = {"timestamps", "video_timestamps", "video_num_soft_tokens", "video_image_sizes"}


def sample(modality: Modality) -> Pixels:
    """(frames, height, width, 3): smooth, and different in every row, column, channel and frame."""
    frames, height, width = (1, 230, 350) if modality == "image" else (4, 96, 128)
    time, row, column = np.indices((frames, height, width))
    channels = [column / width, row / height, (time + 1 - column / width) / frames]
    return np.asarray(255 * np.stack(channels, axis=-1), np.uint8)


def difference(ours: Mapping[str, Any], theirs: Mapping[str, Any], modality: Modality) -> str | None:
    """The first way in which the prompts for one sample differ, or None if the model would see the same."""
    (our_range,), (their_range,) = ours["mm_placeholders"][modality], theirs["mm_placeholders"][modality]
    our_tokens, their_tokens = _tokens(ours, our_range), _tokens(theirs, their_range)
    start, end = their_range.offset, their_range.offset + their_range.length
    if modality == "video" and len(their_tokens) == len(our_tokens) + 2:
        # vLLM may keep a template's opening and closing token around a clip, where transformers drops them.
        del their_tokens[end], their_tokens[start - 1]
        start, end = start - 1, end - 1
    if our_tokens != their_tokens:
        return "its tokens"
    if our_range.offset < start or our_range.offset + our_range.length > end:  # theirs may take in some text
        return "the range of its placeholders"

    (our_fields,), (their_fields,) = ours["mm_kwargs"][modality], theirs["mm_kwargs"][modality]
    if unshared := set(our_fields) ^ (set(their_fields) - _UNREAD_FIELDS):
        return f"whether it has {min(unshared)}"
    for name, field in our_fields.items():
        if how := _field_difference(field, their_fields[name]):
            return f"the {how} of {name}"
    return None


def _tokens(prompt: Mapping[str, Any], span: Any) -> list[int | None]:
    """The prompt's ids, with None for each that the item's features replace."""
    ids = list(prompt["prompt_token_ids"])
    for index in range(span.length):
        if span.is_embed is None or span.is_embed[index]:
            ids[span.offset + index] = None
    return ids


def _field_difference(ours: Any, theirs: Any) -> str | None:
    if type(ours.field) is not type(theirs.field):
        return "batching"
    mine, other = ours.data.cpu(), theirs.data.cpu()
    if _kind(mine) != _kind(other):
        return "type"
    if mine.shape != other.shape:
        return "shape"
    is_pixels = mine.ndim > 1 and _kind(mine) != "whole"
    mine, other = mine.double(), other.double()
    tolerance = _TOLERANCE * (other.max() - other.min()) if is_pixels else 0.01
    return None if ((mine - other).abs() <= tolerance).all() else "values"


def _kind(tensor: Any) -> str:
    """vLLM's models cast between the widths of one kind. They would normalise levels, and not floats."""
    if tensor.is_floating_point():
        return "float"
    return "levels" if str(tensor.dtype) == "torch.uint8" else "whole"
