"""What the scheduler asks of the runner in one step, and how a request's tokens are cut into its chunks."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.decoding.sequence import TokenSequence
from mmproc.generation.scheduling.pages import PagePool


class Chunk(NamedTuple):
    """Tokens `start` to `stop` of a sequence. A step may hold several of one sequence, in order."""

    request: EngineRequest
    sequence: TokenSequence
    start: int
    stop: int


class StateMove(NamedTuple):
    """The slots of recurrent state that a chunk reads and writes. They may be the same."""

    source: int | None
    """None at the start of a sequence."""
    target: int


@dataclass
class StepPlan:
    """What one step computes."""

    chunks: list[Chunk] = field(default_factory=list)
    ready: list[EngineRequest] = field(default_factory=list)
    """The requests whose sequences all reach their last token, and so get a new one."""
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Pages to copy first, from and to: a sequence is about to write to a page that it shares."""
    window_copies: list[tuple[int, int]] = field(default_factory=list)
    """The same for the pages of windowed layers."""
    state_moves: list[StateMove] = field(default_factory=list)
    """One for each chunk, if the model has recurrent layers."""
    published: set[tuple[PagePool, int]] = field(default_factory=set)
    """Pages and slots that others can find already, and that this step has yet to fill."""
    num_tokens: int = 0
    """Of the chunks."""
    drafts: dict[EngineRequest, list[int]] = field(default_factory=dict)
    """For some of the ready requests: guesses at the next tokens, which are computed after all the chunks."""
    rows_ahead: list[int] | None = None
    """If the chunks' tokens were launched ahead, with the step before: their rows in that launch."""

    def draft_chunks(self) -> list[Chunk]:
        """A chunk for each token of the drafts, so that a decode step keeps its shape and its kernels."""
        return [
            Chunk(request, sequence, offset, offset + 1)
            for request, draft in self.drafts.items()
            for sequence in request.live
            for offset in range(sequence.length, sequence.length + len(draft))
        ]


def fork_offset(prompt: PromptTable, page_size: int) -> int:
    """How much of a prompt a request's first sequence computes for all of them.

    That is its whole pages, short of the last token, whose logits each sequence needs.
    """
    offset = (prompt.length - 1) // page_size * page_size
    after = prompt.cut_after(offset)
    return after if after < prompt.length else prompt.cut_before(offset)


def next_chunks(request: EngineRequest, fork: int, room: int, may_exceed: bool) -> list[Chunk]:
    """As many tokens as fit in `room`. The sequences after the first start at `fork` at the earliest.

    They get their logits together, so their last tokens come all in one step or not at all. Neither those
    nor a two-way span can be cut, and with `may_exceed` one such piece is taken even if it does not fit.
    """
    prompt, lead = request.prompt, request.live[0]
    starts = [lead.computed, *(max(sequence.computed, fork) for sequence in request.live[1:])]
    whole = [
        Chunk(request, each, start, lead.length) for each, start in zip(request.live, starts, strict=True)
    ]
    last = prompt.cut_before(lead.length - 1)
    if len(starts) * lead.length - sum(starts) <= room or (may_exceed and min(starts) == last):
        return whole

    chunks: list[Chunk] = []
    for chunk in whole:
        stop = prompt.cut_before(min(last, chunk.start + room))
        if stop == chunk.start and stop < last and may_exceed and not chunks:
            stop = prompt.cut_after(stop + 1)
        if stop > chunk.start:
            chunks.append(chunk._replace(stop=stop))
            room -= stop - chunk.start
        if stop < last or room <= 0:
            break
    return chunks


def split(chunk: Chunk, offsets: Collection[int]) -> list[Chunk]:
    """The chunk in pieces that end at those of the offsets that it spans."""
    inside = sorted(offset for offset in offsets if chunk.start < offset < chunk.stop)
    bounds = pairwise([chunk.start, *inside, chunk.stop])
    return [chunk._replace(start=start, stop=stop) for start, stop in bounds]
