"""Tells a vocabulary's control tokens, which an answer's text leaves out, from its content tokens.

A tokenizer calls both kinds special: `<|im_end|>`, and also the `<fcel>` that parts a table's cells.
"""

from __future__ import annotations

import re

from mmproc.checkpoint.template import read_template
from mmproc.processor import MultiModalProcessor

# The names under which a tokenizer's config lists control tokens: `eos_token`, `boi_token`, `video_token`...
_CONTROL_NAMES = re.compile(r"^(pad|unk|sep|cls|mask|[be]o[saiv])_token$|image|img|video|vision|audio")


def control_tokens(processor: MultiModalProcessor) -> dict[int, str]:
    """The special tokens that end an answer, frame a turn, a thought or a call, or lay out media, by id.

    Any other special token is content, be it the family's or one that a fine-tune added.
    """
    tokenizer, encoding = processor.tokenizer, processor.encoding
    template = read_template(processor.checkpoint) or ""
    parsers = [parser for parser in (encoding.reasoning_parser, encoding.tool_parser) if parser]
    known = {
        *(token for name, token in tokenizer.named_tokens.items() if _CONTROL_NAMES.search(name)),
        *(marker for modality in encoding.placeholders for marker in encoding.markers(modality)),
        *encoding.placeholders.values(),
        *encoding.openers,
        *encoding.closers,
    }
    known_ids = {
        *processor.eos_token_ids,
        *(token_id for parser in parsers for tag in parser.markers for token_id in tokenizer.encode(tag)),
    }
    pattern = re.compile(encoding.control_pattern)

    def is_control(token_id: int, token: str) -> bool:
        if token_id in known_ids or token in known or pattern.fullmatch(token):
            return True
        return token in template and token not in encoding.grounding_tokens

    return {
        token_id: token.content
        for token_id, token in tokenizer.backend.get_added_tokens_decoder().items()
        if token.special and is_control(token_id, token.content)
    }
