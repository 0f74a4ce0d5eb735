"""`process_request_dict` and its steps."""

import copy
import json
import pickle
import shutil

import numpy as np
import pytest

from mmproc import MMProcError, MultiModalProcessor
from mmproc.errors import ContextLengthError, RequestError
from tests.processor.reference import image, user, video
from tests.support.checkpoints import NAMES
from tests.support.media import SAMPLES, photo

CLIP = str(SAMPLES / "clip.mp4")
PICTURE = photo(120, 90)
HELLO = {"messages": [user("Hello")]}


def conversation(name):
    clip = [] if name in ("paddleocr_vl", "idefics3") else [video(CLIP)]
    return [user(*clip, image(PICTURE), "Compare", image(photo(60, 130, 1)))]


@pytest.mark.parametrize("name", NAMES)
def test_the_three_forms_agree_with_the_processor(load, name):
    processor, messages = load(name), conversation(name)
    request = {"request_id": "r", "messages": messages}
    result = processor.process_request_dict(request, 4096)
    assert request == {"request_id": "r", "messages": messages} and result["request_id"] == "r"

    inputs, arrays = processor(messages), result["multimodal_inputs"]
    assert result["prompt_token_ids"] == inputs.input_ids.tolist() == arrays["input_ids"].tolist()
    assert result["prompt_token_ids_len"] == len(inputs)
    assert np.array_equal(arrays["position_ids"], inputs.position_ids.T)
    assert np.array_equal(arrays["token_type_ids"], inputs.token_type_ids)
    assert arrays["mm_hashes"] == [item.key for item in inputs.items]
    assert arrays["num_input_image_tokens"] == (inputs.token_type_ids == 1).sum()
    assert arrays["num_input_video_tokens"] == (inputs.token_type_ids == 2).sum()
    assert len(arrays["image_type_ids"]) == arrays["grid_thw"][:, 0].sum()
    assert arrays["image_type_ids"][0] == (arrays["fps"][0] > 0) == (len(inputs.items) == 3)
    assert (
        sum(inputs.token_type_ids[a : a + n].sum() for a, n in arrays["mm_positions"])
        == inputs.token_type_ids.sum()
    )
    tensors = inputs.to_transformers("np")
    stacked = [tensors[key].ravel() for key in ("pixel_values_videos", "pixel_values") if key in tensors]
    assert np.array_equal(arrays["images"].ravel(), np.concatenate(stacked))

    data = {kind: [p[kind] for p in messages[0]["content"] if kind in p] for kind in ("image", "video")}
    as_text = {"prompt": result["prompt_tokens"], "multimodal_data": data, **HELLO}
    as_ids = {"prompt_token_ids": result["prompt_token_ids"], "prompt": "unused", "messages": messages}
    for other in (as_text, as_ids):
        again = processor.process_request_dict(other, 4096)
        np.testing.assert_equal(again["multimodal_inputs"], arrays)
    np.testing.assert_equal(processor.text2ids(result["prompt_tokens"], data["image"], data["video"]), arrays)
    np.testing.assert_equal(processor.request2ids(request), arrays)


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl", "ernie4_5_vl_maker"])
def test_ids_give_the_order_of_images_and_videos(load, real_configs, name):
    processor = MultiModalProcessor.from_pretrained(real_configs(name)) if "maker" in name else load(name)
    other = photo(60, 130, 1)
    expected = processor.request2ids({"messages": [user(image(PICTURE), "and", video(CLIP), image(other))]})
    data = {"image": [PICTURE, other], "video": [CLIP]}
    for listed in (data, dict(reversed(data.items()))):
        request = {"prompt_token_ids": expected["input_ids"], "multimodal_data": listed}
        np.testing.assert_equal(processor.request2ids(request), expected)


@pytest.mark.parametrize("name", NAMES)
def test_completion_tokens_continue_the_positions(load, name):
    processor, request = load(name), {"messages": conversation(name)}
    before = processor.request2ids(request)
    unchanged = copy.deepcopy(before)
    appended = processor.append_completion_tokens(before, [40, 41])
    np.testing.assert_equal(before, unchanged)
    start = before["position_ids"].max() + 1
    assert appended["position_ids"][-2:].tolist() == [[start] * 3, [start + 1] * 3]
    assert appended["input_ids"][-2:].tolist() == [40, 41]
    for field in ("completion_token_ids", "generated_token_ids"):
        result = processor.process_request_dict({**request, field: [40, 41]})
        np.testing.assert_equal(result["multimodal_inputs"], appended)


def test_tokens_can_be_appended_to_arrays_that_went_through_json(load):
    processor = load("ernie4_5_vl")
    arrays = processor.request2ids(HELLO)
    del arrays["mm_num_token_func"]
    lists = json.loads(json.dumps(arrays, default=np.ndarray.tolist))
    np.testing.assert_equal(*(processor.append_completion_tokens(form, [40]) for form in (lists, arrays)))
    del lists["input_ids"]
    with pytest.raises(MMProcError, match="takes a result's multimodal_inputs"):
        processor.append_completion_tokens(lists, [40])


def test_media_fields_are_none_without_media(load):
    for request in (HELLO, {"prompt": "Hello"}, {"prompt_token_ids": [5, 6]}):
        arrays = load().process_request_dict(request)["multimodal_inputs"]
        fields = ("images", "grid_thw", "image_type_ids", "mm_hashes", "mm_positions", "fps")
        assert [arrays[field] for field in fields] == [None] * 6


def test_spans_must_match_their_items(load):
    processor, messages = load(), [user(image(PICTURE), image(PICTURE))]
    inputs = processor(messages)
    ids, first, second = inputs.input_ids.tolist(), *(item.spans[0].offset for item in inputs.items)
    shorter = ids[:first] + ids[first + 1 :]
    for wrong in (
        shorter,
        [*ids, ids[first]],
        [*shorter[:second], ids[first], *shorter[second:]],
        ids[:first],
    ):
        with pytest.raises(RequestError, match="prompt_token_ids"):
            processor.process_request_dict({"prompt_token_ids": wrong, "messages": messages})
    with pytest.raises(RequestError, match="no item fills"):
        processor.process_request_dict({"prompt_token_ids": ids})
    request = {"prompt_token_ids": ids, "messages": messages}
    cut = processor.process_request_dict(request, second + 3, overflow="truncate")
    assert cut["prompt_token_ids"] == ids[: second - 1] and len(cut["multimodal_inputs"]["grid_thw"]) == 1


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({}, "needs prompt_token_ids, prompt or messages"),
        ({"prompt": "<|image_pad|>"}, "1 image placeholder.* for 0 image"),
        ({"prompt": "a", "multimodal_data": {"image": [PICTURE]}}, "0 image placeholder.* for 1 image"),
        ({"prompt": "a", "multimodal_data": {"images": []}}, "unknown modality 'images'"),
        ({**HELLO, "multimodal_data": {"image": PICTURE}}, "multimodal_data goes with prompt"),
        ({"prompt_token_ids": [1, -2]}, "holds -2"),
        ({"prompt_token_ids": [1.5]}, "flat list of token ids"),
        ({"prompt_token_ids": [[1], [2, 3]]}, "flat list of token ids"),
        ({**HELLO, "max_tokens": 0}, "max_tokens"),
        ({**HELLO, "top_p": 2}, "top_p"),
        ({**HELLO, "n": 0}, "n must be"),
        ({**HELLO, "seed": "lucky"}, "seed"),
        ({**HELLO, "logprobs": True, "top_logprobs": -3}, "logprobs"),
        ({**HELLO, "min_tokens": -1}, "min_tokens"),
        ({**HELLO, "response_format": {"type": "yaml"}}, "response_format"),
        ({**HELLO, "documents": [{"text": "a"}]}, "unknown template variable 'documents'"),
        ({**HELLO, "functions": [{"name": "f"}]}, "no place for tools"),
        ({**HELLO, "truncate_prompt_tokens": 3}, "'truncate_prompt_tokens' is not supported"),
        ({"prompt": "a", "continue_final_message": True}, "goes with messages"),
        ({"prompt": "a", "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "goes with messages"),
        ({"prompt_token_ids": [5], "tools": [{"name": "f"}]}, "goes with messages"),
        ({**HELLO, "stop": [3]}, "each of stop"),
        ({**HELLO, "overflow": "clip"}, "overflow"),
        ({**HELLO, "completion_token_ids": [1], "generated_token_ids": [2]}, "disagree"),
    ],
)
def test_bad_requests(load, request_, cause):
    with pytest.raises(MMProcError, match=cause):
        load().process_request_dict(request_)


def test_sampling_defaults_come_from_the_checkpoint(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen2_5_vl"), tmp_path / "model")
    config = {"temperature": 0.6, "top_p": 0.8, "repetition_penalty": 1.05, "eos_token_id": [7, 9]}
    (folder / "generation_config.json").write_text(json.dumps(config))
    processor = MultiModalProcessor.from_pretrained(folder)
    result = processor.process_request_dict({**HELLO, "top_p": 0.5, "temperature": None})
    assert [result[k] for k in ("temperature", "top_p", "repetition_penalty", "top_k")] == [0.6, 0.5, 1.05, 0]
    assert result["eos_token_ids"] == [7, 9, processor.tokenizer.eos_token_id]
    for greedy in ({"top_p": 0}, {"top_p": 9e-6}, {"temperature": 0}):
        result = processor.process_request_dict({**HELLO, **greedy})
        assert result["top_k"] == 1 and result["top_p"] >= 1e-5 and result["temperature"] > 0


def test_stops_and_bad_words_add_to_the_given_ids(load):
    processor = load()
    encode = processor.tokenizer.encode
    request = {
        "stop": "The end",
        "stop_token_ids": [3, [4, 5]],
        "bad_words": ["cat"],
        "bad_words_token_ids": [6],
    }
    result = processor.process_request_dict({**HELLO, **request})
    assert result["stop_token_ids"] == [[3], [4, 5], encode("The end")]
    assert result["stop_seqs_len"] == [1, 2, len(encode("The end"))]
    assert result["bad_words_token_ids"] == [[6], encode("cat"), encode(" cat")]
    assert request["stop_token_ids"] == [3, [4, 5]]


def test_max_tokens_is_the_room_left(load):
    processor = load()
    length = processor.count_tokens(HELLO["messages"])

    def max_tokens(limit, **fields):
        return processor.process_request_dict({**HELLO, **fields}, limit)["max_tokens"]

    assert max_tokens(length + 30) == max_tokens(length + 30, max_tokens=99) == 30
    assert max_tokens(length + 30, max_completion_tokens=4) == 4
    assert max_tokens(None) == processor.context_length - length
    assert max_tokens(length - 3, overflow="truncate") == 1
    with pytest.raises(ContextLengthError):
        max_tokens(length, overflow="error")


def test_thinking_is_settled_before_the_template_runs(load):
    ernie = load("ernie4_5_vl")
    on = ernie.process_request_dict({**HELLO, "max_tokens": 100, "response_max_tokens": 10})
    assert (on["enable_thinking"], on["max_tokens"], on["reasoning_max_tokens"]) == (True, 100, 80)
    assert "</think>" not in on["prompt_tokens"]
    for switch in ({"enable_thinking": False}, {"chat_template_kwargs": {"enable_thinking": False}}):
        off = ernie.process_request_dict({**HELLO, "max_tokens": 100, "response_max_tokens": 10, **switch})
        assert (off["enable_thinking"], off["max_tokens"]) == (False, 10)
        assert "</think>" in off["prompt_tokens"]
    assert load().process_request_dict(HELLO)["enable_thinking"] is False


def test_the_largest_item_is_within_the_stated_maximum(reference):
    """Through plans alone, since the largest items are huge."""
    from mmproc.image_processors import Clip

    processor, family = reference.ours, reference.ours._pipeline.family
    stated = processor.get_mm_max_tokens_per_item(10**7)
    assert stated.keys() == {"image", *["video"] * reference.takes_video}
    assert set(processor.get_mm_max_tokens_per_item(3).values()) == {3}
    shapes = [(9000, 9000), (16_000, 9000), (19_000, 100), (199, 1), (3, 3), (8000, 12_000)]
    largest = {"image": max(family.plan_image(size, {}).num_tokens for size in shapes)}
    if reference.takes_video:
        clips = [Clip(np.arange(n) / 30, 30, n / 30, True) for n in (1, 90, 600, 3000, 200_000)]
        frames = [clip.at_steps(family.sample(clip, {})) for clip in clips]
        largest["video"] = max(family.plan_video(size, f, {}).num_tokens for size in shapes for f in frames)
    for kind, tokens in largest.items():
        assert tokens <= stated[kind] <= 3 * tokens


def test_thinking_is_reported_as_the_template_has_it(load):
    always = "{% for m in messages %}{{ m.content[0].text }}{% endfor %}<think>\n"
    assert load(chat_template=always).process_request_dict({**HELLO, "enable_thinking": False})[
        "enable_thinking"
    ]
    assert not load().process_request_dict({**HELLO, "enable_thinking": True})["enable_thinking"]
    for wish in ({}, {"enable_thinking": True}, {"enable_thinking": False}):
        result = load("qwen3_5").process_request_dict({**HELLO, **wish})
        assert result["enable_thinking"] == result["prompt_tokens"].rstrip().endswith("<think>")


def test_functions_are_tools_and_none_leaves_them_out(load):
    def prompt(**fields):
        return load("qwen3_vl").process_request_dict({**HELLO, **fields})["prompt_tokens"]

    tools = [{"type": "function", "function": {"name": "snap"}}]
    assert prompt(tools=tools) == prompt(functions=[{"name": "snap"}]) != prompt()
    assert prompt(tools=tools, tool_choice="none") == prompt()


@pytest.mark.parametrize(("name", "model_type"), [("qwen2_5_vl", "qwen_vl"), ("ernie4_5_vl", "ernie4_5_vl")])
def test_code_written_for_fastdeploy(checkpoint, name, model_type):
    processor = MultiModalProcessor(
        str(checkpoint(name)),
        model_type=model_type,
        limit_mm_per_prompt={"image": 2, "video": 1, "audio": 1},
        reasoning_parser_obj=None,
        enable_processor_cache=False,
    )
    result = pickle.loads(
        pickle.dumps(processor.process_request_dict({"messages": conversation(name)}, 4096))
    )
    arrays = result["multimodal_inputs"]
    assert (arrays["pic_cnt"], arrays["video_cnt"], result["logits_processors_args"]) == (2, 1, {})
    assert sum(arrays["mm_num_token_func"](arrays["grid_thw"])) == np.count_nonzero(arrays["token_type_ids"])
    with pytest.raises(MMProcError, match="the cache is off"):
        processor([user(image(None, uuid="u"))])


@pytest.mark.parametrize(
    "option",
    [
        {"model_type": "ernie4_5_vl"},
        {"tool_parser_obj": object},
        {"enable_processor_cache": True, "cache": False},
        {"enable_cache": True},
    ],
)
def test_a_constructor_argument_that_cannot_be_honoured(checkpoint, option):
    with pytest.raises(MMProcError, match=next(iter(option))):
        MultiModalProcessor(checkpoint("qwen2_5_vl"), **option)


def test_a_thinking_budget_learns_the_state_of_the_prompt(real_configs):
    processor = MultiModalProcessor.from_pretrained(real_configs("ernie4_5_vl"))
    given = {"thinking_budget": 9, "think_stop_sentence": "So"}
    for thinks in (True, False):
        request = {**HELLO, "enable_thinking": thinks, "logits_processors_args": given}
        arguments = processor.process_request_dict(request)["logits_processors_args"]
        assert (arguments["think_prompt_started"], arguments["think_prompt_ended"]) == (True, not thinks)
        assert arguments["think_stop_sentence_token_ids"] == processor.tokenizer.encode("So")


def test_whole_numbers_come_back_as_integers(load):
    result = load().process_request_dict(
        {**HELLO, "n": "2", "seed": 7.0, "max_tokens": 1e1, "temperature": 0}
    )
    assert json.dumps([result[name] for name in ("n", "seed", "max_tokens")]) == "[2, 7, 10]"


@pytest.mark.parametrize("cut", [1, 5, 30])
def test_by_default_no_cut_reaches_the_question_or_the_generation_prompt(load, cut):
    processor = load()
    chat = {"messages": [user(image(PICTURE), "What is this?")]}
    whole = processor.process_request_dict(chat)
    for request in [
        chat,
        chat | {"completion_token_ids": [5, 6]},
        {"prompt": whole["prompt_tokens"], "multimodal_data": {"image": [PICTURE]}},
        chat | {"prompt_token_ids": whole["prompt_token_ids"]},
    ]:
        with pytest.raises(ContextLengthError, match=r"reach the question.*'truncate'"):
            processor.process_request_dict(request, whole["prompt_token_ids_len"] + 1 - cut)


@pytest.mark.filterwarnings("ignore:truncation")
def test_what_may_be_cut(load):
    processor = load()
    length = processor.process_request_dict(HELLO)["prompt_token_ids_len"]
    answered = {"messages": [*HELLO["messages"], {"role": "assistant", "content": "1 2 3 4 5 6"}]}
    for request, room in [
        (HELLO | {"overflow": "truncate"}, length - 2),
        (HELLO | {"completion_token_ids": [5, 6, 7]}, length + 1),
        (answered | {"continue_final_message": True}, length + 1),
    ]:
        whole = processor.process_request_dict(request)["prompt_token_ids"]
        assert processor.process_request_dict(request, room + 1)["prompt_token_ids"] == whole[:room]
    with pytest.raises(ContextLengthError):
        processor.process_request_dict(answered, length + 2)  # a generation prompt follows the answer
