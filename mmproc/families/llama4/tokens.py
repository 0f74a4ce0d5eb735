"""Llama 4: tiles with separators, and then the whole picture after the marker."""

from __future__ import annotations

from collections.abc import Sequence

from mmproc.encodings import Arrays, Checkpoint, Encoding, ItemPlan, Modality, ModelInputs, Tokenizer
from mmproc.families.llama4.formats import Llama4CallParser

_MARKER = "<|image|>"
_PATCH = "<|patch|>"


class Llama4Encoding(Encoding):
    """Its pixel values are bfloat16."""

    control_pattern = r"<\|(image_\w+|tile_\w+|eom|end_of_text)\|>"
    tool_parser = Llama4CallParser()

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {"image": _PATCH}

    def markers(self, modality: Modality) -> Sequence[str]:
        return (_MARKER,)

    def expand(self, plan: ItemPlan, number: int = 0) -> str:
        rows, columns = plan.views[0].tile_grid
        row = "<|tile_x_separator|>".join([_PATCH] * columns) + "<|tile_y_separator|>"
        tiles = row * rows if len(plan.views) > 1 else ""
        return f"<|image_start|>{tiles}{_MARKER}{_PATCH}<|image_end|>"

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        return {"pixel_values": cls.pixel_values(inputs.items)} if inputs.items else {}
