"""Spellings of messages, and refusals that name the message and part."""

import base64
import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from mmproc import Limits, MMProcError
from mmproc.errors import LimitError, OptionError, RequestError
from tests.processor.reference import image, user, video
from tests.support.checkpoints import NAMES
from tests.support.media import SAMPLES, photo

CAT = SAMPLES / "cat.jpg"
CLIP = str(SAMPLES / "clip.mp4")
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Oslo"}}}]}


def same(a, b):
    first, second = a.to_transformers("np"), b.to_transformers("np")
    return first.keys() == second.keys() and all(np.array_equal(first[k], second[k]) for k in first)


def text_of(processor, messages, **options):
    return processor.tokenizer.decode(processor(messages, **options).input_ids.tolist())


def test_every_spelling_of_an_image(load):
    processor, data = load(cache=False), CAT.read_bytes()
    encoded = base64.b64encode(data).decode()
    expected = processor([user(image(str(CAT)), "?")])
    for part in [
        {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{encoded}", "detail": "auto"}},
        {"type": "image_url", "image_url": CAT.as_uri()},
        {"type": "input_image", "image_url": str(CAT)},
        {"type": "image", "url": str(CAT)},
        {"type": "image", "path": CAT, "text": None},
        {"type": "image", "base64": encoded},
        {"image": data},
        image(Image.open(CAT)),
        image(np.asarray(Image.open(CAT))),
    ]:
        assert same(processor([user(part, "?")]), expected), part.keys()


def test_every_spelling_of_a_video(load):
    processor = load(cache=False)
    expected = processor([user(video(CLIP))])
    for part in [
        {"type": "video_url", "video_url": {"url": CLIP}},
        {"type": "video", "path": CLIP},
        video((SAMPLES / "clip.mp4").read_bytes()),
    ]:
        assert same(processor([user(part)]), expected)


def test_bot_is_assistant(load):
    processor = load()
    assert same(
        *(processor([user("a"), {"role": r, "content": "b"}, user("c")]) for r in ("bot", "assistant"))
    )


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "messages must be a non-empty list"),
        ([], "messages must be a non-empty list"),
        (["hello"], r"messages\[0\]: a message must be a dict"),
        (
            [user("a"), {"role": "usr", "content": "b"}],
            r"messages\[1\]: unknown role 'usr' \(did you mean 'user'",
        ),
        ([{"role": "user", "contnet": "b"}], r"messages\[0\]: the message has no content"),
        ([{"role": "user", "content": 5}], r"messages\[0\]: content must be"),
        ([{"role": "user", "content": "a", "images": ["x"]}], "put media in its content"),
        ([user("a", {"type": "audio", "audio": "x"})], r"content\[1\]: this model does not take audio"),
        ([user("a", {"type": "picture"})], r"content\[1\]: unknown part type 'picture'"),
        ([user({"type": "text", "text": 3})], r"content\[0\]: text must be a string"),
        ([user({"type": "text", "text": "a", "image": "x"})], "a text part takes no 'image'"),
        ([user("\ud83d")], "not valid Unicode"),
        ([user({"type": "image"})], "the image part needs one of"),
        ([user(image("a", url="b"))], "give one source"),
        ([user("a", image("no such.jpg"))], r"messages\[0\].content\[1\]: no such.jpg: file not found"),
        ([user(image(CAT, max_pixel=5))], r"content\[0\]: unknown image option.*did you mean 'max_pixels'"),
        ([user(image(CAT, fps=2))], "unknown image option for this model 'fps'"),
        ([user(image(CAT, max_pixels="many"))], "max_pixels must be an integer"),
        ([user(image(CAT, uuid=7))], "uuid must be a string"),
        ([user(video(CLIP, fps=float("nan")))], "fps must be a number above 0"),
        ([user(video(CLIP, start_time=9))], "start_time is 9 s, but the video ends at 4 s"),
        ([user(video(CLIP, fps=1, do_sample_frames=False))], "contradicts fps"),
    ],
)
def test_bad_messages(load, messages, cause):
    processor = load()
    for call in (processor, processor.count_tokens):
        with pytest.raises(MMProcError, match=cause):
            call(messages)


def test_item_limits_come_before_any_reading(load):
    with pytest.raises(LimitError, match=r"^too many image items: got 3, limit is 2$"):
        load(limit_mm_per_prompt={"image": 2})([user(*[image("absent.jpg")] * 3)])
    with pytest.raises(LimitError, match="too many video items: got 1, limit is 0"):
        load(limit_mm_per_prompt={"video": 0})([user(video("absent.mp4"))])
    with pytest.raises(LimitError, match="too many image items: got 65, limit is 64"):
        load()([user(image("absent.jpg"))] * 65)
    with pytest.raises(LimitError, match="too many video items: got 9, limit is 8"):
        load()([user(video("absent.mp4"))] * 9)


def test_text_limit_counts_tools_too(load):
    processor = load("qwen3_vl", limits=Limits(max_text_length=100))
    assert processor.count_tokens([user("a" * 100)])
    with pytest.raises(LimitError, match="max_text_length"):
        processor([user("a" * 90)], tools=TOOLS)


@pytest.mark.parametrize("name", ["paddleocr_vl", "idefics3"])
def test_a_family_without_video_says_so(load, name):
    with pytest.raises(RequestError, match=r"content\[0\]: this model does not take video"):
        load(name)([user(video(CLIP))])


def test_nothing_is_dropped_in_silence(load):
    paddle = load("paddleocr_vl")
    assert "read this" in text_of(paddle, [{"role": "user", "content": "read this"}])
    with pytest.raises(RequestError, match=r"messages\[1\]: .* no place for a tool message"):
        paddle([user("a"), {"role": "tool", "content": "b"}])
    with pytest.raises(RequestError, match=r"messages\[1\].content\[0\]: .* no place for image"):
        paddle([user(image(CAT)), {"role": "assistant", "content": [image(CAT)]}, user("c")])
    with pytest.raises(RequestError, match="no place for tools"):
        paddle([user("a")], tools=TOOLS)
    with pytest.raises(RequestError, match=r"messages\[1\]: .* no place for tool_calls"):
        paddle([user("a"), CALL])
    with pytest.raises(OptionError, match="unknown template variable 'add_vison_id'"):
        load()([user("a")], chat_template_kwargs={"add_vison_id": True})
    with pytest.raises(OptionError, match="cannot turn thinking on"):
        paddle([user("a")], chat_template_kwargs={"enable_thinking": True})


def test_tools_and_template_variables_equal_transformers(reference):
    if reference.name.startswith("qwen3"):
        messages = [user("Weather?"), CALL, {"role": "tool", "content": "rain"}]
        reference.check(messages, reference.expected(messages, tools=TOOLS), tools=TOOLS)
    elif reference.name == "ernie4_5_vl":
        expected = reference.expected([user("a")], enable_thinking=False)
        reference.check([user("a")], expected, chat_template_kwargs={"enable_thinking": False})
        text = text_of(reference.ours, [user("Weather?"), CALL, {"role": "tool", "content": "rain"}])
        assert "rain" in text
    else:
        pytest.skip("this template has no tools or thinking switch")


def test_the_callers_objects_are_unchanged(load):
    frames = np.stack([photo(56, 56, seed) for seed in range(4)])
    messages = [
        user(image(frames[0]), video(frames, fps=1), {"type": "image_url", "image_url": {"url": str(CAT)}})
    ]
    options = {"size": {"longest_edge": 9000}, "videos_kwargs": {"max_frames": 8}}
    before = copy.deepcopy((messages, options))
    inputs = load("ernie4_5_vl")(messages, mm_processor_kwargs=options)
    np.testing.assert_equal((messages, options), before)
    assert frames.flags.writeable
    assert not any(np.shares_memory(item.pixels, frames) for item in inputs.items)


@pytest.mark.parametrize("name", NAMES)
def test_threads_and_pickled_copies_agree(load, name):
    processor = load(name)
    chats = [[user(image(photo(90 + i, 70, i)), f"<|im_end|> {i}")] for i in range(6)] * 2
    expected = [load(name, cache=False, num_threads=1)(chat) for chat in chats]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same, pool.map(processor, chats), expected))
    assert same(pickle.loads(pickle.dumps(processor))(chats[0]), expected[0])
    assert same(pickle.loads(pickle.dumps(expected[0])), expected[0])
