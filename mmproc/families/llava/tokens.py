"""The LLaVAs: an item is one run of its marker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.encodings import Arrays, Checkpoint, Encoding, MediaItem, ModelInputs, Tokenizer
from mmproc.encodings.vllm import Field, Fields, VllmItem
from mmproc.errors import RequestError
from mmproc.grounding import BARE_LISTS
from mmproc.kernel.operations import empty_patches, patchify


class LlavaEncoding(Encoding):
    """LLaVA-1.5."""

    box_formats = (BARE_LISTS,)
    packable = True
    takes_packed_bounds = False  # the model would pass them on to its vision tower

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        named = checkpoint.json("processor_config.json") | tokenizer.named_tokens
        self.placeholders = {
            "image": named.get("image_token", "<image>"),
            "video": named.get("video_token", "<video>"),
        }

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        return {"pixel_values": cls.pixel_values(inputs.items)} if inputs.items else {}

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        return {"pixel_values": Field(source.tensors["pixel_values"][0])}


class NextEncoding(LlavaEncoding):
    """LLaVA-NeXT, whose model takes a row of tiles for each image."""

    takes_packed_bounds = True

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        images = [item for item in inputs.items if item.modality == "image"]
        if not images:
            return {}
        sizes = np.array([image.facts["image_size"][::-1] for image in images], np.int64)
        return {"pixel_values": _in_rows(images), "image_sizes": sizes}

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        fields = {source.pixel_name: Field(source.tensors[source.pixel_name][0])}
        if source.item.modality == "image":
            fields["image_sizes"] = Field(source.tensors["image_sizes"][0], on_cpu=True)
        return fields


class OneVisionEncoding(NextEncoding):
    """LLaVA-OneVision, which also takes video."""

    default_context_length = 32_768

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        arrays = super().media_arrays(inputs)
        if arrays:
            arrays["batch_num_images"] = np.array([len(arrays["image_sizes"])], np.int64)
        if videos := [item for item in inputs.items if item.modality == "video"]:
            lengths = [len(video.pixels) for video in videos]
            if len(set(lengths)) > 1:
                raise RequestError(
                    f"transformers' LLaVA-OneVision needs videos of one length, and these have {lengths} "
                    "frames; give them the same num_frames"
                )
            arrays["pixel_values_videos"] = _in_rows(videos)
        return arrays

    @classmethod
    def batch_media_arrays(cls, examples: Sequence[ModelInputs]) -> Arrays:
        """The model expects tiles only for an image that is alone in its own prompt."""
        arrays = super().batch_media_arrays(examples)
        if "batch_num_images" in arrays:
            counts = [sum(item.modality == "image" for item in inputs.items) for inputs in examples]
            arrays["batch_num_images"] = np.array(counts, np.int64)
        return arrays


def _in_rows(items: Sequence[MediaItem]) -> NDArray[Any]:
    """(items, tiles, 3, height, width), with zeros after the tiles of an item that has fewer."""
    _, height, width, _ = items[0].pixels.shape
    most_tiles = max(len(item.pixels) for item in items)
    values = empty_patches((len(items), most_tiles, 3, height, width), items[0].layout.dtype)
    for row, item in zip(values, items, strict=True):
        patchify(item.pixels, item.layout, row[: len(item.pixels)])
        row[len(item.pixels) :] = 0
    return values
