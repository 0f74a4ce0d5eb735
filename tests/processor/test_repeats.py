"""What a processor keeps from one request never changes the answer to another."""

import gc
import itertools
import pickle
import weakref
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from mmproc.checkpoint import template
from mmproc.errors import OptionError
from tests.support.media import photo

ECHO = "{% for m in messages %}{{ m.role }} {{ m.content[0].text }}{% endfor %}"


def chat(image, text="What is it?", **options):
    parts = [{"type": "image", "image": image, **options}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def everything(inputs):
    arrays = [inputs.input_ids, inputs.token_type_ids, inputs.position_ids]
    items = [(item.key, item.spans, item.pixels.tobytes()) for item in inputs.items]
    return [array.tolist() for array in arrays], items, inputs.changes, inputs.turns


@pytest.mark.parametrize("family", ["qwen2_5_vl", "smolvlm"])
def test_requests_that_differ_in_one_thing_get_what_a_new_processor_gives(load, family):
    small, wide = photo(56, 56), photo(168, 56)
    system = {"role": "system", "content": "Be brief."}
    requests = [
        (chat(small), {}),
        (chat(small[::-1]), {}),
        (chat(wide), {}),
        (chat(wide, detail="low"), {}),
        (chat(small, "Why?"), {}),
        (chat(small), {"add_generation_prompt": False}),
        (chat(small), {"return_turns": True}),
        ([system, *chat(small)], {}),
        ([*chat(small), system], {}),
        ([{**system, "role": "user"}, *chat(small)], {}),
        ([{"role": "user", "content": chat(small)[0]["content"][::-1]}], {}),
        ([{"role": "user", "content": chat(small)[0]["content"] * 2}], {}),
    ]
    used = load(family, cache=False)
    unused = pickle.dumps(used)
    wanted = [everything(pickle.loads(unused)(messages, **options)) for messages, options in requests]
    for _ in range(2):
        assert [everything(used(messages, **options)) for messages, options in requests] == wanted


def test_a_repeated_shape_is_not_rendered_tokenized_or_planned_again(load, monkeypatch):
    processor = load(cache=False)
    first = processor(chat(photo(56, 56)))
    monkeypatch.delattr(template.ChatTemplate, "render")
    monkeypatch.delattr(type(processor.tokenizer), "encode")
    monkeypatch.setattr(type(processor._pipeline.family), "plan_image", None)
    second = processor(chat(photo(56, 56)[::-1]))
    assert np.array_equal(first.input_ids, second.input_ids)
    assert first.items[0].key != second.items[0].key


def test_a_template_that_reads_the_date_is_run_every_time(load, monkeypatch):
    processor = load(chat_template="{{ strftime_now('%Y') }}" + ECHO)
    for year in (2031, 2032):
        monkeypatch.setattr(template, "datetime", SimpleNamespace(now=lambda year=year: datetime(year, 1, 1)))
        ids = processor([{"role": "user", "content": "Hi"}]).input_ids
        assert processor.tokenizer.decode(ids.tolist()) == f"{year}user Hi"


def test_values_that_only_compare_equal_are_told_apart(load):
    processor, messages = load(chat_template="{{ level }}" + ECHO), [{"role": "user", "content": "Hi"}]
    for level in itertools.chain(*[(1, True, 1.0, [1], [True])] * 2):
        ids = processor(messages, chat_template_kwargs={"level": level}).input_ids
        assert processor.tokenizer.decode(ids.tolist()) == f"{level}user Hi"
    processor(messages)
    with pytest.raises(OptionError, match="add_generation_prompt"):
        processor(messages, add_generation_prompt=2)


def test_the_caller_may_change_its_file_its_messages_and_its_result(load, tmp_path):
    processor, path = load(), tmp_path / "a.png"
    Image.fromarray(photo(56, 56)).save(path)
    messages = chat(str(path))
    first = processor(messages)
    wanted = everything(first)
    for array in (first.input_ids, first.token_type_ids, first.position_ids):
        array[...] = 0
    assert everything(processor(messages)) == wanted

    Image.fromarray(photo(112, 84)).save(path)
    assert everything(processor(messages)) == everything(load()(messages)) != wanted
    messages[0]["content"][1]["text"] = "Why?"
    assert everything(processor(messages)) == everything(load()(messages))


def test_no_picture_is_kept_alive(load):
    processor, image = load(cache=False), Image.fromarray(photo(56, 56))
    processor(chat(image))
    alive = weakref.ref(image)
    del image
    gc.collect()
    assert alive() is None
