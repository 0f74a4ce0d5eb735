"""Scheduling, reuse, and what happens when things go wrong."""

import gc
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from mmproc import Engine, GenerationConfig
from mmproc.errors import ContextLengthError, GenerationError, OptionError, RequestError, SourceError
from mmproc.generation.backend import ModelBackend
from mmproc.generation.events import StepOutput
from mmproc.inputs import Span
from mmproc.protocols.results import GenerationResult
from tests.generation.audit import audit
from tests.generation.support import (
    QWEN,
    all_tokens,
    answer,
    assert_idle,
    chat,
    finish,
    image,
    new_engine,
    processor,
    prompts,
    shared_engine,
)

SHORT = GenerationConfig(max_new_tokens=8, ignore_eos=True)
LONG = SHORT.update(max_new_tokens=500)


def watch(engine, fault=lambda input_ids: None):
    """Record each step's token count, and let `fault` raise in the middle of the decoder."""
    sizes, adapter, current = [], engine._backend.adapter, []
    adapter.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: current.append(args[0]))

    def between_layers(*_):
        sizes.append(len(current[-1]))
        fault(current[-1])

    adapter.decoder.layers[0].register_forward_hook(between_layers)
    return sizes


def test_requests_that_arrive_together_share_the_tower_and_the_prefix():
    engine = new_engine()
    sizes = watch(engine)
    inputs = [engine.processor(chat(image(seed, 300, 300), f"{n}?")) for n in range(3) for seed in (0, 1)]
    for each in inputs:
        engine.add_request(each, SHORT)
    results = list(finish(engine).values())
    assert engine.info.items_encoded == 2
    assert all(result.usage.cached_tokens >= 64 for result in results[2:])
    assert sizes == [sum(r.usage.prompt_tokens - r.usage.cached_tokens for r in results)] + [6] * 7


def test_beams_compute_the_prompt_once_without_the_prefix_cache():
    engine, inputs = new_engine(prefix_cache=False), prompts(QWEN)[3]
    sizes = watch(engine)
    answer(engine, inputs, num_beams=4, max_new_tokens=5, ignore_eos=True)
    assert sizes == [len(inputs), 4, 4, 4, 4]


def test_the_vision_cache_is_bounded_in_bytes():
    first, second = (shared_engine().processor(chat(image(seed), "?")) for seed in (0, 1))
    one_item = first.items[0].num_tokens * 64 * 4
    for size, expected in ((0, 4), (one_item, 3), (2 * one_item, 2)):
        engine = new_engine(prefix_cache=False, vision_cache_bytes=size, max_step_tokens=7)
        for inputs in (first, first, second, first):
            answer(engine, inputs, max_new_tokens=1)
        assert engine.info.items_encoded == expected


@pytest.mark.parametrize("seed", range(4))
def test_churn_loses_no_page_and_changes_no_answer(seed):
    rng = random.Random(seed)
    configs = [
        SHORT.update(max_new_tokens=30),
        SHORT.update(max_new_tokens=18, num_beams=3),
        SHORT.update(num_beams=4, num_beam_groups=2, diversity_rate=1),
        GenerationConfig(max_new_tokens=20, do_sample=True, seed=1, num_return_sequences=3, stop="e"),
    ]
    engine = new_engine(kv_cache_tokens=288, max_step_tokens=rng.choice([3, 19, 500]), prefix_cache=seed != 1)
    asked, results, aborted = {}, {}, set()
    for _ in range(150):
        if rng.random() < 0.2:
            request = rng.choice(prompts(QWEN)), rng.choice(configs)
            asked[engine.add_request(*request)] = request
        if rng.random() < 0.07 and (unfinished := [name for name in asked if name not in results]):
            aborted.add(victim := rng.choice(unfinished))
            engine.abort(victim)
        results |= {output.request_id: output.result for output in engine.step() if output.result}
        audit(engine._backend.scheduler)
    results |= finish(engine)
    assert_idle(engine)
    assert results.keys() == asked.keys() - aborted
    expected = shared_engine().generate(*zip(*(asked[name] for name in results), strict=True))
    assert all_tokens(results.values()) == all_tokens(expected)


def test_a_bad_request_fails_alone(caplog):
    engine, good = shared_engine(), prompts(QWEN)[1]
    item = good.items[0]
    short_item = replace(item, key="other", spans=(Span(item.spans[0].offset, 2),))
    cases = [
        (chat({"type": "image", "image": "missing.png"}), SHORT, SourceError),
        (chat("many words " * 5000), SHORT, ContextLengthError),
        (prompts("smolvlm")[0], SHORT, RequestError),
        (good.with_tokens([10**6]), SHORT, RequestError),
        (replace(good, items=(item, item)), SHORT, RequestError),
        (replace(good, items=(short_item,)), SHORT, RequestError),
        (replace(good, items=(replace(item, key="cut", pixels=item.pixels[:, :9]),)), SHORT, GenerationError),
        (good, SHORT.update(stop_token_ids=[10**6]), OptionError),
        (good, GenerationConfig(max_length=3), ContextLengthError),
        (good, SHORT.update(bad_words_ids=[[i] for i in range(704)], eos_token_id=[]), GenerationError),
    ]
    first, *failed, last = engine.generate(
        [good, *(case[0] for case in cases), good], [SHORT, *(case[1] for case in cases), SHORT]
    )
    for result, (_, _, kind) in zip(failed, cases, strict=True):
        assert isinstance(result.error, kind) and result.finish_reason == "error" and not result.outputs
    assert first.token_ids == last.token_ids == engine.generate([good], SHORT)[0].token_ids
    assert "conversation 1 failed" in caplog.text
    assert_idle(engine)


def test_logits_that_are_not_finite_fail_their_request_alone():
    engine, good = new_engine(kv_cache_tokens=256), prompts(QWEN)[0]
    engine._backend.adapter.model.get_input_embeddings().register_forward_hook(
        lambda _, args, output: output.masked_fill((args[0] == 700)[:, None], torch.nan)
    )
    configs = [SHORT, SHORT.update(do_sample=True), SHORT.update(num_beams=2), SHORT]
    *failed, result = engine.generate([good.with_tokens([700])] * 3 + [good], configs)
    assert all("not finite" in str(each.error) for each in failed)
    assert result.token_ids == shared_engine().generate([good], SHORT)[0].token_ids


def test_out_of_memory_retries_with_less_at_once():
    def fault(input_ids):
        if len(input_ids) > 20:
            raise torch.OutOfMemoryError("CUDA out of memory")

    engine, inputs = new_engine(), prompts(QWEN) * 5
    configs = [SHORT.update(do_sample=True, seed=seed) for seed in range(len(inputs))]
    sizes = watch(engine, fault)
    assert all_tokens(engine.generate(inputs, configs)) == all_tokens(
        shared_engine().generate(inputs, configs)
    )
    assert 0 < sum(size > 20 for size in sizes) < 12
    assert_idle(engine)


def test_an_item_that_never_fits_in_memory_fails_alone():
    engine = new_engine()

    def fault(_, args):
        if len(args[0]) > 150:
            torch.empty(1 << 60, dtype=torch.uint8)

    engine._backend.adapter.model.model.visual.register_forward_pre_hook(fault)
    good, large = prompts(QWEN)[1], chat(image(0, 300, 300), "?")
    first, failed, last = engine.generate([good, large, good], SHORT)
    assert "out of memory on cpu" in str(failed.error)
    assert first.token_ids == last.token_ids == shared_engine().generate([good], SHORT)[0].token_ids


def test_an_interrupt_leaves_no_half_written_page_to_reuse():
    interrupts = [KeyboardInterrupt()]

    def fault(_):
        if interrupts:
            raise interrupts.pop()

    engine, inputs = new_engine(), prompts(QWEN)[3]
    watch(engine, fault)
    with pytest.raises(KeyboardInterrupt):
        engine.generate([inputs], SHORT)
    assert engine.info.free_pages == engine.info.num_pages
    assert all_tokens(engine.generate([inputs], SHORT)) == all_tokens(
        shared_engine().generate([inputs], SHORT)
    )


def test_an_abandoned_stream_frees_its_pages_even_during_a_step():
    engine, streams = new_engine(), []
    for _ in range(2):
        streams.append(engine.stream(prompts(QWEN)[1], LONG))
        next(streams[-1])
    assert engine.info.free_pages + engine.info.cached_pages < engine.info.num_pages
    streams.pop().close()
    watch(engine, lambda _: (streams.clear(), gc.collect(0)))
    answer(engine, prompts(QWEN)[0], max_new_tokens=2)
    assert_idle(engine)


def test_streams_steps_and_threads_each_get_their_own_output():
    engine, inputs = shared_engine(), prompts(QWEN)
    expected = [result.text for result in engine.generate(inputs, SHORT)]
    name = engine.add_request(inputs[0], SHORT, request_id=("mine", 1))
    with pytest.raises(RequestError, match="in use"):
        engine.add_request(inputs[0], SHORT, request_id=name)
    paused = engine.stream(inputs[1], SHORT)
    start = next(paused)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda each: "".join(engine.stream(each, SHORT)), inputs)) == expected
    assert start + "".join(paused) == expected[1]
    assert {key: result.text for key, result in finish(engine).items()} == {name: expected[0]}


def test_preprocessing_overlaps_the_models_work():
    """The second conversation cannot be prepared until the model has stepped."""
    engine, stepped = new_engine(), threading.Event()
    watch(engine, lambda _: stepped.set())
    real, late = engine.processor, chat("late")

    class Slow:
        def __getattr__(self, name):
            return getattr(real, name)

        def __call__(self, messages, **options):
            assert messages is not late or stepped.wait()
            return real(messages, **options)

    engine.processor = Slow()
    assert len(all_tokens(engine.generate([chat("early"), late], SHORT))) == 2


def test_an_answer_ends_where_the_room_does():
    inputs = prompts(QWEN)[0]
    for options in ({"max_model_len": 96}, {"kv_cache_tokens": 96}):
        engine = new_engine(**options)
        result = answer(engine, inputs, ignore_eos=True)
        assert (result.usage.total_tokens, result.finish_reason, engine.info.max_model_len) == (
            96,
            "length",
            96,
        )
    with pytest.raises(ContextLengthError, match="kv_cache_tokens"):
        engine.add_request(inputs, GenerationConfig(num_beams=8))


def test_wants_requests_until_the_queue_can_fill_a_step():
    engine = new_engine(max_num_seqs=3)
    while engine.wants_requests:
        engine.add_request(prompts(QWEN)[0], SHORT)
    assert len(finish(engine)) == 3 and engine.wants_requests and engine.step() == []


def test_bfloat16_on_the_cpu():
    engine, inputs = new_engine(dtype="bfloat16"), prompts(QWEN)[1]
    assert (engine.info.dtype, engine.info.device) == ("bfloat16", "cpu")
    half, full = (answer(e, inputs, max_new_tokens=1, logprobs=0) for e in (engine, shared_engine()))
    assert half.logprobs[0].logprob == pytest.approx(full.logprobs[0].logprob, abs=0.5)


@pytest.mark.parametrize(
    "options",
    [{"device": "gpu"}, {"dtype": "int8"}, {"max_num_seqs": 0}, {"max_model_len": 10**9}, {"cache": False}],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        new_engine(**options)


def test_a_mistake_in_the_call_itself_raises():
    with pytest.raises(OptionError, match="must be a GenerationConfig"):
        shared_engine().generate([chat("Hello")], {"max_new_tokens": 3})
    with pytest.raises(OptionError, match="2 configs for 1"):
        shared_engine().generate([chat("Hello")], [SHORT, SHORT])
    with pytest.raises(RequestError, match=r"pass \[messages\]"):
        shared_engine().generate(chat("Hello"))
    assert shared_engine().generate([]) == []


def test_only_the_default_vision_cache_is_bounded_in_items(monkeypatch):
    monkeypatch.setattr("mmproc.generation.device.runner._VISION_ITEMS", 2)
    for size, expected in ((None, 4), (2**20, 3)):
        engine = new_engine(prefix_cache=False, vision_cache_bytes=size)
        for seed in (0, 1, 0, 2, 0, 1):
            answer(engine, chat(image(seed), "?"), max_new_tokens=1)
        assert engine.info.items_encoded == expected


@pytest.mark.parametrize(("most", "room"), [(20, 20), (500, 41), (None, 11)])
def test_a_prompt_that_is_fitted_leaves_room_for_the_answer(most, room):
    config = GenerationConfig(max_new_tokens=most, ignore_eos=True)
    (result,) = new_engine(max_model_len=80).generate([chat("so " * 200)], config, overflow="truncate")
    assert (result.usage.prompt_tokens, len(result.token_ids)) == (80 - room, room)


def test_a_format_ends_an_answer_before_its_least_length():
    form = {"type": "json_schema", "json_schema": {"schema": {"type": "boolean"}}}
    result = answer(shared_engine(), chat("?"), min_new_tokens=20, response_format=form)
    assert result.text in ("true", "false") and result.finish_reason == "stop"


def test_a_misplaced_option_is_refused_for_the_whole_call():
    with pytest.raises(OptionError, match=r"GenerationConfig\(max_new_tokens="):
        shared_engine().generate([chat("?")], max_new_tokens=3)
    with pytest.raises(OptionError, match="did you mean 'kv_cache_tokens'"):
        new_engine(kv_cache_token=64)
    with pytest.raises(RequestError, match="hashable"):
        shared_engine().add_request(chat("?"), request_id=[1])


def test_an_engine_runs_over_any_back_end(monkeypatch):
    class Countdown(ModelBackend):
        """Answers "3", "2", "1" for `max_new_tokens=3`, a piece a step."""

        max_model_len, wants_requests, info = 1000, True, SimpleNamespace(drafts=False)

        def __init__(self):
            self.requests = []

        def reset(self):
            self.requests.clear()

        def prepare(self, request_id, inputs, config, max_new_tokens):
            return SimpleNamespace(id=request_id, left=max_new_tokens)

        def add(self, request):
            self.requests.append(request)

        def abort(self, request):
            self.requests.remove(request)

        def step(self):
            for request in self.requests.copy():
                piece, result = str(request.left), None
                request.left -= 1
                if request.left == 0:
                    self.requests.remove(request)
                    result = GenerationResult("done", [], "length", request_id=request.id)
                yield StepOutput(request.id, piece, result)

    backend = Countdown()
    monkeypatch.setattr("mmproc.generation.engine.open_backend", lambda *_: backend)
    engine = Engine(None, processor(QWEN))
    assert "".join(engine.stream(chat("?"), GenerationConfig(max_new_tokens=3))) == "321"
    assert [result.text for result in engine.generate([chat("?")] * 2, SHORT)] == ["done"] * 2
    engine.abort(engine.add_request(chat("?"), LONG))
    assert not backend.requests and engine.num_unfinished == 0
