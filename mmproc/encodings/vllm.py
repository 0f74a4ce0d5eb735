"""What `Encoding.vllm_fields` takes and returns. Nothing here needs vLLM."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from mmproc.media_item import MediaItem


class Field(NamedTuple):
    """One argument of the model, and how vLLM batches it with those of other items."""

    data: Any
    batching: Literal["stack", "concatenate", "shared"] = "stack"
    on_cpu: bool = False
    """It describes the pixels, and is read by Python."""


Fields = dict[str, Field]


class VllmItem(NamedTuple):
    """One item of a prompt."""

    item: MediaItem
    tensors: Mapping[str, Any]
    """What transformers' processor returns for a prompt with only this item."""
    placeholder_id: int

    @property
    def pixel_name(self) -> str:
        """The name of the pixels, in a family that has another for those of a video."""
        return "pixel_values" if self.item.modality == "image" else "pixel_values_videos"


def counted_tiles(pixels: Any, count_name: str) -> Fields:
    """An item's tiles, which vLLM joins with those of other items, and the count that tells them apart."""
    return {"pixel_values": Field(pixels, "concatenate"), count_name: Field(len(pixels), on_cpu=True)}
