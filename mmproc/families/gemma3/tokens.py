"""Gemma 3's tokens."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mmproc.encodings import Arrays, Checkpoint, Encoding, ItemPlan, Modality, ModelInputs, Tokenizer
from mmproc.encodings.vllm import Fields, VllmItem, counted_tiles


class Gemma3Encoding(Encoding):
    """The template writes only the token that opens an image. Each view is one run, between blank lines."""

    control_pattern = r"<(start|end)_of_(image|turn)>"
    default_context_length = 131_072

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        named = tokenizer.named_tokens
        self.placeholders = {"image": named.get("image_token", "<image_soft_token>")}
        self._start = named.get("boi_token", "<start_of_image>")
        self._end = named.get("eoi_token", "<end_of_image>")

    def markers(self, modality: Modality) -> Sequence[str]:
        return (self._start,)

    def expand(self, plan: ItemPlan, number: int = 0) -> str:
        view = f"\n\n{self._start}{self.placeholders['image']}{self._end}\n\n"
        if len(plan.views) == 1:
            return view
        crops = " ".join([view] * (len(plan.views) - 1))
        return f"Here is the original image {view} and here are some crops to help you see better {crops}"

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        arrays: Arrays = {"token_type_ids": np.array([inputs.token_type_ids])}
        if inputs.items:
            arrays["pixel_values"] = cls.pixel_values(inputs.items)
        return arrays

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        return counted_tiles(source.tensors["pixel_values"], count_name="num_patches")

    @classmethod
    def packing_obstacle(cls, checkpoint: Checkpoint) -> str | None:
        return "its images attend both ways, and transformers misplaces them in a packed row"
