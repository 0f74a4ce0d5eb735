"""`astream`, closing, and Ctrl-C."""

import asyncio
import itertools
import random
import signal
import sys
import threading
from pathlib import Path

import pytest

import mmproc.generation
from mmproc import GenerationConfig
from mmproc.errors import GenerationError, SourceError
from mmproc.generation.events import ChoiceEnd, LogprobsDelta, ReasoningDelta, TextDelta, ToolCallDelta
from tests.generation.support import (
    QWEN,
    all_tokens,
    assert_idle,
    chat,
    finish,
    new_engine,
    prompts,
    script,
    shared_engine,
)

SHORT = GenerationConfig(max_new_tokens=8, ignore_eos=True)
LONG = SHORT.update(max_new_tokens=2000)
CALL = '<tool_call>{"name": "zoom", "arguments": {}}</tool_call>'


async def collect(stream):
    return [event async for event in stream]


def assert_events_join_to_the_result(events):
    *deltas, result = events
    for index, output in enumerate(result.outputs):
        *own, end = [event for event in deltas if event.index == index]
        assert end == ChoiceEnd(index, output)
        assert "".join(e.text for e in own if isinstance(e, TextDelta)) == output.content
        assert "".join(e.text for e in own if isinstance(e, ReasoningDelta)) == (output.reasoning or "")
        assert [(e.number, e.call) for e in own if isinstance(e, ToolCallDelta)] == [
            *enumerate(output.tool_calls)
        ]
        tokens = [token for e in own if isinstance(e, LogprobsDelta) for token in e.logprobs]
        assert tokens == (output.content_logprobs or [])


def test_many_streams_at_once_give_what_generate_gives():
    engine, inputs = shared_engine(), prompts(QWEN)[:3]
    configs = [
        SHORT,
        SHORT.update(do_sample=True, seed=1, num_return_sequences=3),
        SHORT.update(num_beams=2, num_return_sequences=2),
    ]

    async def main():
        return await asyncio.gather(*map(collect, map(engine.astream, inputs, configs)))

    streams = asyncio.run(main())
    assert all_tokens([events[-1] for events in streams]) == all_tokens(engine.generate(inputs, configs))
    for events in streams:
        assert_events_join_to_the_result(events)


@pytest.mark.parametrize(("name", "start"), [(QWEN, "<think>"), ("ernie4_5_vl", "")])
def test_each_kind_of_event_comes_in_its_order(monkeypatch, name, start):
    script(shared_engine(name), monkeypatch, f"{start}Let me see.</think>\n\nIt is a café.\n{CALL}{CALL}")
    events = asyncio.run(collect(shared_engine(name).astream(chat("?"), GenerationConfig(logprobs=1))))
    assert_events_join_to_the_result(events)
    result = events[-1]
    assert (result.reasoning, result.content, len(result.tool_calls)) == ("Let me see.", "It is a café.", 2)
    kinds = [type(event) for event in events[:-1] if not isinstance(event, LogprobsDelta)]
    assert list(dict.fromkeys(kinds)) == [ReasoningDelta, TextDelta, ToolCallDelta, ChoiceEnd]
    assert kinds.count(TextDelta) > 2


def test_a_bad_request_raises():
    with pytest.raises(SourceError):
        asyncio.run(collect(shared_engine().astream(chat({"type": "image", "image": "missing.png"}))))


def test_nothing_waits_for_a_step_and_cancelling_frees_the_pages():
    engine, in_step, go_on = new_engine(), threading.Event(), threading.Event()
    real = engine._backend.step

    def held_step():
        yield from real()
        in_step.set()
        assert go_on.wait()

    engine._backend.step = held_step

    async def main():
        first = asyncio.create_task(collect(engine.astream(prompts(QWEN)[1], LONG)))
        assert await asyncio.to_thread(in_step.wait)
        engine.abort(engine.add_request(prompts(QWEN)[0], LONG))
        second = asyncio.create_task(collect(engine.astream(chat("?"), SHORT)))
        first.cancel()
        await asyncio.wait([first])
        go_on.set()
        return await second

    assert len(asyncio.run(main())[-1].token_ids) == 8
    engine.clear_caches()  # waits for the last step's end
    assert_idle(engine)


@pytest.mark.parametrize("words", ["closed", "ZeroDivisionError"])
def test_a_stream_ends_with_an_error_when_the_engine_closes_or_breaks(words):
    async def main(engine):
        stream = engine.astream(chat("?"), LONG)
        await anext(stream)
        if words == "closed":
            engine.close()
        else:
            engine._backend.step = lambda: 1 / 0
        await collect(stream)

    with new_engine() as engine, pytest.raises(GenerationError, match=words):
        asyncio.run(main(engine))
    with pytest.raises(GenerationError, match="closed"):
        engine.generate([chat("?")])


def with_sigint_at_line(count, function):
    """Runs it with a real SIGINT at the given line of the engine's own code. Returns the lines that ran."""
    folder, lines = str(Path(mmproc.generation.__file__).parent), 0

    def trace(frame, event, _):
        nonlocal lines
        lines += event == "line"
        if lines == count and event == "line":
            signal.raise_signal(signal.SIGINT)
        return trace if frame.f_code.co_filename.startswith(folder) else None

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    sys.settrace(trace)
    try:
        function()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(None)
        signal.signal(signal.SIGINT, previous)
    return lines


def test_ctrl_c_at_any_line_changes_no_answer_and_loses_no_page():
    engine, inputs, rng = new_engine(kv_cache_tokens=320), prompts(QWEN)[:2], random.Random(0)
    configs = [SHORT.update(max_new_tokens=3), SHORT.update(max_new_tokens=3, num_beams=2)]
    expected = all_tokens(engine.generate(inputs, configs))

    def run():
        engine.generate(inputs, configs)

    total = with_sigint_at_line(-1, run)
    for _ in range(60):
        name = engine.add_request(inputs[0], configs[0])
        with_sigint_at_line(rng.randrange(1, total), run)
        assert all_tokens([finish(engine)[name]]) == expected[:1]
        assert_idle(engine)
    assert all_tokens(engine.generate(inputs, configs)) == expected


def with_timeout_at_call(count, function):
    """Raises where a signal's handler can: at the dispatcher's calls. Returns whether `count` was reached."""
    calls = 0

    def profile(frame, event, _):
        nonlocal calls
        if event in ("call", "c_return") and frame.f_code.co_filename.endswith("dispatch.py"):
            calls += 1
            if calls == count:
                raise TimeoutError

    sys.setprofile(profile)
    try:
        function()
    except TimeoutError:
        pass
    finally:
        sys.setprofile(None)
    return calls >= count


def test_a_timeout_anywhere_in_the_dispatcher_leaves_no_request_stuck():
    engine, inputs, config = new_engine(), prompts(QWEN)[0], SHORT.update(max_new_tokens=2)
    expected = all_tokens(engine.generate([inputs], config))

    def run():
        engine.add_request(inputs, config)
        engine.abort(engine.add_request(inputs, config))
        engine.step()
        engine.step()

    for count in itertools.count(1):
        if not with_timeout_at_call(count, run):
            break
        results = [output.result for _ in range(3) for output in engine.step() if output.result]
        answered = [result for result in results if "interrupted" not in str(result.error)]
        assert all_tokens(answered) == expected * len(answered)
        assert len({result.request_id for result in results}) == len(results)
        assert_idle(engine)
    assert count > 50
    assert all_tokens(engine.generate([inputs], config)) == expected
