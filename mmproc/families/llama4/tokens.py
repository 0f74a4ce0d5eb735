"""Llama 4's tool calls, which have no tags, and its tokens: tiles with separators, then the whole picture."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass

from mmproc.encodings import Arrays, Checkpoint, Encoding, ItemPlan, Modality, ModelInputs, Tokenizer
from mmproc.encodings.vllm import Field, Fields, VllmItem, counted_tiles
from mmproc.protocols.formats.calls import Cursor, ToolCallParser
from mmproc.protocols.formats.functions import Function, Functions, ToolCall
from mmproc.protocols.formats.rules import Rules


@dataclass(frozen=True)
class Llama4CallParser(ToolCallParser):
    """`{"name": "zoom", "parameters": {"by": 2}}`. Other JSON is content, as is a name that is no tool's."""

    start: str = '{"name"'
    end: str = "}"
    separator = ""
    needs_tools = True

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        cursor.position -= len(self.start)
        call = cursor.json()
        name, arguments = call["name"], call.get("parameters", call.get("arguments"))
        if (
            not isinstance(name, str)
            or not isinstance(arguments, dict)
            or (functions and name not in functions)
        ):
            raise ValueError("this JSON is no call")
        return [ToolCall.of(name, arguments)]

    def grammar(self, rules: Rules, function: Function) -> str:
        opening = f': {json.dumps(function.name, ensure_ascii=False)}, "parameters": '
        return f"{rules.text(opening)} {rules.arguments(function)} {rules.text(self.end)}"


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

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        grid = Field(source.item.view_plans[0].tile_grid, on_cpu=True)
        return {**counted_tiles(source.tensors["pixel_values"], "patches_per_image"), "aspect_ratios": grid}
