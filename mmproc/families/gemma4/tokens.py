"""Gemma 4's thought channel and tool calls, its tokens, and its patches padded to the budget."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.encodings import (
    Arrays,
    Checkpoint,
    Encoding,
    Ints,
    ItemPlan,
    MediaItem,
    ModelInputs,
    Pieces,
    Run,
    Tokenizer,
)
from mmproc.encodings.vllm import Field, Fields, VllmItem
from mmproc.families.gemma4.sound import padded_features
from mmproc.grounding import JsonFormat
from mmproc.kernel.operations import empty_patches, patchify
from mmproc.protocols.formats.calls import Cursor, ToolCallParser, literal
from mmproc.protocols.formats.functions import Function, Functions, Schema, ToolCall
from mmproc.protocols.formats.rules import Member, Rules
from mmproc.protocols.formats.thoughts import ReasoningParser

THOUGHTS = ReasoningParser("<|channel>thought", "<channel|>")

_QUOTE = '<|"|>'
_DEEPEST = 4  # a grammar has JSON below this level, so that a schema which refers to itself has an end
_COMMON_KEYWORDS = {"type", "title", "description", "default", "examples", "$defs"}
_PLAIN_OBJECT = {*_COMMON_KEYWORDS, "properties", "required", "additionalProperties"}
_PLAIN_ARRAY = {*_COMMON_KEYWORDS, "items", "minItems", "maxItems"}


@dataclass(frozen=True)
class Gemma4CallParser(ToolCallParser):
    """`<|tool_call>call:zoom{by:2,on:<|"|>cat<|"|>}<tool_call|>`. JSON is read too, wherever a value is."""

    start: str = "<|tool_call>"
    end: str = "<tool_call|>"
    inner_markers = (_QUOTE,)
    separator = ""

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        cursor.expect("call:")
        name = cursor.name()
        cursor.expect("{")
        arguments = _read_object(cursor)
        cursor.expect(self.end)
        return [ToolCall.of(name, arguments)]

    def grammar(self, rules: Rules, function: Function) -> str:
        arguments = _object(rules, function, function.parameters, level=0)
        return f"{rules.text('call:' + function.name)} {arguments} {rules.text(self.end)}"


def _read_value(cursor: Cursor) -> Any:
    if cursor.skip("{"):
        return _read_object(cursor)
    if cursor.skip("["):
        items = []
        while not cursor.skip("]"):
            items.append(_read_value(cursor))
            cursor.skip(",")
        return items
    string = _read_string(cursor)
    return literal(cursor.match(r"[\w.+-]+")) if string is None else string


def _read_object(cursor: Cursor) -> dict[str, Any]:
    members = {}
    while not cursor.skip("}"):
        key = _read_string(cursor)
        if key is None:
            key = cursor.match(r"[^:{}<]+").strip()
        cursor.expect(":")
        members[key] = _read_value(cursor)
        cursor.skip(",")
    return members


def _read_string(cursor: Cursor) -> str | None:
    if cursor.skip(_QUOTE):
        return cursor.until(_QUOTE)
    return str(cursor.json()) if cursor.sees('"') else None


def _object(rules: Rules, function: Function, schema: Schema, level: int) -> str:
    members = []
    properties = function.members(schema)
    for key in sorted(properties, key=str.lower):  # as the template does
        each, required = properties[key]
        written = key if set(key).isdisjoint(':{}<"') else json.dumps(key)
        value = _value(rules, function, each, level + 1)
        members.append(Member(f"{rules.text(written + ':')} {value}", required))
    return f'"{{" {rules.members(members, ",")} "}}"'


def _array(rules: Rules, function: Function, schema: Schema, level: int) -> str:
    item = _value(rules, function, schema["items"], level + 1)
    least, most = schema.get("minItems", 0), schema.get("maxItems")
    items = item
    if most != 1:
        fewest_more = max(least - 1, 0)
        most_more = "" if most is None else most - 1
        items += f' ("," {item}){{{fewest_more},{most_more}}}'
    optional = "" if least else "?"
    return f'"[" ({items}){optional} "]"'


def _value(rules: Rules, function: Function, schema: Schema, level: int) -> str:
    def string(each: Schema) -> str:
        return f"{rules.text(_QUOTE)} {rules.bare_string(function, each, _QUOTE)}"

    def other(each: Schema) -> str:
        if level < _DEEPEST and each.get("properties") and each.keys() <= _PLAIN_OBJECT:
            return _object(rules, function, each, level)
        if level < _DEEPEST and each.get("items") and each.keys() <= _PLAIN_ARRAY and _has_room(each):
            return _array(rules, function, each, level)
        return rules.value(function, each)

    return rules.union(function, schema, string, other)


def _has_room(array: Schema) -> bool:
    """Whether its bounds are whole numbers that allow an item."""
    least, most = array.get("minItems", 0), array.get("maxItems", 1)
    return isinstance(least, int) and isinstance(most, int) and most > 0


class Gemma4Encoding(Encoding):
    """An image is one run between its two tokens. A video is such a run for each frame, after its time."""

    reasoning_parser = THOUGHTS
    tool_parser = Gemma4CallParser()
    control_pattern = r"<\|(image|audio)\|?>|<(image|audio)\|>"
    box_formats = (JsonFormat(("box_2d",), ("point", "point_2d"), y_first=True),)
    packable = True

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        named = tokenizer.named_tokens
        self.placeholders = {
            "image": named.get("image_token", "<|image|>"),
            "video": "<|video|>",
            "audio": named.get("audio_token", "<|audio|>"),
        }
        self._around_sound = named.get("boa_token", "<|audio>"), named.get("eoa_token", "<audio|>")
        self._start, self._end = named.get("boi_token", "<|image>"), named.get("eoi_token", "<image|>")

    def expand(self, plan: ItemPlan, number: int = 0) -> Pieces:
        if plan.modality == "audio":
            start, end = self._around_sound
            return [piece for tokens in plan.facts["tokens"] for piece in (start, Run(tokens), end)]
        picture = self._start + self.placeholders[plan.modality] + self._end
        if plan.frames is None:
            return picture
        return " ".join(f"{int(time // 60):02}:{int(time % 60):02} {picture}" for time in plan.frames.times)

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        arrays: Arrays = {"mm_token_type_ids": np.array([inputs.token_type_ids])}
        if images := [item for item in inputs.items if item.modality == "image"]:
            arrays["pixel_values"], arrays["image_position_ids"] = _padded_patches(images)
        if videos := [item for item in inputs.items if item.modality == "video"]:
            arrays["pixel_values_videos"], arrays["video_position_ids"] = _padded_patches(videos)
            arrays["num_frames_per_video"] = np.array([len(item.pixels) for item in videos], np.int64)
        if sounds := [item for item in inputs.items if item.modality == "audio"]:
            arrays["input_features"], arrays["input_features_mask"] = padded_features(sounds)
        return arrays

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        tensors = source.tensors
        if source.item.modality == "image":
            return {
                "pixel_values": Field(tensors["pixel_values"][0]),
                "pixel_position_ids": Field(tensors["image_position_ids"][0]),
            }
        return {
            "pixel_values_videos": Field(tensors["pixel_values_videos"], "concatenate"),
            "pixel_position_ids_videos": Field(tensors["video_position_ids"], "concatenate"),
            "video_frame_counts": Field(tensors["num_frames_per_video"][0], on_cpu=True),
        }

    @classmethod
    def packing_obstacle(cls, checkpoint: Checkpoint) -> str | None:
        """The unified model builds its masks in another way, which suits a packed row."""
        if checkpoint.model_type == "gemma4" and checkpoint.model_setting("use_bidirectional_attention"):
            return "its images attend both ways, and transformers misplaces them in a packed row"
        return super().packing_obstacle(checkpoint)


def _padded_patches(items: Sequence[MediaItem]) -> tuple[NDArray[Any], Ints]:
    """(images or frames, patches, values) and each patch's (x, y). Padding is 0 at the position (−1, −1)."""
    pictures = [(frame, item) for item in items for frame in item.pixels]
    length = max(item.facts["padded_patches"] for item in items)
    layout = items[0].layout
    values = empty_patches((len(pictures), length, 3 * layout.patch_size**2), layout.dtype)
    positions = np.full((len(pictures), length, 2), -1, np.int64)
    for index, (frame, item) in enumerate(pictures):
        _, rows, columns = item.grid_thw
        count = rows * columns
        patchify(frame[None], item.layout, values[index, :count])
        values[index, count:] = 0
        positions[index, :count, 1], positions[index, :count, 0] = np.divmod(np.arange(count), columns)
    return values, positions
