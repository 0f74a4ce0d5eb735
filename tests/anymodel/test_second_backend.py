"""The engine on transformers' `generate`: for models with no adapter, no family, or layers it cannot page."""

import asyncio
import gc
import json
import shutil
import threading
from functools import cache

import pytest
import torch
from transformers import AutoModelForImageTextToText

from mmproc import Engine, GenerationConfig, MultiModalProcessor
from mmproc.errors import ContextLengthError, GenerationError, OptionError
from mmproc.generation.events import TextDelta
from mmproc.models import CannotPageError, ModelAdapter
from tests.anymodel.strangers import STRANGERS, reference_tensors, shared, stranger
from tests.generation.support import all_tokens, answer, chat, chats, finish, image, reference_model, video

SHORT = GenerationConfig(max_new_tokens=10)
QUESTION = chat(image(), "What is this?")


@cache
def engine_of(name="video_llama_3"):
    return Engine.from_pretrained(shared(name), "cpu")


def generated(folder, tensors, **options):
    output = reference_model(folder).generate(**tensors, max_new_tokens=10, do_sample=False, **options)
    return output[0, tensors["input_ids"].shape[1] :].tolist()


def generating_threads():
    return [thread for thread in threading.enumerate() if thread.name == "mmproc-generate"]


@pytest.mark.parametrize("name", STRANGERS)
def test_a_model_with_no_code_of_ours_gives_transformers_tokens(name):
    conversations = [
        QUESTION,
        chat(image(1), "What is this?"),
        chat("Hi"),
        chat(image(2), "or", image(3, 70)),
    ]
    results = engine_of(name).generate(conversations, SHORT)
    tensors = [reference_tensors(name, messages) for messages in conversations]
    expected = [generated(stranger(name), each) for each in tensors]
    assert all_tokens(results) == [[tokens] for tokens in expected]
    assert expected[0] != expected[1]
    assert [(result.usage.prompt_tokens, result.usage.completion_tokens) for result in results] == [
        (each["input_ids"].shape[1], len(tokens)) for each, tokens in zip(tensors, expected, strict=True)
    ]
    assert engine_of(name).info.backend == "transformers"


def test_video_reaches_the_model():
    inputs = [shared()(chat(video(seed), "What happens?")) for seed in (0, 1)]
    expected = [generated(stranger("video_llama_3"), each.to_transformers()) for each in inputs]
    assert [result.token_ids for result in engine_of().generate(inputs, SHORT)] == expected
    assert expected[0] != expected[1]


@pytest.mark.parametrize("kind", ["tiny", "makers"])
def test_llama_4_gives_transformers_tokens(checkpoint, real_configs, caplog, kind):
    folder = checkpoint("llama4") if kind == "tiny" else real_configs("llama4")
    with Engine.from_pretrained(folder, "cpu") as engine:
        assert (engine.processor.is_native, engine.info.backend) == (True, "transformers")
        inputs = [engine.processor(messages) for messages in chats("idefics3")]
        expected = [generated(folder, each.to_transformers(dtype="float32")) for each in inputs]
        results = engine.generate(inputs, SHORT.update(do_sample=False))
    assert [result.token_ids for result in results] == expected
    assert "no model adapter for llama4" in caplog.text


def test_it_takes_over_where_paging_fails_and_options_mean_the_same(checkpoint, monkeypatch):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["cat", "dog"]}}}
    options = [
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "logprobs": 2},
        {"do_sample": True, "temperature": 0.9, "top_p": 0.9, "seed": 3, "num_return_sequences": 3},
        {"do_sample": True, "seed": 1, "num_return_sequences": 4, "stop": ["e", "a", "t"]},
        {"frequency_penalty": 1.0, "logit_bias": {40: 3.0}, "ignore_eos": True},
        {"response_format": schema},
    ]
    configs = [SHORT.update(**each) for each in options]
    processor = MultiModalProcessor.from_pretrained(checkpoint("qwen2_5_vl"))
    model = AutoModelForImageTextToText.from_pretrained(checkpoint("qwen2_5_vl"))
    with Engine(model, processor) as paged:
        assert paged.info.backend == "paged"
        expected = paged.generate([QUESTION] * len(configs), configs)

    def refuse(self, index):
        raise CannotPageError("these layers are odd")

    monkeypatch.setattr(ModelAdapter, "layer_spec", refuse)
    with Engine(model, processor) as engine:
        assert engine.info.backend == "transformers"
        results = engine.generate([QUESTION] * len(configs), configs)
    assert all_tokens(results) == all_tokens(expected)
    assert len({len(output.token_ids) for output in results[2].outputs}) > 1
    assert [each.logprob for each in results[0].logprobs] == pytest.approx(
        [each.logprob for each in expected[0].logprobs], abs=1e-3
    )
    assert json.loads(results[-1].content) in ("cat", "dog")


@pytest.mark.filterwarnings("ignore::mmproc.errors.NotNativeWarning")
def test_the_checkpoints_options_apply_once_and_can_be_overridden(tmp_path):
    """Mllama's image token has no logit, so transformers itself cannot penalise a prompt that holds one."""
    folder = shutil.copytree(stranger("mllama"), tmp_path / "model")
    tensors = reference_tensors("mllama", chat("Hi"))
    plain = generated(stranger("mllama"), tensors)
    saved = {"repetition_penalty": 1.2, "bad_words_ids": [plain[:1]], "max_length": 4000, "num_beams": 1}
    (folder / "generation_config.json").write_text(json.dumps(saved))
    with Engine.from_pretrained(folder, "cpu") as engine:
        assert answer(engine, chat("Hi"), max_new_tokens=10).token_ids == generated(folder, tensors) != plain
        unset = {"repetition_penalty": 1.0, "bad_words_ids": [[0]]}
        assert answer(engine, chat("Hi"), max_new_tokens=10, **unset).token_ids == plain
        assert len(answer(engine, QUESTION, max_new_tokens=3).token_ids) == 3


def test_streams_join_to_the_answer_and_stop_at_a_string():
    engine = engine_of()
    whole = answer(engine, QUESTION, max_new_tokens=10)
    pieces = list(engine.stream(QUESTION, SHORT))
    assert len(pieces) > 1 and "".join(pieces) == whole.text

    async def content():
        events = [event async for event in engine.astream(QUESTION, SHORT)]
        return "".join(event.text for event in events if isinstance(event, TextDelta))

    async def together():
        return await asyncio.gather(content(), content())

    assert asyncio.run(together()) == [whole.content] * 2
    stopped = answer(engine, QUESTION, max_new_tokens=10, stop=pieces[-2])
    assert (stopped.text, stopped.finish_reason) == (whole.text.partition(pieces[-2])[0], "stop")


def test_an_abandoned_request_frees_the_model():
    engine = Engine.from_pretrained(shared(), "cpu")
    expected = answer(engine, QUESTION, max_new_tokens=10).token_ids
    stream = engine.stream(chat(image(1), "Go on."), GenerationConfig(ignore_eos=True))
    next(stream)
    for name in "ab":
        engine.add_request(QUESTION, SHORT, request_id=name)
    engine.abort("a")
    stream.close()
    assert {name: result.token_ids for name, result in finish(engine).items()} == {"b": expected}
    assert not generating_threads()

    engine.add_request(QUESTION, SHORT)
    engine.step()
    assert generating_threads()
    del engine, stream
    gc.collect()
    assert not generating_threads()


def test_a_failure_or_an_interrupt_costs_one_request(monkeypatch):
    model = AutoModelForImageTextToText.from_pretrained(stranger("video_llama_3")).train()
    faults = [torch.OutOfMemoryError(), IndexError("no such row")]

    def fail(module, arguments):
        if faults:
            raise faults.pop()

    model.register_forward_pre_hook(fail)
    with Engine(model, shared()) as engine:
        first, second, third = engine.generate([QUESTION] * 3, SHORT)
        assert isinstance(first.error, GenerationError) and "no such row" in str(first.error)
        assert "out of memory" in str(second.error)
        assert third.token_ids == answer(engine_of(), QUESTION, max_new_tokens=10).token_ids

        engine.add_request(QUESTION, SHORT)
        engine.step()
        wait_for = threading.Condition.wait_for

        def interrupted(self, predicate):
            if threading.current_thread() is threading.main_thread():
                raise KeyboardInterrupt
            return wait_for(self, predicate)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threading.Condition, "wait_for", interrupted)
            engine.step()
        (failed,) = engine.step()
        assert "interrupted" in str(failed.result.error) and not engine.num_unfinished
        assert engine.generate([QUESTION], SHORT)[0].text == third.text
    assert model.training


def test_options_are_honoured_or_refused():
    for option in ("max_step_tokens", "vision_cache_bytes"):
        with pytest.raises(OptionError, match=f"{option} cannot apply"):
            Engine.from_pretrained(shared(), "cpu", **{option: 64})
    with pytest.raises(OptionError, match="num_beams=2 cannot apply"):
        engine_of().add_request(QUESTION, SHORT.update(num_beams=2))

    room = len(shared()(QUESTION)) + 4
    options = {"kv_cache_tokens": room, "max_num_seqs": 2, "quantization": "int8"}
    with Engine.from_pretrained(shared(), "cpu", "bfloat16", **options) as engine:
        assert len(answer(engine, QUESTION, ignore_eos=True).token_ids) == 4
        with pytest.raises(ContextLengthError, match="kv_cache_tokens"):
            engine.add_request(QUESTION, GenerationConfig(do_sample=True, num_return_sequences=2))
        with pytest.raises(OptionError, match="max_num_seqs"):
            engine.add_request(QUESTION, GenerationConfig(do_sample=True, num_return_sequences=3))
