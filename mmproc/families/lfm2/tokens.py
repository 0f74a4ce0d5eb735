"""LFM2-VL's tool calls, written as Python, and its tokens: each labelled tile, and then the thumbnail."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from mmproc.encodings import (
    Arrays,
    Checkpoint,
    Encoding,
    Ints,
    ItemPlan,
    Modality,
    ModelInputs,
    Pieces,
    Run,
    Tokenizer,
)
from mmproc.encodings.vllm import Field, Fields, VllmItem, counted_tiles
from mmproc.families.qwen3.tokens import Qwen3Encoding
from mmproc.grounding import JsonFormat
from mmproc.kernel.operations import empty_patches, patchify
from mmproc.protocols.formats.calls import Cursor, ToolCallParser, literal
from mmproc.protocols.formats.functions import Function, Functions, ToolCall
from mmproc.protocols.formats.rules import Member, Rules

_KEY = r"""[^\s=(),"']+"""
_AFTER_VALUE = re.compile(rf"\s*(?:,\s*{_KEY}\s*=|\)\s*(?:\]|,\s*[\w.:/-]+\())")
_MOST_FALSE_ENDS = 64


@dataclass(frozen=True)
class Lfm2CallParser(ToolCallParser):
    """`<|tool_call_start|>[zoom(by=2, on="cat"), snap()]<|tool_call_end|>`: one list holds all the calls."""

    start: str = "<|tool_call_start|>"
    end: str = "<|tool_call_end|>"

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        inside = Cursor(cursor.until(self.end))
        inside.expect("[")
        calls = [_read_call(inside)]
        while inside.skip(","):
            calls.append(_read_call(inside))
        inside.expect("]")
        return calls

    def grammar(self, rules: Rules, function: Function) -> str:
        """One entry of the list."""
        members = []
        for key, (schema, required) in function.members(function.parameters).items():
            value = rules.value(function, function.resolved(schema), python=True)
            members.append(Member(f"{rules.text(key + '=')} {value}", required))
        return f'{rules.text(function.name)} "(" {rules.members(members, ", ")} ")"'

    def calls_grammar(self, rules: Rules, functions: Functions, parallel: bool) -> str:
        call = rules.either([self.grammar(rules, function) for function in functions.values()])
        more = f'(", " {call})*' if parallel else ""
        return f'"[" {call} {more} "]" {rules.text(self.end)}'


def _read_call(cursor: Cursor) -> ToolCall:
    name = cursor.name()
    cursor.expect("(")
    arguments = {}
    while not cursor.skip(")"):
        key = cursor.match(_KEY)
        cursor.expect("=")
        arguments[key] = _read_value(cursor)
        cursor.skip(",")
    return ToolCall.of(name, arguments)


def _read_value(cursor: Cursor) -> Any:
    """The template escapes nothing in a string, so a value is known to end only by what follows it."""
    start = cursor.position
    ends = [found.start() for found in islice(_AFTER_VALUE.finditer(cursor.text, start), _MOST_FALSE_ENDS)]
    for end in ends:
        text, cursor.position = cursor.text[start:end].strip(), end
        with suppress(ValueError):
            return literal(text)
        is_quoted = len(text) > 1 and text[0] == text[-1] == '"'
        if is_quoted and not text.endswith('\\"'):
            return text[1:-1]
    raise ValueError("expected a value")


class Lfm2Encoding(Encoding):
    """The model takes a row of patches for each tile, padded to one length."""

    control_pattern = r"<\|(img_\w+|(image|audio|text|mixed|tool_list|tool_response)_\w+|endoftext)\|>"
    # LFM2.5-VL-450M writes the first, from 0 to 1, and the 3B writes the second.
    box_formats = (JsonFormat(("bbox",), ()), JsonFormat(("bbox_2d",), ("point_2d",), coordinate_range=1000))
    tool_parser = Lfm2CallParser()

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {"image": tokenizer.named_tokens.get("image_token", "<image>")}
        tokenizer.backend.post_processor = None  # transformers adds no BOS here, not even to a raw prompt

    def expand(self, plan: ItemPlan, number: int = 0) -> Pieces:
        if not plan.facts["labelled"]:
            return [Run(plan.num_tokens)]
        first, *thumbnails = plan.views
        pieces: list[str | Run] = ["<|image_start|>"]
        for row, column in np.ndindex(first.tile_grid):
            label = f"<|img_row_{row + 1}_col_{column + 1}|>" if first.num_tiles > 1 else ""
            pieces += [label, Run(math.prod(first.token_grid))]
        for thumbnail in thumbnails:
            pieces += ["<|img_thumbnail|>", Run(thumbnail.num_tokens)]
        return [*pieces, "<|image_end|>"]

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        if not inputs.items:
            return {}
        layout = inputs.items[0].layout
        tiles = [tile for item in inputs.items for view in item.views for tile in view.pixels]
        shapes = np.array([tile.shape[:2] for tile in tiles], np.int64) // layout.patch_size
        lengths = shapes.prod(axis=1)
        padded = max(item.facts["padded_patches"] for item in inputs.items)
        values = empty_patches((len(tiles), padded, 3 * layout.patch_size**2), layout.dtype)
        for row, tile, length in zip(values, tiles, lengths, strict=True):
            patchify(tile[None], layout, row[:length])
            row[length:] = 0
        mask = (np.arange(padded) < lengths[:, None]).astype(np.int32)
        return {"pixel_values": values, "pixel_attention_mask": mask, "spatial_shapes": shapes}

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        shapes = Field(source.tensors["spatial_shapes"], "concatenate", on_cpu=True)
        return {**counted_tiles(source.tensors["pixel_values"], "num_patches"), "spatial_shapes": shapes}


class Lfm3Encoding(Qwen3Encoding):
    """LFM3-VL lays items out as Qwen3-VL does, but at 1-D positions."""

    control_pattern = f"{Qwen3Encoding.control_pattern}|{Lfm2Encoding.control_pattern}"
    tool_parser = Lfm2CallParser()
    packable = False

    def markers(self, modality: Modality) -> Sequence[str]:
        """Any tokens that the template puts around a video stay there."""
        return (self.placeholders[modality],)

    def positions(self, plan: ItemPlan, length: int) -> Ints:
        return Encoding.positions(self, plan, length)

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        arrays = super().media_arrays(inputs)
        del arrays["mm_token_type_ids"]
        return arrays
