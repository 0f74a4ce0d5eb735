"""`ModelInputs` as the `multimodal_inputs` dict."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mmproc import checks
from mmproc.encodings import Encoding
from mmproc.errors import RequestError
from mmproc.image_processors import ImageProcessor
from mmproc.inputs import Ints, MediaItem, ModelInputs, Span

_MEDIA_FIELDS = ("images", "grid_thw", "image_type_ids", "mm_hashes", "mm_positions", "fps")


def multimodal_inputs(inputs: ModelInputs, encoding: Encoding) -> dict[str, Any]:
    """The fields that docs/fastdeploy.md lists. Those about media are None if there are no items."""
    items = inputs.items
    if others := {item.modality for item in items} - {"image", "video"}:
        raise RequestError(
            f"FastDeploy's interface has no fields for {min(others)}; call the processor instead, "
            'or leave a video\'s sound out with "audio": false'
        )
    result: dict[str, Any] = {
        "input_ids": inputs.input_ids,
        "token_type_ids": inputs.token_type_ids,
        "position_ids": np.ascontiguousarray(inputs.position_ids.T),
        **inputs.token_extras,
        "num_input_image_tokens": sum(item.num_tokens for item in items if item.modality == "image"),
        "num_input_video_tokens": sum(item.num_tokens for item in items if item.modality == "video"),
        "pic_cnt": sum(item.modality == "image" for item in items),
        "video_cnt": sum(item.modality == "video" for item in items),
        **dict.fromkeys(_MEDIA_FIELDS),
    }
    if items:
        is_video = np.array([item.modality == "video" for item in items], np.int64)
        result.update(
            images=inputs.widened(encoding.pixel_values(items)),
            grid_thw=inputs.grid_thw,
            image_type_ids=np.repeat(is_video, inputs.grid_thw[:, 0]),
            mm_hashes=[item.key for item in items],
            mm_positions=[_whole_span(item) for item in items],
            fps=[item.fps or 0.0 for item in items],
        )
    return result


def token_fields(encoding: Encoding) -> set[str]:
    """The fields of `multimodal_inputs` that have an entry for each token."""
    return {"input_ids", "token_type_ids", "position_ids", *_extra_names(encoding)}


def with_tokens(arrays: Mapping[str, Any], ids: Ints, encoding: Encoding) -> dict[str, Any]:
    """A copy of `multimodal_inputs` with text tokens appended. The media arrays are shared."""
    longer = ModelInputs(
        "",
        np.asarray(arrays["input_ids"]),
        np.asarray(arrays["token_type_ids"]),
        np.asarray(arrays["position_ids"]).T,
        token_extras={name: np.asarray(arrays[name]) for name in _extra_names(encoding)},
    ).with_tokens(ids.tolist())
    tokens = multimodal_inputs(longer, encoding)
    return {**arrays, **{name: tokens[name] for name in token_fields(encoding)}}


def _extra_names(encoding: Encoding) -> list[str]:
    nothing = np.empty(0, np.int64)
    return list(encoding.token_extras(nothing, nothing))


@dataclass(frozen=True)
class GridTokens:
    """A result's `mm_num_token_func`. It pickles with the result, and without the tokenizer or the cache."""

    model_type: str
    family: ImageProcessor = field(compare=False, repr=False)

    def __call__(self, grid_thw: Any) -> int | list[int]:
        return grid_tokens(self.family, grid_thw)


def grid_tokens(family: ImageProcessor, grid_thw: Any) -> int | list[int]:
    """The placeholder tokens for one (t, h, w) grid, or a list of them for a list of grids."""
    expected = "three positive integers, or a list of such"
    try:
        grids = np.asarray([] if grid_thw is None else grid_thw)
    except ValueError:  # lists of unequal lengths
        raise checks.refusal("grid_thw", expected, grid_thw) from None
    if grids.size == 0:
        return []
    if grids.ndim not in (1, 2) or grids.shape[-1] != 3 or grids.dtype.kind not in "iu" or grids.min() < 1:
        raise checks.refusal("grid_thw", expected, grid_thw)
    counts = [family.grid_tokens(tuple(grid)) for grid in grids.reshape(-1, 3).tolist()]
    return counts[0] if grids.ndim == 1 else counts


def _whole_span(item: MediaItem) -> Span:
    """From the item's first placeholder to its last, with any text between them."""
    first, last = item.spans[0], item.spans[-1]
    return Span(first.offset, last.offset + last.length - first.offset)
