"""The scheduler and the pools, with no model and no torch."""

import copy
import random
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

from mmproc.errors import ContextLengthError
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.scheduling.capacity import Capacity
from mmproc.generation.scheduling.pages import PagePool
from mmproc.generation.scheduling.scheduler import Scheduler, StepBudget
from mmproc.inputs import ModelInputs, Span
from tests.generation.audit import audit

PAGE = 4


class FakeSequence:
    def __init__(self, prompt):
        self.prompt, self.token_ids = prompt, []
        self.pages, self.window_pages, self.state, self.page_keys, self.computed = [], [], None, [], 0

    @property
    def length(self):
        return self.prompt.length + len(self.token_ids)

    def seen_by(self, place, draft=()):
        """The ids that this token's state depends on: up to it, or to the end of its two-way span."""
        ids = (*self.prompt.token_ids.tolist(), *self.token_ids, *draft)
        ends = [start + length for start, length in self.prompt.two_way_spans if 0 <= place - start < length]
        return place, ids[: max([place + 1, *ends])]

    def fork(self):
        return copy.deepcopy(self, {id(self.prompt): self.prompt})


class FakeRequest:
    def __init__(self, ids, new_tokens=1, width=1, beams=False, reuses_pages=True, span=None, two_way=False):
        ids = [9 if span and 0 <= place - span.offset < span.length else id_ for place, id_ in enumerate(ids)]
        positions = np.tile(np.arange(len(ids)), (3, 1))
        items = (SimpleNamespace(key=str(span), spans=(span,), is_picture=True),) if span else ()
        inputs = ModelInputs("fake", np.array(ids), np.zeros(len(ids), np.int64), positions, items)
        self.prompt = PromptTable(inputs, (), vocab_size=100, two_way=two_way)
        self.live = [FakeSequence(self.prompt) for _ in range(1 if beams else width)]
        self.new_tokens, self.width, self.beams = new_tokens, width, beams
        self.reuses_pages, self.cached_tokens, self.features = reuses_pages, None, {}


class FakeEngine:
    """A token's "KV" and "state" are all the ids that it has seen, so a wrong or stale read shows."""

    def __init__(self, num_pages, seed=0, **pools):
        self.capacity = Capacity(PAGE, num_pages, **pools)
        self.scheduler = Scheduler(self.capacity)
        self.kv = defaultdict(lambda: [None] * PAGE)
        self.window_kv = defaultdict(lambda: [None] * PAGE)
        self.states = {}
        self.random = random.Random(seed)
        self.finished, self.copies = [], 0
        self.drafts, self.accepted = False, 0

    def step(self, max_tokens=100, max_seqs=100, fails=False):
        plan = self.scheduler.plan(max_tokens, max_seqs)
        requests = {chunk.request for chunk in plan.chunks}
        if len(requests) > 1:
            assert sum(request.width for request in requests) <= max_seqs
            assert plan.num_tokens <= max_tokens or any(request.prompt.two_way_spans for request in requests)
        if self.drafts:
            self._add_drafts(plan)
        if fails:
            self.scheduler.roll_back(plan)
        else:
            self._run(plan)
            self.scheduler.commit(plan)
            for request in plan.ready:
                self._advance(request)
                for token_id in plan.drafts.get(request, ()):
                    if not self.scheduler.accept(request, token_id):
                        break
                    self._advance(request)
                    self.accepted += 1
            self.scheduler.drop_drafts(plan)
        audit(self.scheduler)
        return plan

    def _add_drafts(self, plan):
        decoding = [each for each in plan.ready if each.width == 1 and each.live[0].token_ids]
        drafts = {each: self.random.choices([0, 1], k=self.random.randrange(7)) for each in decoding}
        self.scheduler.add_drafts(plan, drafts)

    def _run(self, plan):
        self.copies += len(plan.copies)
        for _, sequence, start, stop in plan.chunks:
            for offset, length in sequence.prompt.two_way_spans:
                assert not offset < start < offset + length and not offset < stop < offset + length
        self._attend(plan, self.kv, plan.copies, "pages", window=10**6)
        if self.capacity.window:
            self._attend(plan, self.window_kv, plan.window_copies, "window_pages", self.capacity.window)
        if self.capacity.num_states:
            for (_, sequence, start, stop), (source, target) in zip(
                plan.chunks, plan.state_moves, strict=True
            ):
                assert self.states.get(source) == (sequence.seen_by(start - 1) if start else None)
                self.states[target] = sequence.seen_by(stop - 1)

    def _attend(self, plan, kv, copies, table, window):
        kv.update({target: kv[source].copy() for source, target in copies})
        chunks = plan.chunks + plan.draft_chunks()
        for request, sequence, start, stop in chunks:
            for place in range(start, stop):
                seen = sequence.seen_by(place, plan.drafts.get(request, ()))
                kv[getattr(sequence, table)[place // PAGE]][place % PAGE] = seen
        for request, sequence, start, stop in chunks:
            for place in range(max(start + 1 - window, 0), stop):
                seen = sequence.seen_by(place, plan.drafts.get(request, ()))
                assert kv[getattr(sequence, table)[place // PAGE]][place % PAGE] == seen

    def _advance(self, request):
        before = request.live
        assert all(sequence.computed == sequence.length for sequence in before)
        if request.beams and request.width > 1:
            request.live = [self.random.choice(before).fork() for _ in range(request.width)]
        for sequence in request.live:
            sequence.token_ids.append(self.random.randrange(2))
        if len(request.live[0].token_ids) == request.new_tokens:
            request.live = before
            self.scheduler.remove(request)
            self.finished.append(request)
        else:
            self.scheduler.replace(before, request.live)

    def finish(self):
        for _ in range(2000):
            self.step(max_tokens=10)
            if self.scheduler.idle:
                return
        pytest.fail("the requests never finish")


POOLS = {
    "full": {},
    "windowed": {"window": 6, "num_window_pages": 19},
    "recurrent": {"num_states": 10},
    "both": {"window": 9, "num_window_pages": 20, "num_states": 10},
}


@pytest.mark.parametrize("two_way", [False, True])
@pytest.mark.parametrize("pools", POOLS)
@pytest.mark.parametrize("seed", range(3))
def test_churn_reads_the_right_state_and_loses_no_page(seed, pools, two_way):
    engine, rng = FakeEngine(num_pages=20, seed=seed, **POOLS[pools]), random.Random(seed)
    engine.drafts = seed > 0 and not engine.capacity.num_states
    scheduler, added, aborted = engine.scheduler, [], []
    for _ in range(400):
        if rng.random() < 0.2:
            ids = [7] * rng.randrange(16) + [rng.randrange(2) for _ in range(rng.randrange(1, 9))]
            span = rng.choice([None, Span(1, 5), Span(3, 9)])
            span = span if span and sum(span) <= len(ids) else None
            width = rng.choice([1, 1, 2, 3])
            request = FakeRequest(ids, 0, width, rng.random() < 0.5, rng.random() < 0.8, span, two_way)
            try:
                room = engine.capacity.max_new_tokens(request.prompt, width, step_tokens=10)
            except ContextLengthError:
                continue
            request.new_tokens = min(rng.randrange(1, 25), room)
            added.append(request)
            scheduler.add(request)
        if rng.random() < 0.03 and not scheduler.idle:
            aborted.append(rng.choice([*scheduler.running, *scheduler.waiting]))
            scheduler.remove(aborted[-1])
        engine.step(rng.choice([2, 7, 10]), rng.choice([1, 4, 100]), fails=rng.random() < 0.02)
    engine.finish()
    assert set(engine.finished) == set(added) - set(aborted)
    assert all(store.pool.available == store.pool.num_pages for store in scheduler.stores)
    assert scheduler.preemptions and engine.copies and any(request.cached_tokens for request in added)
    assert bool(engine.accepted) == engine.drafts


def test_a_sequence_far_longer_than_the_window_pool_runs():
    engine = FakeEngine(num_pages=100, window=8, num_window_pages=8)
    request = FakeRequest([1] * 200, new_tokens=200)
    assert engine.capacity.max_new_tokens(request.prompt, 1, step_tokens=10) == 200
    engine.scheduler.add(request)
    engine.finish()
    assert engine.finished == [request] and not engine.scheduler.preemptions


def test_questions_about_a_two_way_image_start_at_its_very_end():
    engine = FakeEngine(num_pages=32, window=6, num_window_pages=32)
    requests = [FakeRequest([7] * 14 + [n] * 5, span=Span(1, 13), two_way=True) for n in range(3)]
    for request in requests:
        engine.scheduler.add(request)
    assert [engine.step().num_tokens for _ in range(2)] == [19, 5 + 5]
    assert [request.cached_tokens for request in requests] == [0, 14, 14]


def test_recurrent_state_is_reused_before_an_image_after_it_and_at_the_prompts_end():
    engine, image = FakeEngine(num_pages=64, num_states=20), Span(5, 9)
    first = [7] * 14 + [1] * 8
    prompts = [(first, image), ([7] * 14 + [2] * 8, image), ([7] * 20, Span(5, 12)), (first, image)]
    requests = [FakeRequest(ids, span=span) for ids, span in prompts]
    for request in requests:
        engine.scheduler.add(request)
    assert len(engine.step().ready) == 4
    assert [request.cached_tokens for request in requests] == [0, 12, 4, 20]


def test_a_long_prompt_runs_in_chunks_and_gets_a_token_only_at_its_end():
    engine = FakeEngine(num_pages=8)
    engine.scheduler.add(FakeRequest(range(12)))
    plans = [engine.step(max_tokens=5) for _ in range(3)]
    assert [(plan.num_tokens, len(plan.ready)) for plan in plans] == [(5, 0), (5, 0), (2, 1)]


def test_a_prefix_is_reused_in_whole_pages_within_the_step_that_computes_it():
    engine = FakeEngine(num_pages=16)
    requests = [FakeRequest(ids) for ids in (range(12), [*range(11), 99], range(12), [99, *range(1, 12)])]
    for request in requests:
        engine.scheduler.add(request)
    assert engine.step().num_tokens == 12 + 4 + 4 + 12
    assert [request.cached_tokens for request in requests] == [0, 8, 8, 0]


def test_the_newest_request_gives_way_when_pages_run_out():
    engine = FakeEngine(num_pages=5)
    old, new = FakeRequest([1] * 4, new_tokens=12), FakeRequest([2] * 4, new_tokens=12)
    engine.scheduler.add(old)
    engine.scheduler.add(new)
    for _ in range(6):
        engine.step()
    assert (engine.scheduler.running, list(engine.scheduler.waiting)) == ([old], [new])
    engine.finish()
    assert engine.finished == [old, new]


def test_the_pool_evicts_the_end_of_a_prefix_before_its_start():
    pool = PagePool(3, PAGE)
    start, end = pool.allocate(), pool.allocate()
    assert pool.publish(start, b"start") and pool.publish(end, b"end")
    assert not pool.publish(end, b"start")
    pool.release([start, end])
    assert pool.allocate() not in (start, end)
    assert pool.allocate() == end
    assert (pool.find(b"start"), pool.find(b"end"), pool.available) == (start, None, 1)


def test_a_halved_budget_grows_back_and_no_further():
    budget = StepBudget(max_tokens=100, max_seqs=8)
    budget.halve_tokens(60)
    budget.halve_sequences(6)
    sizes = []
    for _ in range(200):
        sizes.append((budget.max_tokens, budget.max_seqs))
        budget.record_success()
    assert list(dict.fromkeys(sizes)) == [(30, 3), (60, 6), (100, 8)]


def test_scheduling_and_the_back_ends_interface_need_no_torch():
    modules = "mmproc.generation.scheduling.scheduler, mmproc.generation.dispatch"
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules['torch'] = None; import {modules}"], check=True
    )
