"""Reads the images and videos that a script names, into the tensors that transformers expects."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.video_utils import VideoMetadata

from mmproc.errors import OptionError
from mmproc.frames import Clip
from mmproc.interop.auto.tensors import as_tensor, in_torch_threads
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy, load_image, open_image, open_source, open_video
from mmproc.media.sources.pil import PillowSource

# transformers waits for a download however long it takes.
_LIMITS = Limits(max_download_bytes=math.inf, max_download_seconds=math.inf, max_decode_seconds=math.inf)


def read_image(source: Any) -> torch.Tensor:
    """(3, H, W) uint8, as a viewer shows it.

    A PIL image is not turned, as in transformers: a script that has turned it may have left its tag.
    """
    if not isinstance(source, Image.Image):
        return as_tensor(load_image(source, limits=_LIMITS))
    as_it_lies = PillowSource(source)
    as_it_lies.orientation = 1
    return as_tensor(open_image(as_it_lies, DecodeOptions(), _LIMITS, page=0).decode())


def read_named_images(images: Any) -> Any:
    """The same nested lists, with an image in place of each path, URL or base64 text."""
    decoded = in_torch_threads(read_image, list(_names(images)))
    return _replace_names(images, iter(decoded))


def _names(images: Any) -> Iterator[str]:
    if isinstance(images, str):
        yield images
    elif isinstance(images, list | tuple):
        for entry in images:
            yield from _names(entry)


def _replace_names(images: Any, decoded: Iterator[torch.Tensor]) -> Any:
    if isinstance(images, list | tuple):
        return [_replace_names(entry, decoded) for entry in images]
    return next(decoded) if isinstance(images, str) else images


def read_video(name: str, sample: Callable[..., Any] | None) -> tuple[torch.Tensor, VideoMetadata]:
    """(T, 3, H, W) uint8 and its metadata. `sample` is transformers' choice of frames; None takes them all.

    transformers counts frames as if they were evenly spaced. Where they are not, each that it chooses stands
    for a moment, and gives the frame that is on display then.
    """
    with open_source(name, MediaPolicy(), _LIMITS) as source:
        reader = open_video(source, DecodeOptions(), _LIMITS)
        clip = Clip(reader.times, reader.fps, reader.duration, reader.constant_rate)
        width, height = reader.size
        metadata = VideoMetadata(len(clip), clip.fps, width, height, clip.duration, video_backend="pyav")
        metadata.frames_indices = np.arange(len(clip)) if sample is None else sample(metadata=metadata)

        steps = np.asarray(metadata.frames_indices, np.int64)
        if len(steps) == 0:
            raise OptionError(f"{source.name}: the sampling options choose none of its {len(clip)} frames")
        indices = np.array(clip.at_steps(steps).indices)
        slots = np.argsort(indices)  # a reader only goes forward
        frames = np.empty((len(indices), height, width, 3), np.uint8)
        decoded = reader.frames(indices[slots], threads=torch.get_num_threads())
        for slot, frame in zip(slots, decoded, strict=True):
            frames[slot] = frame
    return as_tensor(frames), metadata
