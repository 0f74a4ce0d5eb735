"""Interrupts, a dead device, changed weights and float16's range."""

import random
import signal
import sys
import time
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText

import mmproc.generation
from mmproc import Engine, GenerationConfig
from mmproc.errors import DeviceError, GenerationError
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
from tests.support.families import QUIRKS

SHORT = GenerationConfig(max_new_tokens=5, do_sample=False)
PACKAGE = str(Path(mmproc.generation.__file__).parent)


class Interrupter:
    """Raises KeyboardInterrupt at a random line of the back end, as a second Ctrl-C may.

    test_astream.py does the same for the dispatcher.
    """

    def __init__(self, seed):
        self._random = random.Random(seed)
        self.files = []

    def call(self, function, mean_lines):
        """Whether the call got through."""
        lines_left = int(self._random.expovariate(1 / mean_lines))

        def trace(frame, event, _):
            nonlocal lines_left
            file = frame.f_code.co_filename
            # Python discards an exception that is raised while it closes a generator.
            if not file.startswith(PACKAGE) or file.endswith("dispatch.py") or event == "exception":
                return None
            if event == "line" and (lines_left := lines_left - 1) < 0:
                self.files.append(Path(file).name)
                raise KeyboardInterrupt
            return trace

        sys.settrace(trace)
        try:
            function()
        except KeyboardInterrupt:
            return False
        finally:
            sys.settrace(None)
        return True


@pytest.mark.parametrize("name", [QWEN, "qwen3_5", "gemma4_moe"])
def test_after_an_interrupt_at_any_line_the_engine_has_its_pages_and_gives_the_same_answers(name):
    chats = [chat(image(), "What?"), chat("Say something.")] * 2
    inputs = [processor(name)(messages, mm_processor_kwargs=QUIRKS[name].light) for messages in chats]
    configs = [
        SHORT,
        SHORT.update(num_beams=2),
        GenerationConfig(max_new_tokens=5, do_sample=True, seed=1, num_return_sequences=2),
        SHORT.update(response_format={"type": "json_object"}),
    ]
    engine = new_engine(name, kv_cache_tokens=512)
    expected = engine.generate(inputs, configs)
    interrupter, rng = Interrupter(seed=len(name)), random.Random(0)
    must_be_hit = {"scheduler.py", "stores.py", "paged.py", "sequence.py"}
    for round_number in range(300):
        # Where an interrupt falls depends on the CPU's fast paths, so ten rounds do not always reach all.
        if round_number >= 10 and must_be_hit <= set(interrupter.files):
            break
        ids = [engine.add_request(*request) for request in zip(inputs, configs, strict=True)]
        outputs = []
        while engine.num_unfinished:
            if interrupter.call(
                lambda outputs=outputs: outputs.extend(engine.step()), rng.choice([3000, 9000])
            ):
                audit(engine._backend.scheduler)
        results = [output.result for output in outputs if output.result]
        assert sorted(result.request_id for result in results) == sorted(ids)
        for result in results:
            if result.error:
                assert "interrupted" in str(result.error)
            else:
                assert all_tokens([result]) == all_tokens([expected[ids.index(result.request_id)]])
        assert all(store.pool.available == store.pool.num_pages for store in engine._backend.scheduler.stores)
    assert must_be_hit <= set(interrupter.files)
    assert all_tokens(engine.generate(inputs, configs)) == all_tokens(expected)


def test_a_second_ctrl_c_ends_the_step_at_once_and_fails_only_the_requests_in_flight(monkeypatch):
    engine, inputs, reached = new_engine(), prompts(QWEN)[1], []
    expected = all_tokens(shared_engine().generate([inputs], SHORT))

    def press_twice(*_):
        signal.raise_signal(signal.SIGINT)
        reached.append("after the first")
        later = time.monotonic() + 2
        patch.setattr(time, "monotonic", lambda: later)
        signal.raise_signal(signal.SIGINT)
        reached.append("after the second")

    in_flight = engine.add_request(inputs, SHORT)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        hook = engine._backend.adapter.decoder.layers[0].register_forward_hook(press_twice)
        with hook, monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            engine.step()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert reached == ["after the first"]

    sent_again = engine.add_request(inputs, SHORT)
    audit(engine._backend.scheduler)
    results = finish(engine)
    assert "interrupted" in str(results[in_flight].error)
    assert all_tokens([results[sent_again]]) == expected and not results[sent_again].usage.cached_tokens
    assert_idle(engine)


def test_a_dead_device_raises_and_fails_no_request():
    engine = new_engine()
    for inputs in prompts(QWEN):
        engine.add_request(inputs, SHORT)
    engine.step()

    def fault(*_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered\nFor debugging consider...")

    hook = engine._backend.adapter.decoder.register_forward_pre_hook(fault)
    with pytest.raises(DeviceError, match=r"new process.*illegal memory access was encountered$"):
        engine.step()
    hook.remove()
    assert engine.num_unfinished == len(prompts(QWEN))
    with pytest.raises(DeviceError):
        engine.generate([prompts(QWEN)[0]], SHORT)


def test_a_device_that_no_longer_computes_is_dead_whatever_the_error_says(monkeypatch):
    def fault(*_, **__):
        raise RuntimeError("CUBLAS_STATUS_EXECUTION_FAILED")

    engine, inputs = new_engine(), prompts(QWEN)[0]
    engine._backend.adapter.decoder.register_forward_pre_hook(fault)
    assert type(engine.generate([inputs], SHORT)[0].error) is GenerationError
    monkeypatch.setattr(torch, "ones", fault)
    with pytest.raises(DeviceError, match="CUBLAS"):
        engine.generate([inputs], SHORT)


@pytest.mark.parametrize("name", [QWEN, "qwen3_5"])
def test_nothing_that_was_computed_before_the_caches_were_cleared_is_used_after(name):
    inputs = processor(name)(chat(image(), "What is this, when you look at it closely?"))
    stale, fresh = new_engine(name), new_engine(name)
    old = answer(stale, inputs, max_new_tokens=1, logprobs=3)
    stale.add_request(inputs, SHORT)
    stale.step()
    for engine in (stale, fresh):
        for weight in engine._backend.adapter.model.parameters():
            weight.data.mul_(1.2)
    stale.clear_caches()
    finish(stale)
    new, expected = (answer(engine, inputs, max_new_tokens=1, logprobs=3) for engine in (stale, fresh))
    assert new.logprobs[0].logprob == pytest.approx(expected.logprobs[0].logprob, abs=1e-4)
    assert old.logprobs[0].logprob != pytest.approx(expected.logprobs[0].logprob, abs=1e-3)


@pytest.mark.parametrize("name", [QWEN, "qwen3_5", "gemma4"])
def test_a_peft_model_answers_with_the_adapter_that_is_switched_to(checkpoint, name):
    torch.manual_seed(0)
    inputs = processor(name)(chat(image(), "What is this, when you look at it closely?"))
    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(AutoModelForImageTextToText.from_pretrained(checkpoint(name)), lora, "one")
    model.add_adapter("two", lora)

    def stock_tokens(adapter):
        model.set_adapter(adapter)
        output = model.generate(**inputs.to_transformers(), max_new_tokens=5, do_sample=False)
        return output[0, len(inputs) :].tolist()

    expected = {adapter: stock_tokens(adapter) for adapter in ("one", "two")}
    with model.disable_adapter():
        plain = model.generate(**inputs.to_transformers(), max_new_tokens=5, do_sample=False)
    plain = plain[0, len(inputs) :].tolist()
    assert expected["one"] != expected["two"]
    with Engine(model, processor(name)) as engine:
        for adapter in ("one", "two", "one"):
            model.set_adapter(adapter)
            assert engine.generate([inputs], SHORT)[0].token_ids == expected[adapter]
        with model.disable_adapter():
            assert engine.generate([inputs], SHORT)[0].token_ids == plain
        assert engine.info.backend == "paged"
    assert stock_tokens("two") == expected["two"]


def scaled_engine(dtype, parameter, factor):
    model = type(shared_engine()._backend.adapter).load(processor(QWEN).checkpoint, dtype)
    model.get_parameter(parameter).data.mul_(factor)
    return Engine(model, processor(QWEN))


def test_a_tower_that_overflows_float16_runs_in_float32():
    inputs, weight = prompts(QWEN)[1], "model.visual.blocks.0.mlp.down_proj.weight"
    half, full = (scaled_engine(dtype, weight, 6e4) for dtype in (torch.float16, torch.float32))
    adapter = half._backend.adapter
    before = answer(half, chat("Say something."), max_new_tokens=8).token_ids
    with torch.inference_mode():
        assert not adapter.encode(inputs.items).isfinite().all()
    ours, exact = (
        answer(engine, inputs, max_new_tokens=1, logprobs=0).logprobs[0] for engine in (half, full)
    )
    assert (ours.token_id, ours.logprob) == (exact.token_id, pytest.approx(exact.logprob, abs=0.1))
    assert {weight.dtype for weight in adapter.model.parameters()} == {torch.float16}
    assert answer(half, chat("Say something."), max_new_tokens=8).token_ids == before


@pytest.mark.parametrize(
    "weight", ["model.visual.merger.mlp.2.weight", "model.language_model.layers.0.mlp.down_proj.weight"]
)
def test_an_overflow_that_remains_names_dtype(weight):
    (result,) = scaled_engine(torch.float16, weight, 1e5).generate([prompts(QWEN)[1]], SHORT)
    assert "float16" in str(result.error) and "dtype='float32'" in str(result.error)
