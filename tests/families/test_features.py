"""Every family works with all that the processor offers besides transformers' tensors."""

import json
import pickle

import numpy as np
import pytest
from PIL import Image
from typer.testing import CliRunner

from mmproc import MultiModalProcessor
from mmproc.batch import Shards, preprocess
from mmproc.cache import MemoryCache
from mmproc.cli.app import app
from mmproc.errors import ContextLengthError, RequestError
from tests.processor.reference import image, user, video
from tests.support.media import SAMPLES, photo

CAT = str(SAMPLES / "cat.jpg")


def assistant(text):
    return {"role": "assistant", "content": text}


def content(inputs):
    """All that a result holds, in a form that compares."""
    arrays = inputs.to_transformers("np") | {"positions": inputs.position_ids, "types": inputs.token_type_ids}
    arrays = {name: np.asarray(value) for name, value in arrays.items()}  # a few are lists
    items = [
        (item.key, item.spans, item.grid_thw, item.timestamps, item.facts, item.to_source([3, 5]).tolist())
        for item in inputs.items
    ]
    return {name: (array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()}, items


class Counting(MemoryCache):
    stored = 0

    def put(self, items):
        self.stored += len(items)
        super().put(items)


@pytest.fixture
def media(tiny, clips):
    """An image file, and a video file if the family takes one."""
    return [image(CAT), video(clips["short"].path)] if tiny.takes_video else [image(CAT)]


@pytest.fixture
def conversation(tiny, media):
    return [
        user(image(photo(300, 700, 1)), "What is it?"),
        assistant("An astronaut."),
        user(*media, "And this?"),
    ]


def test_the_cache_and_uuids_change_no_result(tiny, media):
    cache = Counting()
    processor = MultiModalProcessor.from_pretrained(tiny.folder, cache=cache)
    expected = content(tiny.ours([user(*media, "?")]))
    named = [user(*(part | {"uuid": part["type"]} for part in media), "?")]
    assert content(processor(named)) == expected
    cache.stored = 0
    assert content(processor([user(*media, "?")])) == expected
    assert cache.stored == 0
    by_uuid = [user(*({"type": part["type"], "uuid": part["type"]} for part in media), "?")]
    assert content(processor(by_uuid)) == expected


def test_options_that_change_the_pixels_change_the_key(tiny):
    source = image(photo(900, 420))
    items = [tiny.ours([user(source | options)]).items[0] for options in ({}, *tiny.quirks.image_options)]
    assert len({(item.key, item.pixels.tobytes()) for item in items}) == len({item.key for item in items})


def test_low_detail_costs_at_most_a_small_picture_or_the_default(tiny):
    parts = [image(photo(1300, 1100), detail=detail) for detail in ("low", "high")]
    low, high = (tiny.ours([user(part)]).items[0].num_tokens for part in parts)
    assert low <= max(high, (512 // 16) ** 2)


def test_shards_and_pickles_give_back_the_result(tiny, media, tmp_path):
    messages = [user(*media, "Compare.")]
    inputs = tiny.ours(messages)
    assert preprocess(tiny.folder, [{"messages": messages}], tmp_path / "out", workers=1).failed == 0
    assert content(Shards(tmp_path / "out")[0]) == content(inputs)
    assert content(pickle.loads(pickle.dumps(inputs))) == content(inputs)
    assert content(pickle.loads(pickle.dumps(tiny.ours))(messages)) == content(inputs)


@pytest.mark.filterwarnings("ignore:truncation removed")
@pytest.mark.parametrize("overflow", ["error", "shrink", "drop_turns", "truncate"])
def test_an_overflow_policy_leaves_consistent_inputs(tiny, conversation, overflow):
    whole = tiny.ours(conversation)
    fitted = 0
    for length in (len(whole), len(whole) * 4 // 5, len(whole) // 2):
        options = {"max_model_len": length, "overflow": overflow}
        try:
            inputs = tiny.ours(conversation, **options)
        except ContextLengthError:
            continue
        fitted += 1
        assert len(inputs) == tiny.ours.count_tokens(conversation, **options) < length
        assert inputs.changes
        tiny.check_consistent(inputs, inputs.to_transformers())
        is_replanned = any(a.key != b.key for a, b in zip(inputs.items, whole.items, strict=False))
        if overflow == "truncate" and not is_replanned:
            assert np.array_equal(inputs.input_ids, whole.input_ids[: len(inputs)])
        if overflow == "shrink":
            assert all(a.num_tokens <= b.num_tokens for a, b in zip(inputs.items, whole.items, strict=True))
    shrinks = tiny.takes_video or len({item.num_tokens for item in whole.items}) > 1
    dropping_helps = tiny.ours.count_tokens(conversation[2:]) < len(whole)  # a sole image may get more tiles
    least = {"error": 0, "shrink": int(shrinks), "drop_turns": int(dropping_helps), "truncate": 3}
    assert fitted >= least[overflow]
    assert overflow != "error" or fitted == 0


def test_the_model_reads_shrunk_inputs(tiny, media):
    """transformers raises an error unless the features fill the placeholders exactly."""
    import torch
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(tiny.folder)
    for parts in ([image(photo(300, 700, 1)), media[0]], media[1:]):
        messages = [user(*parts, "What is it?")]
        length = tiny.ours.count_tokens(messages) * 3 // 4
        try:
            inputs = tiny.ours(messages, max_model_len=length, overflow="shrink")
        except ContextLengthError:
            inputs = tiny.ours(messages)
        tensors = inputs.to_transformers(dtype="float32")
        with torch.no_grad():
            logits = model(**tensors).logits
        assert logits.shape[1] == len(inputs) and logits.isfinite().all()


def test_a_serving_request_in_each_of_its_forms(tiny, conversation):
    inputs = tiny.ours(conversation)
    first = tiny.ours.process_request_dict({"messages": conversation})
    parts = [part for message in conversation[::2] for part in message["content"]]
    data = {kind: [part[kind] for part in parts if kind in part] for kind in ("image", "video")}
    forms = [{"prompt": first["prompt_tokens"]}, {"prompt_token_ids": first["prompt_token_ids"]}]
    for result in [first, *(tiny.ours.process_request_dict(f | {"multimodal_data": data}) for f in forms)]:
        arrays = result["multimodal_inputs"]
        assert result["prompt_token_ids"] == inputs.input_ids.tolist()
        assert np.array_equal(arrays["position_ids"].T, inputs.position_ids)
        assert np.array_equal(arrays["token_type_ids"], inputs.token_type_ids)
        assert arrays["mm_hashes"] == [item.key for item in inputs.items]
        assert arrays["images"].size >= sum(item.pixels.size for item in inputs.items)


def test_inspect(tiny, media, tmp_path):
    sources = [word for part in media for word in (f"--{part['type']}", part[part["type"]])]
    arguments = ["--model", tiny.folder, *sources, "What?", "--json", "--picture", tmp_path / "out.png"]
    report = json.loads(
        CliRunner().invoke(app, ["inspect", *map(str, arguments)], catch_exceptions=False).stdout
    )
    inputs = tiny.ours([user(*media, "What?")])
    assert report["total_tokens"] == len(inputs)
    assert [entry["tokens"] for entry in report["items"]] == [item.num_tokens for item in inputs.items]
    assert np.asarray(Image.open(tmp_path / "out.png")).std() > 10


def test_audio_is_refused(tiny):
    with pytest.raises(RequestError, match="audio"):
        tiny.ours([user({"type": "audio", "audio": "speech.wav"}, "What is said?")])


def test_turn_ranges(family):
    answers = ["A cat.", "<table>Assistant: naïve 猫</table>"]
    messages = [user(image(photo(100, 80)), "What is it?"), assistant(answers[0])]
    messages += [user(image(photo(60, 90)), "Again"), assistant(answers[1]), user("Thanks")]
    inputs = family.ours(messages, return_turns=True, mm_processor_kwargs=family.quirks.light)
    decode = family.ours.tokenizer.decode
    assert [(turn.message, turn.role) for turn in inputs.turns] == [
        (index, message["role"]) for index, message in enumerate(messages)
    ]
    endings = [decode([token]) for token in family.ours.eos_token_ids]
    if family.quirks.end_of_turn is not None:
        endings = [family.quirks.end_of_turn]
    for turn, answer in zip(inputs.turns[1::2], answers, strict=True):
        text = decode(inputs.input_ids[turn.start : turn.end].tolist())
        after_empty_thought = text.replace("<think>", "").replace("</think>", "").lstrip()
        assert after_empty_thought in [answer + ending for ending in endings]
    for item, turn in zip(inputs.items, inputs.turns[::2], strict=False):
        assert turn.start <= item.spans[0].offset and sum(item.spans[-1]) <= turn.end


def shown_picture(item):
    """What the model's coordinates refer to: the first image or frame, with its tiles put together."""
    stack = item.pixels
    for plan, view in zip(item.view_plans, item.views, strict=False):
        if (plan.canvas_size, plan.source_box(item.source_size)) == (item.resized_size, item.source_box):
            stack = view.pixels
    (width, height), (tile_height, tile_width) = item.resized_size, stack.shape[1:3]
    rows, columns = height // tile_height, width // tile_width
    tiles = stack[: rows * columns].reshape(rows, columns, tile_height, tile_width, 3)
    return tiles.swapaxes(1, 2).reshape(height, width, 3).astype(int)


@pytest.mark.parametrize(("width", "height"), [(830, 470), (380, 910)])
def test_a_drawn_mark_maps_back_to_where_it_was_drawn(family, width, height):
    left, top = width * 9 // 20, height * 11 // 20  # off centre, but within a centre crop
    box = np.array([left, top, left + 90, top + 70])
    source = np.zeros((height, width, 3), np.uint8)
    source[box[1] : box[3], box[0] : box[2], 0] = 255
    parts = [image(source), *[video([source] * 2, fps=1)] * family.takes_video]
    for part in parts:
        (item,) = family.ours([user(part)]).items
        shown = shown_picture(item)
        rows, columns = np.nonzero(shown[..., 0] - shown[..., 1] > 127)
        found = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], float)
        unit = np.tile(np.divide(item.coordinate_range or item.resized_size, item.resized_size), 2)
        assert np.abs((item.from_source(box) / unit) - found).max() <= 1.5
        assert np.allclose(item.to_source(item.from_source(box)), box)
