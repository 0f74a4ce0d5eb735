"""A plan says what the call gives, and decodes nothing."""

import numpy as np
import pytest

from mmproc.errors import ContextLengthError, OptionError
from mmproc.processing.items.loader import Loader
from tests.processor.reference import image, user, video
from tests.support.media import photo

SHARED = ("modality", "spans", "num_tokens", "source_size", "resized_size", "grid_thw", "timestamps", "fps")


def conversation(processor):
    media = [image(photo(150, 90)), image(photo(64, 100))]
    if "video" in processor.get_mm_max_tokens_per_item(10**6):
        media.append(video([photo(70, 60, seed) for seed in range(4)], fps=2))
    answer = {
        "role": "assistant",
        "content": "Yes. " * 50,
    }  # an image that is left alone may take more tokens
    return [user(media[0], "One?"), answer, user(*media[1:], "And these?")]


@pytest.mark.filterwarnings("ignore:truncation removed")
@pytest.mark.parametrize("overflow", [None, "drop_turns", "truncate"])
def test_a_plan_equals_the_call(tiny, overflow, monkeypatch):
    processor = tiny.ours
    messages, options = conversation(processor), {"return_turns": True}
    if overflow:
        options |= {"overflow": overflow, "max_model_len": processor.count_tokens(messages) - 1}
    inputs = processor(messages, **options)
    monkeypatch.delattr(Loader, "load_items")
    plan = processor.plan(messages, **options)

    assert np.array_equal(plan.input_ids, inputs.input_ids)
    assert np.array_equal(plan.token_type_ids, inputs.token_type_ids)
    assert (plan.turns, plan.changes, plan.nbytes) == (inputs.turns, inputs.changes, inputs.nbytes)
    assert bool(plan.changes) == bool(overflow) and plan.items
    for planned, item in zip(plan.items, inputs.items, strict=True):
        assert [getattr(planned, name) for name in SHARED] == [getattr(item, name) for name in SHARED]
        assert planned.nbytes == item.pixels.nbytes


def test_a_plan_refuses_what_the_call_does(tiny):
    with pytest.raises(ContextLengthError):
        tiny.ours.plan([user(image(photo(64, 64)), "Hi")], max_model_len=3)
    with pytest.raises(OptionError, match="max_model_len"):
        tiny.ours.plan([user("Hi")], max_model_length=3)
