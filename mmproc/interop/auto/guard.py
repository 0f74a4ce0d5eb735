"""Compares an accelerated processor with transformers' own, whose code a new release may have changed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from transformers import BaseVideoProcessor

# (height, width). One is wider and one taller, so a batch is padded on both axes and their tiles differ.
_SIZES: Sequence[tuple[int, int]] = ((36, 150), (84, 48))


def difference(original: Any, faster: Any) -> str | None:
    """How the two differ on a batch of two small pictures, or on a clip of two frames. None if they agree."""
    # In a thread that ends: torch's OpenMP threads would else stay, and hang a child that the script forks.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(_compare, original, faster).result()
        except Exception as error:  # whatever a changed processor raises
            return f"{type(error).__name__}: {error}"


def tokenizes_alike(original: Any, faster: Any) -> bool:
    """Whether the two agree on a prompt with a long run of an added token."""
    token = next((token for token in original.get_added_vocab() if token.startswith(("<", "["))), "")
    texts = [f"Look: {token * 20} What is it?"]
    try:
        return dict(faster(texts)) == dict(original(texts))
    except Exception:  # whatever a changed tokenizer raises
        return False


def _compare(original: Any, faster: Any) -> str | None:
    sizes = _SIZES
    try:
        expected = _sample_result(original, sizes)
    except ValueError:  # set not to pad, it refuses pictures of two sizes
        sizes = _SIZES[:1]
        expected = _sample_result(original, sizes)
    got = _sample_result(faster, sizes)
    for name in {**expected, **got}:
        if name not in got or name not in expected or not _same(got[name], expected[name]):
            return f"{name} differs"
    return None


def _sample_result(part: Any, sizes: Sequence[tuple[int, int]]) -> Mapping[str, Any]:
    noise = np.random.default_rng(0)
    options: dict[str, Any] = {"do_resize": True, "return_tensors": "pt"}
    if isinstance(part, BaseVideoProcessor):
        media: list[Any] = [noise.integers(0, 256, (2, *sizes[0], 3), np.uint8)]
        metadata = {"total_num_frames": 2, "fps": 2.0, "duration": 1.0, "frames_indices": [0, 1]}
        options |= {"do_sample_frames": False, "video_metadata": [metadata]}
        if getattr(part, "cap_pixels_per_frame", False) is None:  # unset, it logs advice to users of video
            options["cap_pixels_per_frame"] = False
    else:
        media = [[noise.integers(0, 256, (*size, 3), np.uint8)] for size in sizes]
        if hasattr(part, "max_image_size"):  # it would enlarge each picture to many tiles of that size
            options |= {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}
    result: Mapping[str, Any] = part(media, **options)
    return result


def _same(got: Any, expected: Any) -> bool:
    if isinstance(expected, torch.Tensor):
        return isinstance(got, torch.Tensor) and got.dtype == expected.dtype and torch.equal(got, expected)
    if isinstance(expected, list | tuple):
        return len(got) == len(expected) and all(map(_same, got, expected))
    return bool(np.array_equal(got, expected))
