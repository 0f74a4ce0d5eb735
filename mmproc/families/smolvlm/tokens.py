"""SmolVLM and SmolVLM2: labelled tiles at 1-D positions."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import pre_tokenizers

from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.encodings.base import Arrays, Encoding
from mmproc.encodings.vllm import Field, Fields, VllmItem, counted_tiles
from mmproc.grounding import BoxFormat, PatternFormat
from mmproc.image_processors import Frames, ItemPlan
from mmproc.inputs import MediaItem, Modality, ModelInputs
from mmproc.kernel.operations import empty_patches, patchify

_EDGE = "<fake_token_around_image>"
_IMAGE = "<image>"
_VIDEO = "<video>"
_WHOLE = f"{_EDGE}<global-img>{_IMAGE}{_EDGE}"
_DOCTAGS = PatternFormat(r"(?:<(?P<label>(?!loc_)\w+)>)?(?P<numbers>(?:<loc_\d+>){4})", coordinate_range=500)
_ONES = """one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen
seventeen eighteen nineteen"""
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SCALES = ((10**6, "million"), (1000, "thousand"), (100, "hundred"))


class _TileEncoding(Encoding):
    """An image is its tiles, each after its row and column, and then the whole picture."""

    control_pattern = rf"{_EDGE}|<global-img>|<row_\d+_col_\d+>|<\|(pad|endoftext)\|>|<end_of_utterance>"
    packable = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {"image": _IMAGE, "video": _IMAGE}

    def expand(self, plan: ItemPlan, number: int = 0) -> str:
        tiles, tile_side, _ = plan.shape
        if tiles == 1:
            return _WHOLE
        columns, rows = (range(1, side // tile_side + 1) for side in plan.resized_size)
        lines = ("".join(f"{_EDGE}<row_{row}_col_{column}>{_IMAGE}" for column in columns) for row in rows)
        return "\n".join(lines) + "\n\n" + _WHOLE

    @classmethod
    def pixel_values(cls, items: Sequence[MediaItem]) -> NDArray[Any]:
        side = items[0].layout.patch_size
        return super().pixel_values(items).reshape(-1, 3, side, side)

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        """All tiles in one row; but videos alone get a row each."""
        if not inputs.items:
            return {}
        has_image = any(item.modality == "image" for item in inputs.items)
        values = _in_rows([inputs.items] if has_image else [[item] for item in inputs.items])
        mask = np.ones(values.shape[:2] + values.shape[3:], np.int64)
        return {"pixel_values": values, "pixel_attention_mask": mask}

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        mask = Field(source.tensors["pixel_attention_mask"][0].bool(), "concatenate")
        return {
            **counted_tiles(source.tensors["pixel_values"][0], "num_patches"),
            "pixel_attention_mask": mask,
        }

    @classmethod
    def batch_media_arrays(cls, examples: Sequence[ModelInputs]) -> Arrays:
        """A row of tiles for each example."""
        rows = [inputs.items for inputs in examples]
        if not any(rows):
            return {}
        values = _in_rows(rows)
        mask = np.zeros(values.shape[:2] + values.shape[3:], np.int64)
        for tiles, row in zip(mask, rows, strict=True):
            tiles[: _count_tiles(row)] = 1
        return {"pixel_values": values, "pixel_attention_mask": mask}


def _count_tiles(items: Sequence[MediaItem]) -> int:
    return sum(len(item.pixels) for item in items)


def _in_rows(rows: Sequence[Sequence[MediaItem]]) -> NDArray[Any]:
    """(rows, tiles, 3, side, side). A shorter row ends in tiles of zeros, which the model drops."""
    layout = next(item.layout for row in rows for item in row)
    longest = max(map(_count_tiles, rows))
    values = empty_patches((len(rows), longest, 3, layout.patch_size, layout.patch_size), layout.dtype)
    for tiles, row in zip(values, rows, strict=True):
        start = 0
        for item in row:
            stop = start + len(item.pixels)
            patchify(item.pixels, item.layout, tiles[start:stop].reshape(stop - start, -1))
            start = stop
        tiles[start:] = 0
    return values


class Idefics3Encoding(_TileEncoding):
    """SmolVLM and Idefics3, which take images alone."""

    box_formats: Sequence[BoxFormat] = (_DOCTAGS,)

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        if tokenizer.token_id("<doctag>") is None:  # only the Docling models write boxes
            self.box_formats = ()
        # For this model type transformers builds the named class, which splits text in its own way.
        config = checkpoint.json("tokenizer_config.json")
        if config.get("tokenizer_class", "").startswith("GPT2Tokenizer"):
            prefix = bool(config.get("add_prefix_space"))
            tokenizer.backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)


class SmolVlmEncoding(_TileEncoding):
    """SmolVLM2, which also takes video: each frame whole, after its time."""

    def markers(self, modality: Modality) -> Sequence[str]:
        return (_IMAGE if modality == "image" else _VIDEO,)

    def template_part(self, modality: Modality) -> dict[str, Any]:
        """The published templates have no rule for video, so its marker goes in as text."""
        return super().template_part(modality) if modality == "image" else {"type": "text", "text": _VIDEO}

    def expand(self, plan: ItemPlan, number: int = 0) -> str:
        return super().expand(plan, number) if plan.frames is None else _video_text(plan.frames)


def _video_text(frames: Frames) -> str:
    """The wording that the model was trained on."""
    count, length = in_words(len(frames)), timedelta(seconds=int(frames.duration))
    opening = f"You are provided the following series of {count} frames from a {length} [H:MM:SS] video.\n"
    lines = (f"\nFrame from {int(time // 60):02}:{int(time % 60):02}:{_WHOLE}" for time in frames.times)
    return opening + "".join(lines) + "\n\n"


def in_words(number: int) -> str:
    """A count from 1, as num2words spells it. That package is under the LGPL, so only the tests use it."""
    if number < 20:
        return _ONES.split()[number - 1]
    if number < 100:
        tens, ones = divmod(number, 10)
        word = _TENS.split()[tens - 2]
        return f"{word}-{in_words(ones)}" if ones else word
    unit, name = next((unit, name) for unit, name in _SCALES if number >= unit)
    head, rest = f"{in_words(number // unit)} {name}", number % unit
    if rest == 0:
        return head
    joiner = " and " if rest < 100 else ", "
    return head + joiner + in_words(rest)
