"""Lays a step's chunks end to end, in host arrays of T tokens and S sequences."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmproc.generation.decoding.prompt import EXTRAS, POSITIONS, REACH, TOKEN
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.scheduling.plan import Chunk, StateMove, StepPlan
from mmproc.generation.scheduling.stores import first_page
from mmproc.inputs import Ints

ArrayT = TypeVar("ArrayT", Ints, Tensor)


class PackedTokens(Generic[ArrayT]):
    """Each token's id, positions and slot: views of one (ROWS, T) array, which is uploaded in one copy."""

    ROWS = 5

    def __init__(self, array: ArrayT) -> None:
        self.array: ArrayT = array
        self.ids: ArrayT = array[0]
        self.positions: ArrayT = array[1:4]
        """(3, T)"""
        self.slots: ArrayT = array[4]
        """Where the token's KV goes: its page · page size + its offset in the page."""


def blank_tokens(count: int) -> PackedTokens[Ints]:
    """Zeros on the host, to fill in."""
    return PackedTokens(np.zeros((PackedTokens.ROWS, count), np.int64))


class WindowPlaces(NamedTuple):
    """A step's slots, lengths and pages for windowed layers. Sequences start at their first page in view."""

    slots: Ints
    lengths: Ints
    pages: NDArray[np.int32]


@dataclass(frozen=True)
class PackedStep:
    """All that the decoder needs to know of a step, except the features of its images and videos."""

    tokens: PackedTokens[Ints]
    extras: Ints
    """(extras, T): the values of the adapter's `token_extras`."""
    reach: Ints
    """(2, T): how many tokens of its two-way span come before each token, and after it."""
    starts: Ints
    """(S + 1,): the bounds of each sequence's tokens."""
    lengths: Ints
    """(S,): each sequence's KV length, this step's tokens included."""
    pages: NDArray[np.int32]
    """(S, most pages): each sequence's pages in order, padded with zeros."""
    max_queries: int
    """The most tokens that one sequence brings."""
    windows: WindowPlaces | None
    state_moves: list[StateMove]
    needs_all_tokens: bool = False
    """Whether the output of every token is read, and not only that of each sequence's last."""

    def last_tokens(self) -> PackedStep:
        """The step as attention sees it if each sequence brings only its last query, and writes nothing."""
        last_rows = self.starts[1:] - 1
        return replace(
            self, reach=self.reach[:, last_rows], starts=np.arange(len(self.starts)), max_queries=1
        )


def pack(plan: StepPlan, page_size: int, window: int | None) -> PackedStep:
    """The plan's chunks and then its drafts', with no padding between them. Each counts as a sequence."""
    chunks = plan.chunks + plan.draft_chunks()
    counts = np.array([chunk.stop - chunk.start for chunk in chunks])
    starts = np.concatenate([[0], counts.cumsum()])
    lengths = np.array([chunk.stop for chunk in chunks])
    pages = _padded([chunk.sequence.pages for chunk in chunks])
    table = _table_rows(chunks, starts, plan.drafts)
    tokens = blank_tokens(len(table))
    tokens.ids[:] = table[:, TOKEN]
    tokens.positions[:] = table[:, POSITIONS].T
    tokens.slots[:] = _slots(counts, lengths, pages, page_size)
    return PackedStep(
        tokens=tokens,
        extras=table[:, EXTRAS].T,
        reach=table[:, REACH].T,
        starts=starts,
        lengths=lengths,
        pages=pages,
        max_queries=int(counts.max()),
        windows=_window_offsets(chunks, counts, window, page_size) if window else None,
        state_moves=plan.state_moves,
        needs_all_tokens=any(chunk.request.sums_all_tokens for chunk in plan.chunks),
    )


def one_token() -> PackedStep:
    """A step that starts a sequence with token 0, in page 0 and slot 0."""
    tokens, lengths, pages = blank_tokens(1), np.ones(1, np.int64), np.zeros((1, 1), np.int32)
    return PackedStep(
        tokens=tokens,
        extras=np.zeros((0, 1), np.int64),
        reach=np.zeros((2, 1), np.int64),
        starts=np.arange(2),
        lengths=lengths,
        pages=pages,
        max_queries=1,
        windows=WindowPlaces(tokens.slots, lengths, pages),
        state_moves=[StateMove(None, 0)],
    )


def _window_offsets(chunks: list[Chunk], counts: Ints, window: int, page_size: int) -> WindowPlaces:
    firsts = [first_page(chunk.start, window, page_size) for chunk in chunks]
    lengths = np.array([chunk.stop for chunk in chunks]) - page_size * np.array(firsts)
    pages = _padded(
        [chunk.sequence.window_pages[first:] for chunk, first in zip(chunks, firsts, strict=True)]
    )
    return WindowPlaces(_slots(counts, lengths, pages, page_size), lengths, pages)


def _padded(page_lists: list[list[int]]) -> NDArray[np.int32]:
    pages = np.zeros((len(page_lists), max(map(len, page_lists))), np.int32)
    for row, page_list in zip(pages, page_lists, strict=True):
        row[: len(page_list)] = page_list
    return pages


def _slots(counts: Ints, lengths: Ints, pages: NDArray[np.int32], page_size: int) -> Ints:
    """Where the KV of each sequence's last `counts` tokens goes."""
    owners = np.repeat(np.arange(len(counts)), counts)  # each token's sequence
    offsets = np.arange(len(owners)) + (lengths - counts.cumsum())[owners]  # and its offset in that sequence
    slots: Ints = pages[owners, offsets // page_size].astype(np.int64) * page_size + offsets % page_size
    return slots


def _table_rows(chunks: list[Chunk], starts: Ints, drafts: dict[EngineRequest, list[int]]) -> Ints:
    """The chunks' rows of their prompts' tables, one after another."""
    table = np.zeros((starts[-1], chunks[0].request.prompt.table.shape[1]), np.int64)
    decoding = []  # the common case, which is spared a few array operations for each sequence
    for row, (request, sequence, start, stop) in zip(starts[:-1].tolist(), chunks, strict=True):
        prompt = request.prompt
        if stop - start == 1 and start >= prompt.length:
            index, ahead = start - prompt.length, start - sequence.length
            token_id = sequence.token_ids[index] if ahead < 0 else drafts[request][ahead]
            decoding.append((row, token_id, prompt.next_position + index))
        else:
            table[row : row + stop - start] = prompt.rows(sequence.token_ids, start, stop)
    if decoding:
        rows, token_ids, positions = np.array(decoding).T
        table[rows, TOKEN] = token_ids
        table[rows, POSITIONS] = positions[:, None]
    return table
