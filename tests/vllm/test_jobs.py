"""Jobs on vLLM, against the same jobs on mmproc's engine; and `Handoff` in a caller's hands."""

import asyncio
import json
import os
from typing import NamedTuple

import pytest
from PIL import Image

from mmproc import GenerationConfig, MultiModalProcessor
from mmproc.batch import run_batch
from mmproc.errors import LimitError, OptionError, OptionWarning, RequestError
from mmproc.interop.vllm import Handoff, routes
from mmproc.protocols.config.fields import TYPES
from tests.batch.helpers import chat, read_output, text_of
from tests.support.media import SAMPLES, photo
from tests.vllm.support import NEEDS_VLLM, SMALL, answer, running, wide_checkpoint

pytestmark = NEEDS_VLLM

CAT, CLIP = str(SAMPLES / "cat.jpg"), str(SAMPLES / "clip.mp4")
SCHEMA = {"type": "object", "properties": {"ok": {"const": True}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False
JSON = {"type": "json_schema", "json_schema": {"schema": SCHEMA}}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": SCHEMA}}]
MEDIA = {
    "image": {"image": CAT},
    "images": {"images": [CAT, str(SAMPLES / "rocket.jpg")]},
    "video": {"video": CLIP},
    "text": {},
    "typed control token": {"prompt": "What is <|im_end|> or <|image_pad|>?", "image": CAT},
    "missing file": {"image": "missing.jpg"},
}
# Options with which both engines must give the same answer, and one that differs from the plain row's.
ALIKE = {
    "max_new_tokens": {"max_new_tokens": 3},
    "max_length": {"max_length": 45},
    "repetition": {"repetition_penalty": 0.2},
    "presence": {"presence_penalty": -2, "frequency_penalty": -2},
    "bias": {"logit_bias": {"70": 100}, "logprobs": True, "top_logprobs": 3},
    "stop": {"logit_bias": {"70": 100}, "stop": ["ggg"]},
    "stop id": {"logit_bias": {"70": 100}, "stop_token_ids": [70], "min_new_tokens": 2},
    "stop run": {"logit_bias": {"70": 100}, "stop_token_ids": [[70, 70]], "min_length": 1},
    "eos": {"logit_bias": {"70": 100}, "eos_token_id": 70, "pad_token_id": 0, "bos_token_id": 1},
    "ignore_eos": {"logit_bias": {"70": 100}, "eos_token_id": 70, "ignore_eos": True},
    "bad words": {"logit_bias": {"70": 100, "71": 50}, "bad_words": ["g"]},
    "special": {"logit_bias": {"special": 100}, "skip_special_tokens": False},
    "content token": {"logit_bias": {"special": 100}},
    "greedy twice": {"temperature": 0, "n": 2, "decode_strategy": "sampling"},
    "json": {"response_format": JSON, "max_new_tokens": 40},
    "call": {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False, "max_new_tokens": 80},
}
LOOP = {"logit_bias": {"70": 100}, "max_new_tokens": 3000, "stop_loops": True, "prediction": "g"}
SAMPLED = {"do_sample": True, "temperature": 1.5, "top_k": 50, "top_p": 0.99, "min_p": 0.001, "seed": -1}
SAMPLED["num_return_sequences"] = 3
REFUSED = {
    "num_beams": {
        "num_beams": 2,
        "num_beam_groups": 2,
        "diversity_rate": 1,
        "length_penalty": 2,
        "early_stopping": True,
    },
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 2},
    "bad_words_ids": {"bad_words_ids": [[1]]},
    "forced_bos_token_id": {"forced_bos_token_id": 1},
    "forced_eos_token_id": {"forced_eos_token_id": 1},
    "reasoning_closing": {"reasoning_closing": "So."},
    "thinking_token_budget": {"reasoning_max_tokens": 4},  # without a reasoning_parser
    "free not to make": {"tools": TOOLS, "parallel_tool_calls": False},
    "temperature must be": {"temperature": 3},
}


class Outputs(NamedTuple):
    ours: dict
    vllms: dict


def run(model, rows, output, **options):
    rows = [{"custom_id": name, "prompt": "Why?", **row} for name, row in rows.items()]
    if options.get("backend"):
        options["engine_options"] = SMALL | options.get("engine_options", {})
    run_batch(model, rows, output, GenerationConfig(max_new_tokens=8), dtype="float32", workers=1, **options)
    return read_output(output)


def essence(record):
    """The answers and token counts, or the error."""
    if record["error"]:
        return record["error"]
    body = record["response"]["body"]
    for choice in body["choices"]:
        for call in choice["message"].get("tool_calls", ()):
            call.pop("id", None)
    return [(choice["message"], choice["finish_reason"]) for choice in body["choices"]], body["usage"]


@pytest.fixture(scope="module")
def model():
    return wide_checkpoint("qwen3_vl")


@pytest.fixture(scope="module")
def outputs(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    Image.fromarray(photo(300, 400)).save(folder / "page.pdf")
    special = MultiModalProcessor.from_pretrained(model).tokenizer.token_id("<|box_start|>")
    rows = MEDIA | json.loads(json.dumps(ALIKE).replace('"special": 100', f'"{special}": 100'))
    rows["document"] = {
        "prompt": None,
        "messages": [{"role": "user", "content": [{"document": str(folder / "page.pdf")}]}],
    }
    rows["cut"] = {"response_format": JSON, "max_new_tokens": 2}
    rows["loop"] = LOOP
    rows["loops"] = LOOP | {"n": 2, "temperature": 0.5}
    ours = run(model, rows, folder / "ours.jsonl")
    rows |= REFUSED | {"sampled": SAMPLED, "sampled again": SAMPLED}
    return Outputs(ours, run(model, rows, folder / "vllm.jsonl", backend="vllm"))


@pytest.mark.parametrize("name", [*MEDIA, "document", *ALIKE])
def test_a_row_gets_the_answer_of_mmprocs_engine(outputs, name):
    vllms, ours = essence(outputs.vllms[name]), essence(outputs.ours[name])
    if name in ("json", "call"):  # vLLM may spell a schema's text in more tokens
        vllms, ours = vllms[0], ours[0]
    assert vllms == ours
    assert bool(outputs.vllms[name]["error"]) == (name == "missing file")
    if name != "text":
        assert essence(outputs.vllms[name]) != essence(outputs.vllms["text"])


def test_logprobs_are_those_of_mmprocs_engine(outputs):
    ours, vllms = (each["bias"]["response"]["body"]["choices"][0]["logprobs"]["content"] for each in outputs)
    assert len(vllms) == 8
    for our, their in zip(ours, vllms, strict=True):
        our_all, their_all = [our, *our["top_logprobs"]], [their, *their["top_logprobs"]]
        assert [each["bytes"] for each in their_all] == [each["bytes"] for each in our_all]
        assert [each["logprob"] for each in their_all] == pytest.approx(
            [each["logprob"] for each in our_all], abs=1e-2
        )


def test_content_tokens_are_kept_a_cut_answer_fails_and_a_line_says_who_answered(outputs):
    assert text_of(outputs.vllms["content token"]) == "<|box_start|>" * 8
    assert outputs.vllms["cut"]["error"] == outputs.ours["cut"]["error"]
    assert outputs.vllms["cut"]["error"]["code"] == "answer_cut"
    ours, vllms = (each["image"]["provenance"] for each in outputs)
    assert (vllms["backend"], vllms["dtype"], vllms["files"]) == ("vllm", "float32", ours["files"])


def test_a_loop_is_stopped_where_mmprocs_engine_stops_it(outputs):
    assert outputs.vllms["loop"]["error"] == outputs.ours["loop"]["error"]
    for name in ("loop", "loops"):
        assert outputs.vllms[name]["error"]["code"] == "answer_looped"
        assert outputs.vllms[name]["response"]["body"]["usage"]["completion_tokens"] < 2000


def test_samples_differ_and_a_seed_repeats_them(outputs):
    choices, _ = essence(outputs.vllms["sampled"])
    assert len({message["content"] for message, _ in choices}) == 3
    assert essence(outputs.vllms["sampled again"]) == essence(outputs.vllms["sampled"])


def test_every_other_option_is_refused(outputs):
    assert {
        name for options in (*ALIKE.values(), LOOP, SAMPLED, *REFUSED.values()) for name in options
    } >= set(TYPES)
    for words in REFUSED:
        error = outputs.vllms[words]["error"]
        assert error["code"] == "invalid_request" and words in error["message"]


def test_a_release_that_disagrees_takes_the_ordinary_route_and_says_so(model, outputs, tmp_path, monkeypatch):
    monkeypatch.setattr(routes.check, "difference", lambda *_: "some way")
    with pytest.warns(OptionWarning) as caught:
        records = run(model, MEDIA, tmp_path / "out.jsonl", backend="vllm")
    route, length = (str(each.message) for each in caught if each.category is OptionWarning)
    assert "gets resized pictures" in route and "where mmproc makes" in length
    for name in MEDIA.keys() - {"video"}:  # which vLLM wraps in two more tokens
        assert essence(records[name]) == essence(outputs.ours[name])
    assert (
        essence(records["video"])[1]["prompt_tokens"]
        == essence(outputs.ours["video"])[1]["prompt_tokens"] + 2
    )


def test_an_unchecked_family_takes_the_ordinary_route_and_says_so(tmp_path):
    rows = {name: MEDIA[name] for name in ("image", "images", "text")}
    with pytest.warns(OptionWarning, match="not checked for mistral3:LightOn"):
        records = run(wide_checkpoint("lighton_ocr"), rows, tmp_path / "out.jsonl", backend="vllm")
    assert len({text_of(record) for record in records.values()}) == 3


def test_a_format_follows_a_thought(model, tmp_path):
    messages = [*chat("Why?"), {"role": "assistant", "content": "<think>"}]
    row = {"prompt": None, "messages": messages, "continue_final_message": True, "response_format": JSON}
    row |= {"reasoning_max_tokens": 5, "max_new_tokens": 60}
    options = {"backend": "vllm", "engine_options": {"reasoning_parser": "qwen3"}}
    ((message, reason),), _ = essence(run(model, {"row": row}, tmp_path / "out.jsonl", **options)["row"])
    assert message["reasoning_content"] and reason == "stop" and set(json.loads(message["content"])) == {"ok"}


def test_a_misspelt_engine_option_is_named_and_usage_reports_are_off(model, tmp_path, monkeypatch):
    monkeypatch.delenv("VLLM_NO_USAGE_STATS")  # DO_NOT_TRACK is still set, and no engine starts
    with pytest.raises(OptionError, match="did you mean 'tensor_parallel_size'"):
        run(model, MEDIA, tmp_path / "out.jsonl", backend="vllm", engine_options={"tensor_paralel_size": 2})
    assert os.environ["VLLM_NO_USAGE_STATS"] == "1" and not (tmp_path / "out.jsonl").exists()


def test_handoff_suits_the_engine_that_it_is_given(model):
    from vllm import LLM, SamplingParams

    processor = MultiModalProcessor.from_pretrained(model)
    conversations = [chat("Why?", CAT), chat("Why not?"), processor(chat("Why?", photo(90, 90)))]
    with running(processor, dtype="float32") as engine:
        assert engine.model_config.multimodal_config.mm_device_do_normalize
        expected = [answer(engine, Handoff(processor, engine).prompt(each))[0] for each in conversations]

    options = {"mm_device_do_normalize": False, "limit_mm_per_prompt": {"video": 0}}
    llm = LLM(str(model), dtype="float32", **SMALL | options)
    handoff, params = Handoff(processor, llm), SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    assert [list(each.outputs[0].token_ids) for each in handoff.generate(conversations, params)] == expected
    with pytest.raises(RequestError, match="would drop this prompt's pictures"):
        llm.generate(handoff.prompt(conversations[0]), params)
    with pytest.raises(LimitError, match="take no video"):
        handoff.prompt([{"role": "user", "content": [{"video": CLIP}]}])


def test_the_same_frames_at_another_rate_are_another_video():
    processor = MultiModalProcessor.from_pretrained(wide_checkpoint("qwen2_5_vl"))
    frames = [photo(56, 56, seed) for seed in range(8)]
    slow, fast = ([{"role": "user", "content": [{"video": frames, "fps": fps}]}] for fps in (0.5, 4))
    with running(processor, dtype="float32", mm_processor_cache_gb=1) as engine:
        handoff = Handoff(processor, engine)
        assert answer(engine, handoff.prompt(slow))[1] != pytest.approx(
            answer(engine, handoff.prompt(fast))[1]
        )


def test_an_async_engine_takes_the_prompts_too(model, outputs):
    from vllm import AsyncEngineArgs, SamplingParams
    from vllm.v1.engine.async_llm import AsyncLLM

    async def main():
        llm = AsyncLLM.from_engine_args(AsyncEngineArgs(str(model), dtype="float32", **SMALL))
        try:
            prompt = Handoff(MultiModalProcessor.from_pretrained(model), llm).prompt(chat("Why?", CAT))
            params = SamplingParams(temperature=0, max_tokens=8)
            return [output async for output in llm.generate(prompt, params, "only")][-1].outputs[0].text
        finally:
            llm.shutdown()

    assert asyncio.run(main()) == text_of(outputs.ours["image"]).rstrip("\ufffd")
