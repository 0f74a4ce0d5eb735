"""Fitting a context keeps ids, types, positions, grids and pixels in agreement."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmproc.errors import ContextLengthError
from tests.processor.reference import Reference, image, user, video
from tests.support.checkpoints import NAMES
from tests.support.media import photo

BIG = {"max_pixels": 10**6}
picture = cache(photo)
reference_for = cache(Reference)
sizes = st.tuples(st.integers(30, 300), st.integers(30, 300))
parts = st.one_of(
    st.text("ab <|\n", max_size=30),
    sizes.map(lambda size: image(picture(*size))),
    st.builds(lambda size, count: video([picture(*size)] * count, fps=2), sizes, st.integers(1, 9)),
)


def check_agreement(reference, inputs):
    types = np.zeros(len(inputs), int)
    for item in inputs.items:
        for offset, length in item.spans:
            types[offset : offset + length] = 1 if item.modality == "image" else 2
        assert item.num_tokens == reference.ours.mm_num_tokens(item.grid_thw)
    assert np.array_equal(inputs.token_type_ids, types)
    theirs, tensors = reference.theirs, inputs.to_transformers()
    if reference.tiled:
        assert np.array_equal(inputs.input_ids == theirs.image_token_id, types > 0)
        assert sum(len(item.pixels) for item in inputs.items) * theirs.image_seq_len == (types > 0).sum()
        assert np.array_equal(inputs.position_ids[0], np.arange(len(inputs)))
        return
    assert theirs.create_mm_token_type_ids([inputs.input_ids]) == [types.tolist()]
    assert np.array_equal(inputs.position_ids, reference.positions(tensors))
    for pixels, grids in [("pixel_values", "image_grid_thw"), ("pixel_values_videos", "video_grid_thw")]:
        if grids in tensors:
            assert len(tensors[pixels]) == tensors[grids].prod(1).sum()
    encoding, token_id = reference.ours._pipeline.encoding, reference.ours.tokenizer.token_id
    for opener, closer in zip(encoding.openers, encoding.closers, strict=True):
        assert (inputs.input_ids == token_id(opener)).sum() == (inputs.input_ids == token_id(closer)).sum()


@pytest.mark.parametrize("overflow", ["error", "shrink", "drop_turns", "truncate"])
@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    turns=st.lists(st.lists(parts, min_size=1, max_size=2), min_size=1, max_size=3), share=st.floats(0.1, 1.1)
)
def test_every_policy_keeps_the_arrays_consistent(checkpoint, name, overflow, turns, share):
    reference = reference_for(name, checkpoint(name))
    messages = [{"role": "system", "content": "Hi."}]
    for turn in turns:
        kept = [part for part in turn if reference.takes_video or isinstance(part, str) or "image" in part]
        messages += [user(*kept, "?"), {"role": "assistant", "content": "Yes."}]
    messages.pop()
    whole = reference.ours(messages)
    options = {"max_model_len": max(int(len(whole) * share), 2), "overflow": overflow}
    try:
        inputs = reference.ours(messages, **options)
    except ContextLengthError:
        assert overflow != "truncate" and len(whole) >= options["max_model_len"]
        return
    assert len(inputs) == reference.ours.count_tokens(messages, **options) < options["max_model_len"]
    assert bool(inputs.changes) == (len(whole) >= options["max_model_len"])
    check_agreement(reference, inputs)
    if overflow == "truncate":
        assert np.array_equal(inputs.input_ids, whole.input_ids[: len(inputs)])
    if overflow == "shrink":
        assert len(inputs.items) == len(whole.items)
        assert all(a.num_tokens <= b.num_tokens for a, b in zip(inputs.items, whole.items, strict=True))


def test_the_error_accounts_for_every_token(load):
    processor, messages = load(), [user(image(photo(112, 112)), "What?", image(photo(56, 112)))]
    total = processor.count_tokens(messages)
    assert len(processor(messages, max_model_len=total + 1)) == total
    shares = rf"{total - 24} for text, 16 for the image at messages\[0\].content\[0\], 8 for the image"
    with pytest.raises(ContextLengthError, match=rf"has {total} tokens \({shares}"):
        processor(messages, max_model_len=total)


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "paddleocr_vl", "ernie4_5_vl"])
@pytest.mark.parametrize("length", [300, 700, 1500])
def test_shrinking_is_fair_and_uses_the_budget(load, name, length):
    processor = load(name, mm_processor_kwargs=BIG)
    messages = [user(image(picture(1200, 800)), image(picture(90, 90)), image(picture(800, 1100)))]
    inputs = processor(messages, max_model_len=length, overflow="shrink")
    first, small, last = inputs.items
    assert 0.95 * length < len(inputs) < length
    assert small.key == processor(messages).items[1].key
    assert 0.75 < first.num_tokens / last.num_tokens < 1.33
    assert first.resized_size[0] / first.resized_size[1] == pytest.approx(1.5, rel=0.15)
    assert len(inputs.changes) == 2


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "ernie4_5_vl", "smolvlm"])
def test_a_video_gives_up_frames_but_still_covers_the_clip(load, name):
    processor = load(name)
    messages = [user(video([picture(200, 150)] * 40, fps=2))]
    length = processor.count_tokens(messages) // 3
    inputs = processor(messages, max_model_len=length, overflow="shrink")
    times = inputs.items[0].timestamps
    assert 2 < len(times) < 40 and times[-1] > 15
    assert 0.75 * length < len(inputs) < length


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "ernie4_5_vl"])
def test_a_shrunk_video_leaves_no_room_for_two_more_pairs_of_frames(load, name):
    processor = load(name, mm_processor_kwargs=BIG | {"total_pixels": 10**8})
    messages = [user(video([picture(320, 180)] * 60, fps=2))]
    for length in range(500, 1500, 125):
        inputs = processor(messages, max_model_len=length, overflow="shrink")
        assert length - len(inputs) < 2 * len(inputs) / inputs.items[0].token_grid[0]


def test_shrinking_stops_at_the_callers_minimum(load):
    messages = [user(image(picture(1200, 800), min_pixels=300 * 28**2, **BIG))]
    assert load()(messages, max_model_len=450, overflow="shrink").items[0].num_tokens >= 300
    with pytest.raises(ContextLengthError, match="smallest"):
        load()(messages, max_model_len=300, overflow="shrink")


def test_dropping_turns_keeps_the_system_message_and_as_many_as_fit(load):
    processor, system = load(), {"role": "system", "content": "Be brief."}
    turns = [
        [user(image(photo(60, 60, i)), f"Q{i}"), {"role": "assistant", "content": "A"}] for i in range(4)
    ]
    expected = processor([system, *turns[2], *turns[3], user("Last")])
    messages = [system, *(message for turn in turns for message in turn), user("Last")]
    inputs = processor(messages, max_model_len=len(expected) + 1, overflow="drop_turns")
    assert np.array_equal(inputs.input_ids, expected.input_ids)
    assert [item.key for item in inputs.items] == [item.key for item in expected.items]
    assert "2 oldest turn" in inputs.changes[0] and "messages[1].content[0]" in inputs.changes[1]


@pytest.mark.parametrize("name", ["qwen3_vl", "ernie4_5_vl", "smolvlm"])
def test_truncation_at_every_length_takes_an_item_whole_or_not_at_all(checkpoint, name):
    reference = reference_for(name, checkpoint(name))
    messages = [user("a", image(picture(40, 40)), video([picture(40, 40)] * 3, fps=1), "b")]
    sizes = [item.num_tokens for item in reference.ours(messages).items]
    for length in range(2, reference.ours.count_tokens(messages) + 1, 1 + 6 * reference.tiled):
        inputs = reference.ours(messages, max_model_len=length, overflow="truncate")
        assert [item.num_tokens for item in inputs.items] == sizes[: len(inputs.items)]
        assert len(inputs.items) == 2 or "second" not in reference.ours.tokenizer.decode(
            inputs.input_ids.tolist()
        )
        check_agreement(reference, inputs)
