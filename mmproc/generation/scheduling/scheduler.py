"""Decides which tokens each step computes, and where their state goes. No tensors."""

from __future__ import annotations

from collections import deque

from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.decoding.sequence import TokenSequence
from mmproc.generation.scheduling.capacity import Capacity
from mmproc.generation.scheduling.pages import PagePool
from mmproc.generation.scheduling.plan import Chunk, StateMove, StepPlan, fork_offset, next_chunks, split
from mmproc.generation.scheduling.stores import PageStore, StateStore, Store, span_ends


class Scheduler:
    """First come, first served. When pages run out, the newest request gives up its own and starts again.

    A page is published when it is planned, not when it is computed. Each layer writes the whole step's KV
    before it attends, so a request can read a prefix that an earlier one computes in the same step. Likewise
    a sequence's `computed` counts the tokens that are planned.

    Of a request's several answers or beams, the first, its *lead*, computes the prompt up to the *fork*.
    There the others take a share in its pages.

    A draft is the exception: it takes only pages that are available, and a token of it counts as computed,
    and can be published, only once it is accepted. Recurrent state could not take one back, and gets none.
    """

    def __init__(self, capacity: Capacity) -> None:
        size = capacity.page_size
        self.pool = PagePool(capacity.num_pages, size)
        self._full = PageStore(self.pool)
        self._states = StateStore(PagePool(capacity.num_states, size)) if capacity.num_states else None
        self.stores: list[Store] = [self._states] if self._states else []  # the likeliest to miss come first
        if capacity.window:
            self.stores.append(PageStore(PagePool(capacity.num_window_pages, size), capacity.window))
        self.stores.append(self._full)
        self._page_stores = [store for store in self.stores if isinstance(store, PageStore)]
        self.waiting: deque[EngineRequest] = deque()
        self.running: list[EngineRequest] = []
        self.preemptions = 0

    @property
    def idle(self) -> bool:
        return not self.waiting and not self.running

    def add(self, request: EngineRequest) -> None:
        """Queue a request, which starts from nothing even if another scheduler has worked on it."""
        self._forget_pages(request.live)
        self.waiting.append(request)

    def plan(self, max_tokens: int, max_seqs: int) -> StepPlan:
        """Fill a step with running requests and then waiting ones, in order, until one does not fit.

        The first request always gets in, even if it has more sequences than the limits allow.
        """
        plan, preemptions_before = StepPlan(), self.preemptions
        num_seqs = 0
        while plan.num_tokens < max_tokens:
            is_running = len(plan.ready) < len(self.running)
            if is_running:
                request = self.running[len(plan.ready)]
            elif self.waiting and self.preemptions == preemptions_before:  # no newcomer while pages are short
                request = self.waiting[0]
            else:
                break
            fits = num_seqs + request.width <= max_seqs and plan.num_tokens + request.width <= max_tokens
            if plan.ready and not fits:
                break
            if not is_running:
                self._reuse_prefix(request)
            only_decodes = plan.num_tokens <= num_seqs
            chunks = self._chunks(request, max_tokens - plan.num_tokens, may_exceed=only_decodes)
            has_room = self._make_room(request, chunks) if is_running else self._admit(request, chunks, plan)
            if not has_room:
                break
            for chunk in chunks:
                self._claim(chunk, plan)
            if request.live[-1].computed < request.live[-1].length:
                break
            plan.ready.append(request)
            num_seqs += request.width
        return plan

    def add_drafts(self, plan: StepPlan, drafts: dict[EngineRequest, list[int]]) -> None:
        """Add as much of each draft as there are pages for. Its request is ready, and has one sequence."""
        for request, draft in drafts.items():
            (sequence,) = request.live
            if draft := draft[: min(store.draft_room(sequence) for store in self._page_stores)]:
                plan.drafts[request] = draft
                for store in self._page_stores:
                    store.claim_draft(sequence, len(draft))

    def accept(self, request: EngineRequest, token_id: int) -> bool:
        """Keep the next token of a request's draft, if it is the one that the request has just been given."""
        sequence = request.live[0]
        has_pages = sequence.computed > 0  # or the request has ended, or is to start again
        if not has_pages or sequence.token_ids[-1] != token_id:
            return False
        sequence.computed += 1
        if request.reuses_pages:
            for store in self._page_stores:
                store.publish_accepted(sequence)
        return True

    def drop_drafts(self, plan: StepPlan) -> None:
        """Forget what was not accepted of a step's drafts."""
        for request in plan.drafts:
            for store in self._page_stores:
                store.release_draft(request.live[0])

    def plan_ahead(self, plan: StepPlan, max_seqs: int) -> StepPlan | None:
        """The step after one that only decodes, if it will only decode too, and there are pages for it.

        Its tokens are not chosen yet. So each is planned as a draft, whose id the runner fills in.
        """
        only_decodes = not plan.drafts and all(
            request.width == 1
            and request.chooses_tokens
            and start >= request.prompt.length
            and stop == start + 1
            for request, _, start, stop in plan.chunks
        )
        may_admit = bool(self.waiting) and len(self.running) < max_seqs
        if not only_decodes or may_admit or len(plan.ready) < len(self.running):
            return None
        going_on = [request for request in plan.ready if not _is_at_last_token(request.live[0])]
        new_pages = sum(request.live[0].computed % self.pool.page_size == 0 for request in going_on)
        if not going_on or any(new_pages > store.pool.available for store in self._page_stores):
            return None
        ahead = StepPlan()
        self.add_drafts(ahead, {request: [0] for request in going_on})
        states = (request.live[0].state for request in going_on)
        ahead.state_moves = [StateMove(state, state) for state in states if state is not None]
        return ahead

    def take_up(self, ahead: StepPlan) -> StepPlan:
        """The step that was launched ahead, less the requests that have ended or lost their pages since."""
        plan, rows = StepPlan(), []
        for row, request in enumerate(ahead.drafts):
            sequence = request.live[0]
            if sequence.computed and self.accept(request, sequence.token_ids[-1]):
                plan.chunks.append(Chunk(request, sequence, sequence.computed - 1, sequence.computed))
                plan.ready.append(request)
                rows.append(row)
        plan.rows_ahead, plan.num_tokens = rows, len(rows)
        return plan

    def commit(self, plan: StepPlan) -> None:
        """After a step that finished."""
        for store in self.stores:
            store.release_spent(plan)

    def roll_back(self, plan: StepPlan) -> None:
        """After a step that did not finish: trust none of its pages, and start every request again."""
        for pool, page in plan.published:
            pool.withdraw(page)
        self.commit(plan)
        while self.running:
            self._preempt()

    def withdraw_pages(self, request: EngineRequest) -> None:
        """Let no later request reuse this one's pages."""
        for store in self.stores:
            for sequence in request.live:
                store.withdraw(sequence)

    def restart(self, request: EngineRequest) -> None:
        """Put a request first in the queue, without its pages."""
        self.remove(request)
        self.waiting.appendleft(request)

    def restart_without_reuse(self, request: EngineRequest) -> None:
        """The same, and have it compute all its tokens itself."""
        self.restart(request)
        request.reuses_pages = False
        request.cached_tokens = 0

    def replace(self, before: list[TokenSequence], after: list[TokenSequence]) -> None:
        """Follow a request whose sequences have forked or finished."""
        for sequence in set(after).difference(before):
            for store in self.stores:
                store.pool.retain(store.held(sequence))
        self._release([sequence for sequence in before if sequence not in after])

    def remove(self, request: EngineRequest) -> None:
        """Forget a running or waiting request, and release its pages."""
        if request in self.running:
            self.running.remove(request)
        else:
            self.waiting.remove(request)
        self._release(request.live)

    def _fork_offset(self, request: EngineRequest) -> int:
        return fork_offset(request.prompt, self.pool.page_size) if len(request.live) > 1 else 0

    def _reuse_prefix(self, request: EngineRequest) -> None:
        """Start a waiting request at the last offset for which every store has what it needs."""
        if not request.reuses_pages:
            return
        lead = request.live[0]
        # The last token is always computed: its logits are needed.
        limit = self._fork_offset(request) if len(request.live) > 1 else lead.length - 1
        for offset in reversed(self._offsets_to_resume(lead, limit)):
            if all(store.find(lead, offset) is not None for store in self.stores):
                self._start_at(lead, offset, [store.find(lead, offset) or [] for store in self.stores])
                self._fork_if_due(request)
                return

    def _offsets_to_resume(self, sequence: TokenSequence, limit: int) -> list[int]:
        """In order, the ends of the published pages that start the sequence, and of their two-way spans."""
        size, prompt, end = self.pool.page_size, sequence.prompt, 0
        while end + size <= limit and self.pool.find(self._full.key(sequence, end + size)) is not None:
            end += size
        page_ends = [offset for offset in range(size, end + 1, size) if offset == prompt.cut_before(offset)]
        return sorted({*page_ends, *span_ends(prompt, 0, min(end + size, limit))})

    def _chunks(self, request: EngineRequest, room: int, may_exceed: bool) -> list[Chunk]:
        """The request's part of a step. A chunk ends wherever the state after it is needed."""
        lead = request.live[0]
        if request.width == 1 and lead.computed == lead.length - 1:  # the common case, and always planned
            return [Chunk(request, lead, lead.computed, lead.length)]
        fork = self._fork_offset(request)
        chunks = next_chunks(request, fork, room, may_exceed)
        if not chunks or lead.computed >= request.prompt.length or chunks[0].sequence is not lead:
            return chunks
        snapshots = self._states.snapshots(request.prompt) if self._states and request.reuses_pages else ()
        chunks[:1] = split(chunks[0], {fork, *snapshots})
        if lead.computed < fork and fork % self.pool.page_size:  # the others copy a page: it must be filled
            return [chunk for chunk in chunks if chunk.stop <= fork]
        return chunks

    def _admit(self, request: EngineRequest, chunks: list[Chunk], plan: StepPlan) -> bool:
        """Move the next waiting request to the running ones, if there is room for all its tokens."""
        lead = request.live[0]
        if not chunks or not self._has_room(request, chunks) or self._would_copy_unfilled_page(lead, plan):
            self._release(request.live)
            return False
        if request.cached_tokens is None:
            request.cached_tokens = lead.computed
        self.running.append(self.waiting.popleft())
        return True

    def _has_room(self, request: EngineRequest, chunks: list[Chunk]) -> bool:
        """Full layers need pages for all its tokens, and the other stores only for this step's."""
        num_tokens = request.width * request.live[0].length
        everything = next_chunks(request, self._fork_offset(request), num_tokens, may_exceed=False)
        for store in self.stores:
            needed = store.needs(everything if store is self._full else chunks)
            if store is not self._states:
                needed += len(self.running)  # a page for each of the others to grow into
            if needed > store.pool.available:
                return False
        return True

    def _would_copy_unfilled_page(self, sequence: TokenSequence, plan: StepPlan) -> bool:
        if sequence.computed % self.pool.page_size == 0:
            return False
        return any((store.pool, store.held(sequence)[-1]) in plan.published for store in self.stores)

    def _make_room(self, request: EngineRequest, chunks: list[Chunk]) -> bool:
        """Preempt until a running request's chunks fit. False if it had to give way itself."""
        for store in self.stores:
            while store.needs(chunks) > store.pool.available:
                if self._preempt() is request:
                    return False
        return True

    def _claim(self, chunk: Chunk, plan: StepPlan) -> None:
        for store in self.stores:
            store.claim(chunk, plan)
        chunk.sequence.computed = chunk.stop
        plan.chunks.append(chunk)
        plan.num_tokens += chunk.stop - chunk.start
        self._fork_if_due(chunk.request)

    def _fork_if_due(self, request: EngineRequest) -> None:
        """Once a request's first sequence has reached the fork, let the others share what it holds."""
        lead = request.live[0]
        if request.live[-1].computed == 0 and lead.computed == self._fork_offset(request):
            for sequence in request.live[1:]:
                self._start_at(sequence, lead.computed, [store.held(lead) for store in self.stores])

    def _start_at(self, sequence: TokenSequence, offset: int, pages_by_store: list[list[int]]) -> None:
        for store, pages in zip(self.stores, pages_by_store, strict=True):
            store.assign(sequence, pages, offset)
            store.pool.retain(store.held(sequence))
        sequence.computed = offset

    def _preempt(self) -> EngineRequest:
        """Send the newest running request back to the head of the queue, without its pages."""
        request = self.running.pop()
        self._release(request.live)
        request.features.clear()
        self.waiting.appendleft(request)
        self.preemptions += 1
        return request

    def _release(self, sequences: list[TokenSequence]) -> None:
        for store in self.stores:
            for sequence in sequences:
                store.pool.release(store.held(sequence))
        self._forget_pages(sequences)

    def _forget_pages(self, sequences: list[TokenSequence]) -> None:
        for sequence in sequences:
            for store in self.stores:
                store.assign(sequence, [], 0)
            sequence.computed = 0


def _is_at_last_token(sequence: TokenSequence) -> bool:
    return len(sequence.token_ids) + 1 >= sequence.settings.max_new_tokens


FEWEST_TOKENS = 16
"""A smaller step would save no memory."""

_FIRST_INTERVAL = 16
_LONGEST_INTERVAL = 1024


class StepBudget:
    """Limits that halve when a step fails, and double again after a run of good steps.

    Each failure doubles the length of that run, so that a size which never fits is tried less and less often.
    """

    def __init__(self, max_tokens: int, max_seqs: int) -> None:
        self._full_tokens = max_tokens
        self._full_seqs = max_seqs
        self.reset()

    def reset(self) -> None:
        """Go back to the full limits."""
        self.max_tokens = self._full_tokens
        self.max_seqs = self._full_seqs
        self._interval = _FIRST_INTERVAL
        self._good_steps = 0

    def halve_tokens(self, failed_tokens: int) -> None:
        """After a step of this many tokens ran out of memory."""
        self.max_tokens = min(self.max_tokens, max(failed_tokens // 2, FEWEST_TOKENS))

    def halve_sequences(self, failed_seqs: int) -> None:
        """After a step of this many sequences failed, for any reason."""
        self.max_seqs = max(failed_seqs // 2, 1)
        self._interval = min(2 * self._interval, _LONGEST_INTERVAL)
        self._good_steps = 0

    def record_success(self) -> None:
        self._good_steps += 1
        if self._good_steps % self._interval == 0:
            self.max_tokens = min(2 * self.max_tokens, self._full_tokens)
            self.max_seqs = min(2 * self.max_seqs, self._full_seqs)
