"""What a sequence holds for each kind of layer: pages of KV, or a slot of recurrent state. No tensors.

An *offset* is a number of tokens from the start of a sequence.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from hashlib import blake2b

from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.sequence import TokenSequence
from mmproc.generation.scheduling.pages import PagePool
from mmproc.generation.scheduling.plan import Chunk, StateMove, StepPlan

_DROPPED = -1  # stands for a page that the window has passed


class Store(ABC):
    """The pool of one kind of layer, and the rules by which sequences use it."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool

    @abstractmethod
    def held(self, sequence: TokenSequence) -> list[int]:
        """The pool's pages that the sequence is a user of."""

    @abstractmethod
    def find(self, sequence: TokenSequence, offset: int) -> list[int] | None:
        """The published pages from which the sequence could go on at this offset, if all are there."""

    @abstractmethod
    def assign(self, sequence: TokenSequence, pages: list[int], offset: int) -> None:
        """Have the sequence hold those of the pages that it needs from this offset on. It counts no users."""

    @abstractmethod
    def needs(self, chunks: list[Chunk]) -> int:
        """At most how many of the pool's available pages `claim` takes for one request's chunks."""

    @abstractmethod
    def claim(self, chunk: Chunk, plan: StepPlan) -> None:
        """Give the chunk somewhere to write, and publish what others could reuse."""

    @abstractmethod
    def release_spent(self, plan: StepPlan) -> None:
        """Once a step is over: give up what it read and no later step will."""

    def withdraw(self, sequence: TokenSequence) -> None:
        """Let nobody find what was computed for this sequence's tokens."""
        for page in [*self.held(sequence), *map(self.pool.find, sequence.page_keys)]:
            if page is not None:
                self.pool.withdraw(page)

    def key(self, sequence: TokenSequence, offset: int) -> bytes:
        """A digest of all that comes before this offset."""
        keys, size = sequence.page_keys, self.pool.page_size

        def digest(index: int, stop: int) -> bytes:
            rows = sequence.prompt.rows(sequence.token_ids, index * size, stop)
            previous = keys[index - 1] if index else b""
            return blake2b(previous + rows.tobytes(), digest_size=16).digest()

        whole_pages, rest = divmod(offset, size)
        for index in range(len(keys), whole_pages):
            keys.append(digest(index, (index + 1) * size))
        return digest(whole_pages, offset) if rest else keys[whole_pages - 1]

    def _publish(self, page: int, sequence: TokenSequence, offset: int, plan: StepPlan) -> None:
        if self.pool.publish(page, self.key(sequence, offset)):
            plan.published.add((self.pool, page))


class PageStore(Store):
    """Keys and values. With a `window`, a sequence keeps only the pages that its next token attends to.

    A page is published when it is full. The one in which a two-way span ends is also published for that
    offset, so that another question about the same image starts from a copy of it.
    """

    def __init__(self, pool: PagePool, window: int | None = None) -> None:
        super().__init__(pool)
        self.window = window

    def held(self, sequence: TokenSequence) -> list[int]:
        return [page for page in self._table(sequence) if page != _DROPPED]

    def find(self, sequence: TokenSequence, offset: int) -> list[int] | None:
        pages = []
        for index in range(self._first_page(offset), self.pool.pages_for(offset)):
            page = self.pool.find(self.key(sequence, min((index + 1) * self.pool.page_size, offset)))
            if page is None:
                return None
            pages.append(page)
        return pages

    def assign(self, sequence: TokenSequence, pages: list[int], offset: int) -> None:
        first = self._first_page(offset)
        in_view = self.pool.pages_for(offset) - first
        self._table(sequence)[:] = [_DROPPED] * first + pages[len(pages) - in_view :]

    def needs(self, chunks: list[Chunk]) -> int:
        pool, count, shared = self.pool, 0, []
        for _, sequence, start, stop in chunks:
            count += pool.pages_for(stop) - pool.pages_for(start)
            table = self._table(sequence)
            if start % pool.page_size and table and pool.users[table[-1]] > 1:
                shared.append(table[-1])
        if not shared:
            return count
        given_up = [page for page, writers in Counter(shared).items() if writers == pool.users[page]]
        return count + len(shared) - len(given_up)

    def claim(self, chunk: Chunk, plan: StepPlan) -> None:
        request, sequence, start, stop = chunk
        pool, table, size = self.pool, self._table(sequence), self.pool.page_size
        if start % size and not pool.is_writable(table[-1]):
            shared = table.pop()
            pool.release([shared])  # first, since a full pool has only this page to give
            table.append(pool.allocate())
            (plan.window_copies if self.window else plan.copies).append((shared, table[-1]))
        while len(table) * size < stop:
            table.append(pool.allocate())
        if not request.reuses_pages:
            return
        page_ends = range((start // size + 1) * size, stop + 1, size)
        for offset in (*page_ends, *span_ends(request.prompt, start, stop)):
            self._publish(table[(offset - 1) // size], sequence, offset, plan)

    def release_spent(self, plan: StepPlan) -> None:
        if self.window is not None:
            for chunk in plan.chunks:
                self._release_passed(chunk.sequence, chunk.stop)

    def draft_room(self, sequence: TokenSequence) -> int:
        """How many tokens past its planned ones the sequence could be given pages for."""
        return (len(self._table(sequence)) + self.pool.available) * self.pool.page_size - sequence.computed

    def claim_draft(self, sequence: TokenSequence, length: int) -> None:
        """Pages for a draft. Nothing is published, and the page that it starts in is the sequence's own."""
        table = self._table(sequence)
        while len(table) * self.pool.page_size < sequence.computed + length:
            table.append(self.pool.allocate())

    def publish_accepted(self, sequence: TokenSequence) -> None:
        """Publish the page that an accepted token of a draft has just filled, if it has."""
        pages, rest = divmod(sequence.computed, self.pool.page_size)
        if not rest:
            self.pool.publish(self._table(sequence)[pages - 1], self.key(sequence, sequence.computed))

    def release_draft(self, sequence: TokenSequence) -> None:
        """Give up the pages of a draft's rejected tokens, and those that the accepted ones have passed."""
        table, kept = self._table(sequence), self.pool.pages_for(sequence.computed)
        self.pool.release(table[kept:])
        del table[kept:]
        self._release_passed(sequence, sequence.computed)

    def _release_passed(self, sequence: TokenSequence, offset: int) -> None:
        table, first = self._table(sequence), self._first_page(offset)
        if first and table[first - 1] != _DROPPED:
            self.pool.release([page for page in table[:first] if page != _DROPPED])
            table[:first] = [_DROPPED] * first

    def _table(self, sequence: TokenSequence) -> list[int]:
        return sequence.window_pages if self.window else sequence.pages

    def _first_page(self, offset: int) -> int:
        return first_page(offset, self.window, self.pool.page_size)


class StateStore(Store):
    """Recurrent and convolution state. Each of the pool's pages is a slot for one sequence's.

    A state sums up all the tokens before it, so a prefix can be reused only where a *snapshot* was kept: a
    slot that is published, and from then on only read.
    """

    def held(self, sequence: TokenSequence) -> list[int]:
        return [] if sequence.state is None else [sequence.state]

    def find(self, sequence: TokenSequence, offset: int) -> list[int] | None:
        slot = self.pool.find(self.key(sequence, offset))
        return None if slot is None else [slot]

    def assign(self, sequence: TokenSequence, pages: list[int], offset: int) -> None:
        sequence.state = pages[0] if pages else None

    def needs(self, chunks: list[Chunk]) -> int:
        in_place = [c for c in chunks if c.start == c.sequence.computed and self._is_writable(c.sequence)]
        return len(chunks) - len(in_place)

    def claim(self, chunk: Chunk, plan: StepPlan) -> None:
        request, sequence, _, stop = chunk
        source = sequence.state
        if not self._is_writable(sequence):
            sequence.state = self.pool.allocate()
        assert sequence.state is not None
        plan.state_moves.append(StateMove(source, sequence.state))
        if request.reuses_pages and stop < request.prompt.length and stop in self.snapshots(request.prompt):
            self._publish(sequence.state, sequence, stop, plan)

    def release_spent(self, plan: StepPlan) -> None:
        moves = plan.state_moves
        self.pool.release([source for source, target in moves if source is not None and source != target])

    def snapshots(self, prompt: PromptTable) -> set[int]:
        """Where other prompts are likely to part from this one: around its items, and at its end."""
        offsets, size = [prompt.length - 1], self.pool.page_size
        if spans := [span for item in prompt.items for span in item.spans]:
            offsets += [spans[0].offset, spans[-1].offset + spans[-1].length]
        page_starts = {offset // size * size for offset in offsets}
        return {offset for offset in page_starts if offset == prompt.cut_before(offset)}

    def _is_writable(self, sequence: TokenSequence) -> bool:
        return sequence.state is not None and self.pool.is_writable(sequence.state)


def first_page(offset: int, window: int | None, page_size: int) -> int:
    """The index of the first page that the token after this offset attends to."""
    return max(offset + 1 - window, 0) // page_size if window else 0


def span_ends(prompt: PromptTable, start: int, stop: int) -> list[int]:
    """The offsets after `start`, up to `stop`, at which a two-way span ends."""
    return [offset + length for offset, length in prompt.two_way_spans if start < offset + length <= stop]
