"""Pixtral's and Mistral 3's rows of tokens, and LightOnOCR's single run."""

from __future__ import annotations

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
from mmproc.families.pixtral.formats import THOUGHTS, MistralCallParser
from mmproc.grounding import PatternFormat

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
