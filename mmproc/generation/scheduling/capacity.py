"""The sizes of the pools, and the largest request that is sure to fit them."""

from __future__ import annotations

from dataclasses import dataclass

from mmproc.errors import ContextLengthError
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.scheduling.plan import fork_place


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
        shared = fork_place(prompt, self.page_size) // self.page_size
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
    """Each sequence may read one slot and write another, and a prompt has three snapshots and a fork."""
    return 2 * width + 4


def window_pages_needed(width: int, window: int, step_tokens: int, page_size: int) -> int:
    """Each sequence's window and a step's tokens. Neither need start or end with a page."""
    return width * (window // page_size + 3) + -(-step_tokens // page_size)
