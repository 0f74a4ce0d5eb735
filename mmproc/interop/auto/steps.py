"""The steps that every image and video processor of transformers has, done by mmproc where it can."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar
from urllib.parse import urlsplit

import numpy as np
import torch
from PIL import Image
from transformers import BaseVideoProcessor, BatchFeature, TorchvisionBackend

from mmproc.interop import shared_memory
from mmproc.interop.auto import writers
from mmproc.interop.auto.reading import read_image, read_named_images, read_video
from mmproc.interop.auto.tensors import (
    KeepingChannelsTogether,
    as_frames,
    as_tensor,
    is_rgb,
    normalising_layout,
)
from mmproc.kernel import operations
from mmproc.registry import built_in_families

_YOUTUBE = ("youtube.com", "www.youtube.com")  # pages, which transformers fetches with yt-dlp
_COLOUR_OPTIONS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")
_WRITERS: dict[str, writers.Writer] = {
    class_name: getattr(writers, writer)
    for family in built_in_families().values()
    if family.auto
    for class_name, writer in family.auto.writers.items()
}


def accelerated(original: Any) -> Any:
    """A faster copy of an image or video processor. Its class is the same, and it has methods of its own."""
    part = copy.copy(original)
    steps = _VideoSteps(part) if isinstance(part, BaseVideoProcessor) else _ImageSteps(part)
    for name in steps.methods:
        setattr(part, name, getattr(steps, name))
    part.__reduce_ex__ = steps.reduce
    return part


class _ImageSteps:
    """Methods that stand in for a processor's own, and pass on to its class whatever they cannot do exactly.

    It holds no settings, so an attribute that is changed on the processor takes effect at once.
    """

    methods: ClassVar[tuple[str, ...]] = ("fetch_images", "process_image", "_preprocess", "to_dict")

    def __init__(self, part: Any) -> None:
        self._part = part
        self._class = type(part)

    def fetch_images(self, image_url_or_urls: Any) -> Any:
        return self._class.fetch_images(self._part, read_named_images(image_url_or_urls))

    def process_image(
        self,
        image: Any,
        do_convert_rgb: bool | None = None,
        input_data_format: Any = None,
        device: Any = None,
        **kwargs: Any,
    ) -> Any:
        """(C, H, W), without the copy that transformers makes to store each channel apart."""
        if isinstance(image, Image.Image) and (do_convert_rgb or image.mode == "RGB"):
            image, input_data_format = read_image(image), "channels_first"
        elif _is_plain_array(image, axes=3) and input_data_format in (None, "channels_last"):
            image, input_data_format = as_tensor(image), "channels_first"
        if is_rgb(image) and image.ndim == 3 and input_data_format in (None, "channels_first"):
            return image.to(device)
        return self._class.process_image(
            self._part, image, do_convert_rgb, input_data_format, device, **kwargs
        )

    def _preprocess(self, images: list[Any], /, *args: Any, **options: Any) -> BatchFeature:
        """Resize, normalise and arrange: by the class's writer, or else by its own code over the kernel."""
        writer = _WRITERS.get(self._class.__name__)
        part = self._plain()
        if self._class.rescale_and_normalize is TorchvisionBackend.rescale_and_normalize:  # not its own way
            part.rescale_and_normalize = self._normalise
        if writer is writers.masked_tiles:
            part.split_images = partial(writers.split_images, self._part)
        call = writers.Call(part, images, args, options)
        features = None
        with KeepingChannelsTogether():
            if writer and options["return_tensors"] == "pt" and _are_rgb(images):
                layout = normalising_layout(*(options[name] for name in _COLOUR_OPTIONS))
                features = None if layout is None else writer(call, layout)
            if features is None:
                features = call.run()
        features.update({name: _finished(value) for name, value in features.items()})
        return features

    def _normalise(self, images: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        layout = normalising_layout(*args, **kwargs) if is_rgb(images) else None
        if layout is None:
            return self._part.rescale_and_normalize(images, *args, **kwargs)
        return torch.from_numpy(operations.patchify(as_frames(images), layout)).view(images.shape)

    def to_dict(self) -> Any:
        """transformers saves every attribute, and these methods are not settings."""
        return self._plain().to_dict()

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle gets steps of its own, which follow its settings and not the original's."""
        return accelerated, (self._plain(),)

    def _plain(self) -> Any:
        """The processor as transformers would have it, with its present settings."""
        plain = object.__new__(self._class)
        added = (*self.methods, "__reduce_ex__")
        vars(plain).update({name: value for name, value in vars(self._part).items() if name not in added})
        return plain


class _VideoSteps(_ImageSteps):
    """The processor's class still chooses the frames."""

    methods = (*_ImageSteps.methods, "fetch_videos", "_prepare_input_videos")

    def fetch_videos(
        self, video_url_or_urls: Any, sample_indices_fn: Callable[..., Any] | None = None
    ) -> Any:
        if isinstance(video_url_or_urls, str) and urlsplit(video_url_or_urls).netloc not in _YOUTUBE:
            return read_video(video_url_or_urls, sample_indices_fn)
        if isinstance(video_url_or_urls, list):
            pairs = [self.fetch_videos(video, sample_indices_fn) for video in video_url_or_urls]
            return list(zip(*pairs, strict=True))
        return self._class.fetch_videos(self._part, video_url_or_urls, sample_indices_fn)

    def _prepare_input_videos(self, videos: Any, input_data_format: Any = None, **kwargs: Any) -> Any:
        if input_data_format in (None, "channels_last") and all(_is_plain_array(v, axes=4) for v in videos):
            videos = [as_tensor(video.copy()) for video in videos]  # a processor may draw on the frames
            input_data_format = "channels_first"
        return self._class._prepare_input_videos(
            self._part, videos=videos, input_data_format=input_data_format, **kwargs
        )

    def _preprocess(self, videos: list[Any], *args: Any, **options: Any) -> BatchFeature:
        return super()._preprocess(videos, *args, **options)  # they come by name, and go on as images do


def _are_rgb(items: list[Any]) -> bool:
    """Whether there are pictures, and the kernel can read them all. Some processors list them by prompt."""
    pictures = [picture for item in items for picture in (item if isinstance(item, list) else [item])]
    return bool(pictures) and all(map(is_rgb, pictures))


def _is_plain_array(pixels: Any, axes: int) -> bool:
    """Whether this is (..., H, W, 3) uint8, with a height that cannot be taken for a number of channels."""
    if not isinstance(pixels, np.ndarray) or pixels.dtype != np.uint8 or pixels.ndim != axes:
        return False
    return bool(pixels.shape[-1] == 3 and pixels.shape[-3] > 4)


def _finished(value: Any) -> Any:
    """transformers' tensors are contiguous, and callers rely on it for `view` and safetensors."""
    if isinstance(value, list):
        return [_finished(entry) for entry in value]
    if isinstance(value, np.ndarray):
        return np.asarray(value, order="C")
    return shared_memory.ready_to_send(value.contiguous()) if isinstance(value, torch.Tensor) else value
