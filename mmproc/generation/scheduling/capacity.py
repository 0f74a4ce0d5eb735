"""The sizes of the pools, and the largest request that is sure to fit them."""

from __future__ import annotations

import math
from dataclasses import dataclass

from mmproc.errors import ContextLengthError
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.scheduling.plan import fork_offset

_SLOTS_PER_SEQUENCE = 2  # it may read a shared state and write its own
_SLOTS_PER_PROMPT = 4  # snapshots before its items, after them and at its end, and the state at its fork
_PARTIAL_PAGES = 3  # of a sequence: one at each end of its window, and the last of its tokens in the step


@dataclass(frozen=True)
class Capacity:
    """How many pages of KV and slots of recurrent state the device holds."""

    page_size: int
    num_pages: int
    """For the layers that attend to every earlier token."""
    window: int | None = None
    """The longest window, if any layer has one."""
    num_window_pages: int = 0
    num_states: int = 0

    def max_new_tokens(self, prompt: PromptTable, width: int, step_tokens: int) -> int:
        """The most new tokens for which `width` sequences are sure to fit alone. Raises if there are none."""
        if self.num_states and self.num_states < states_needed(width):
            raise ContextLengthError(f"{width} sequences need a larger max_num_seqs, or more free memory")
        pages, options = self.num_pages, "kv_cache_tokens"
        if not self._windows_fit(prompt, width, step_tokens):  # then count on no page being dropped
            pages, options = self.num_window_pages, "kv_cache_tokens and max_num_seqs"
        shared = fork_offset(prompt, self.page_size) // self.page_size
        room = (shared + (pages - shared) // width) * self.page_size - prompt.length
        if room < 1:
            raise ContextLengthError(f"{width} sequences of this prompt need a larger {options}")
        return room

    def _windows_fit(self, prompt: PromptTable, width: int, step_tokens: int) -> bool:
        if self.window is None or self.num_window_pages >= self.num_pages:
            return True
        longest_span = max((span.length for span in prompt.two_way_spans), default=0)
        last_tokens = prompt.length - prompt.cut_before(prompt.length - 1)  # each sequence computes them
        in_step = step_tokens + longest_span + width * last_tokens
        return window_pages_needed(width, self.window, in_step, self.page_size) <= self.num_window_pages


def states_needed(width: int) -> int:
    """The most slots of recurrent state that a request with `width` sequences holds in a step."""
    return width * _SLOTS_PER_SEQUENCE + _SLOTS_PER_PROMPT


def window_pages_needed(width: int, window: int, step_tokens: int, page_size: int) -> int:
    """The most pages that windowed layers hold in a step: each sequence's window, and the step's tokens.

    With pages of 16, four sequences with a window of 512 in a step of 2,048 need 4 · (32 + 3) + 128 = 268.
    """
    per_sequence = window // page_size + _PARTIAL_PAGES
    return width * per_sequence + math.ceil(step_tokens / page_size)
