"""Mistral's thoughts and tool calls, Pixtral's rows of tokens, and LightOnOCR's single run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Regex, pre_tokenizers

from mmproc.encodings import (
    Arrays,
    Checkpoint,
    Encoding,
    ItemPlan,
    ModelInputs,
    Pieces,
    Tokenizer,
    rows_with_breaks,
)
from mmproc.encodings.vllm import Field, Fields, VllmItem
from mmproc.grounding import PatternFormat
from mmproc.protocols.formats.calls import Cursor, ToolCallParser
from mmproc.protocols.formats.functions import Function, Functions, ToolCall
from mmproc.protocols.formats.rules import Rules
from mmproc.protocols.formats.thoughts import ReasoningParser

THOUGHTS = ReasoningParser("[THINK]", "[/THINK]")


@dataclass(frozen=True)
class MistralCallParser(ToolCallParser):
    """`[TOOL_CALLS]zoom[ARGS]{"by": 2}`.

    Two older forms are read too: one has `[CALL_ID]` and an id after the name, and one has a JSON list of
    all the calls after `[TOOL_CALLS]`.
    """

    start: str = "[TOOL_CALLS]"
    end: str = "}"
    inner_markers = ("[ARGS]", "[CALL_ID]")
    separator = ""

    def read(self, cursor: Cursor, functions: Functions) -> list[ToolCall]:
        if cursor.sees("["):
            return [_listed_call(call) for call in cursor.json()]
        name = cursor.name()
        if cursor.skip("[CALL_ID]"):
            cursor.name()
        cursor.expect("[ARGS]")
        if not cursor.sees("{"):
            raise ValueError("the arguments must be an object")
        return [ToolCall.of(name, cursor.json())]

    def grammar(self, rules: Rules, function: Function) -> str:
        return f"{rules.text(function.name + '[ARGS]')} {rules.arguments(function)}"


def _listed_call(call: Any) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise ValueError("a call needs a name")
    return ToolCall.of(call["name"], call.get("arguments", {}))


# How the maker's own tokenizer, Tekken, splits text. Some converted tokenizer.json files have another rule.
_CAPITALS, _SMALL = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WORDS = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_CAPITALS}*{_SMALL}+|[^\r\n\p{{L}}\p{{N}}]?{_CAPITALS}+{_SMALL}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _PictureEncoding(Encoding):
    """The tower takes whole pictures, padded to the largest, and their true sizes."""

    packable = True

    @classmethod
    def media_arrays(cls, inputs: ModelInputs) -> Arrays:
        if not inputs.items:
            return {}
        sizes = np.array([item.pixels.shape[1:3] for item in inputs.items], np.int64)
        return {"pixel_values": cls.pixel_values(inputs.items), "image_sizes": sizes}

    @classmethod
    def vllm_fields(cls, source: VllmItem) -> Fields:
        return {"pixel_values": Field(source.tensors["pixel_values"][0])}


class PixtralEncoding(_PictureEncoding):
    """Each row of an image is a run. The tokens that end the rows are ordinary text."""

    control_pattern = (
        r"\[(IMG_\w+|/?(INST|AVAILABLE_TOOLS|TOOL_\w+|SYSTEM_PROMPT)|CALL_ID|ARGS|(BEGIN_)?AUDIO)\]"
    )
    reasoning_parser = THOUGHTS
    tool_parser = MistralCallParser()

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        config = checkpoint.json("processor_config.json")
        self.placeholders = {"image": config.get("image_token", "[IMG]")}
        self._row_end = config.get("image_break_token", "[IMG_BREAK]")
        self._image_end = config.get("image_end_token", "[IMG_END]")
        if checkpoint.json("tokenizer_config.json").get("fix_mistral_regex"):
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            into_words = pre_tokenizers.Split(Regex(_WORDS), "isolated")
            tokenizer.backend.pre_tokenizer = pre_tokenizers.Sequence([into_words, to_bytes])

    def expand(self, plan: ItemPlan, number: int = 0) -> Pieces:
        return rows_with_breaks(plan, self._row_end, self._image_end)


class LightOnEncoding(_PictureEncoding):
    """An image is one run, with nothing around it."""

    control_pattern = r"<\|(vision|video)_\w+\|>"
    box_formats = (PatternFormat(r"!\[image\]\((?P<label>[^()\s]*)\) ?(?P<numbers>\d+(?:, ?\d+){3})"),)

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        super().__init__(checkpoint, tokenizer)
        self.placeholders = {"image": tokenizer.named_tokens.get("image_token", "<|image_pad|>")}
