"""PaddleOCR-VL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.encodings.base import GridEncoding
from mmproc.encodings.vllm import Field, Fields, VllmItem
from mmproc.grounding import PatternFormat
from mmproc.inputs import MediaItem

_TAGGED_TEXT = r"<\|TEXT_START\|>(?P<label>(?:(?!<\|TEXT_)[\s\S])*+)<\|TEXT_END\|>"
_PLAIN_TEXT = r"(?:(?<![^\n])|(?<=\|>))(?P<label>(?:(?!<\||\|>).)*+)"  # from a line's start or the last token
_CORNERS = r"(?P<numbers>(?:<\|LOC_\d+\|>){8})"


class PaddleOcrEncoding(GridEncoding):
    """As Qwen2-VL, for images alone. The tower takes each patch as a small picture."""

    openers = ("<|IMAGE_START|>",)
    closers = ("<|IMAGE_END|>",)
    control_pattern = r"<\|((IMAGE|AUDIO|CROP)_\w+|(image|video)_pad)\|>"
    box_formats = (
        PatternFormat(_TAGGED_TEXT + r"\s*<\|LOC_BEGIN\|>" + _CORNERS, corners=4),
        PatternFormat(_PLAIN_TEXT + _CORNERS, corners=4),
    )
    packable = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {"image": tokenizer.named_tokens.get("image_token", "<|IMAGE_PLACEHOLDER|>")}

    @classmethod
    def pixel_values(cls, items: Sequence[MediaItem]) -> NDArray[Any]:
        values, side = super().pixel_values(items), items[0].layout.patch_size
        return values.reshape(len(values), -1, side, side)

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        side = source.item.layout.patch_size
        return {
            "pixel_values": Field(source.tensors["pixel_values"].reshape(-1, 3, side, side)),
            "image_grid_thw": Field(source.tensors["image_grid_thw"][0], on_cpu=True),
        }
