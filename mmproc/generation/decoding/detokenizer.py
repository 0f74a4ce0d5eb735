"""Turns tokens into text as they come, at constant cost per token, and leaves out the control tokens.

A tokenizer calls two kinds of token special: control tokens such as `<|im_end|>`, and content tokens such as
the `<fcel>` that parts a table's cells.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Collection
from typing import Any

from mmproc.checkpoint.template import read_template
from mmproc.generation.parsers import possible_start
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.settings import RequestSettings

_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_CONTEXT = 4  # tokens; an unfinished character has at most three bytes, so it starts within these
_WINDOW = 12
# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = dict(enumerate(sorted(set(range(0x100)).difference(_PRINTABLE)), 0x100))


class Vocabulary:
    """What decoding needs to know of a `tokenizers.Tokenizer`."""

    def __init__(self, backend: Any, control_ids: Collection[int] = ()) -> None:
        self.backend = backend
        self._control_ids = frozenset(control_ids)
        self._added = backend.get_added_tokens_decoder()
        self._special_ids = frozenset(token_id for token_id, token in self._added.items() if token.special)
        self._is_byte_level = backend.decoder is not None and backend.decoder.decode(["aĠb"]) == "a b"

    def skipped(self, settings: RequestSettings) -> frozenset[int]:
        """The tokens that a request's text leaves out. By default: control tokens, and its own stops."""
        skip_special_tokens = settings.config.skip_special_tokens
        if skip_special_tokens is None:
            return self._control_ids | (settings.stop_ids & self._special_ids)
        return self._special_ids if skip_special_tokens else frozenset()

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text."""
        token: str = self.backend.id_to_token(token_id) or ""
        if self._is_byte_level:
            is_plain = token_id in self._added
            return token.encode() if is_plain else token.translate(_UNPRINTABLE).encode("latin-1", "replace")
        if _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(token[3:5])
        return token.replace("▁", " ").encode()

    def decode(self, token_ids: list[int]) -> str:
        """Special tokens included."""
        return str(self.backend.decode(token_ids, skip_special_tokens=False))


class Detokenizer:
    """`pieces` join to the decode of all the tokens, cut before the first stop string.

    A token's text depends on its neighbours (a leading space, half a character), so each is decoded at the
    end of a short window of the tokens before it.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        stop: tuple[str, ...],
        skipped: Collection[int],
        breaks: Collection[int] = (),
    ) -> None:
        """`breaks` are skipped tokens that no character reaches across, such as the end of a thought."""
        self.pieces: list[str] = []
        self.ends: list[int] = []
        """For each token, how many characters were settled with it. For a skipped one, its offset."""
        self.stopped = False
        self._vocabulary = vocabulary
        self._stop = stop
        self._breaks = breaks
        self.skipped = skipped
        self._window: list[int] = []
        self._taken = 0  # characters of the window's text that are settled
        self._length = 0  # and of the whole text
        self._held = ""  # settled text that may be the start of a stop string

    def fork(self) -> Detokenizer:
        twin = copy.copy(self)
        twin.pieces, twin.ends, twin._window = self.pieces.copy(), self.ends.copy(), self._window.copy()
        return twin

    def push(self, token_id: int, may_stop: bool = True) -> None:
        token = self._vocabulary.backend.id_to_token(token_id)
        if token is None or token_id in self.skipped:  # models have more ids than their tokenizers
            self._skip(token_id)
            return
        self._window.append(token_id)
        if _BYTE_TOKEN.fullmatch(token):
            # One bad byte turns its whole run of byte tokens to U+FFFD, so none is settled until it ends.
            self.ends.append(self._length)
            if self._stop and may_stop:
                self._stop_in(self._held + self._settled()[self._taken :])
            return
        settled = self._settled()
        text = self._held + settled[self._taken :]
        self._length += len(text) - len(self._held)
        self.ends.append(self._length)
        self._taken = len(settled)
        if len(self._window) > _WINDOW:
            del self._window[:-_CONTEXT]
            self._taken = len(self._settled())
        if may_stop and self._stop_in(text):
            return
        cut = possible_start(self._stop, text)
        self._held = text[cut:]
        self.pieces.append(text[:cut])

    def finish(self) -> None:
        """Release what was held back."""
        if not self.stopped:
            self.pieces.append(self._held + self._vocabulary.decode(self._window)[self._taken :])

    def _skip(self, token_id: int) -> None:
        unsettled = self._vocabulary.decode(self._window)[self._taken :]
        self.ends.append(self._length + len(unsettled))
        if token_id in self._breaks and unsettled.endswith("\ufffd"):  # it would spoil the bytes that follow
            self._held += unsettled
            self._length += len(unsettled)
            self._window.append(token_id)
            self._taken = len(self._vocabulary.decode(self._window))

    def _settled(self) -> str:
        return self._vocabulary.decode(self._window).removesuffix("\ufffd")

    def _stop_in(self, text: str) -> bool:
        if found := [text.find(stop) for stop in self._stop if stop in text]:
            self.pieces.append(text[: min(found)])
            self.stopped = True
        return self.stopped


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
