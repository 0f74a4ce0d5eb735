"""A prompt as the decoder sees it, checked so that it cannot harm the requests that it is batched with."""

from __future__ import annotations

from bisect import bisect_left
from functools import cached_property
from hashlib import blake2b

import numpy as np

from mmproc.errors import RequestError
from mmproc.inputs import Ints, ModelInputs, Span, pack_positions

# The columns of a prompt's table. Between them they hold all that a token's KV depends on.
TOKEN = 0
POSITIONS = slice(1, 4)
ITEM = slice(4, 6)  # a digest of the item's key, since placeholder ids are all alike
INDEX_IN_ITEM = 6  # the token's index in its item
REACH = slice(7, 9)  # how many tokens of its two-way span come before it, and after
EXTRAS = slice(9, None)


class PromptTable:
    """A prompt with one row for each token. Steps are packed from the rows, and page keys digest them.

    With `two_way`, each span of a picture attends to all of itself, so it must be computed in one piece.
    """

    def __init__(
        self, inputs: ModelInputs, extras: tuple[str, ...], vocab_size: int, two_way: bool = False
    ) -> None:
        self.length = len(inputs)
        self.items = inputs.items
        self.next_position = int(pack_positions(np.array(inputs.next_position)))
        if not self.length:
            raise RequestError("the prompt is empty")
        outside = inputs.input_ids[(inputs.input_ids < 0) | (inputs.input_ids >= vocab_size)]
        if outside.size:
            raise RequestError(f"token id {outside[0]} is outside the model's {vocab_size} tokens")
        self.table = np.zeros((self.length, EXTRAS.start + len(extras)), np.int64)
        self.table[:, TOKEN] = inputs.input_ids
        self.table[:, POSITIONS] = pack_positions(inputs.position_ids).T
        for column, name in enumerate(extras, EXTRAS.start):
            if inputs.items and name not in inputs.token_extras:
                raise RequestError(f"this model needs token_extras[{name!r}] with images and videos")
            self.table[:, column] = inputs.token_extras.get(name, 0)
        self._mark_items()
        pictures = [item for item in self.items if item.is_picture] if two_way else []
        self.two_way_spans = [span for item in pictures for span in item.spans]
        for offset, length in self.two_way_spans:
            before = np.arange(length)
            self.table[offset : offset + length, REACH] = np.column_stack([before, before[::-1]])

    def _mark_items(self) -> None:
        """Two items' spans may alternate, as those of a video and its sound do."""
        for item in self.items:
            identity = np.frombuffer(blake2b(item.key.encode(), digest_size=16).digest(), np.int64)
            marked = end = 0
            for offset, length in item.spans:
                is_taken = self.table[offset : offset + length, ITEM].any()
                if offset < end or length < 0 or offset + length > self.length or is_taken:
                    raise RequestError(f"the {item.modality}'s span at {offset} overlaps another or the end")
                end = offset + length
                self.table[offset:end, ITEM] = identity
                self.table[offset:end, INDEX_IN_ITEM] = np.arange(marked, marked + length)
                marked += length

    @property
    def token_ids(self) -> Ints:
        return self.table[:, TOKEN]

    @cached_property
    def distinct_ids(self) -> Ints:
        return np.unique(self.token_ids)

    def cut_before(self, offset: int) -> int:
        """The offset itself, or the start of the two-way span that it would cut."""
        span = self._span_cut_by(offset)
        return span.offset if span else offset

    def cut_after(self, offset: int) -> int:
        """The offset itself, or the end of the two-way span that it would cut."""
        span = self._span_cut_by(offset)
        return span.offset + span.length if span else offset

    def _span_cut_by(self, offset: int) -> Span | None:
        earlier = bisect_left(self.two_way_spans, offset, key=lambda span: span.offset)
        if not earlier:
            return None
        span = self.two_way_spans[earlier - 1]
        return span if offset < span.offset + span.length else None

    def rows(self, generated: list[int], start: int, stop: int) -> Ints:
        """Rows `start` to `stop` of the table, continued with the generated tokens as plain text."""
        if stop <= self.length:
            return self.table[start:stop]
        first, last = max(start - self.length, 0), stop - self.length
        text = np.zeros((last - first, self.table.shape[1]), np.int64)
        text[:, TOKEN] = generated[first:last]
        text[:, POSITIONS] = np.arange(self.next_position + first, self.next_position + last)[:, None]
        return np.concatenate([self.table[start:], text])
