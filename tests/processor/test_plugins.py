"""The seams of `Encoding`, through plug-ins."""

import json
import shutil
from dataclasses import replace
from itertools import count, groupby
from typing import ClassVar

import numpy as np
import pytest

from mmproc import EncodingRegistry, ImageProcessorRegistry, MultiModalProcessor, registry
from mmproc.encodings import Encoding, GridEncoding, Run
from mmproc.errors import CheckpointError, ContextLengthError, PluginError, RequestError
from tests.processor.reference import image, user, video
from tests.support.media import photo

PAD = "<|image_pad|>"
Qwen2Pixels = ImageProcessorRegistry.get("qwen2_vl")
_numbers = count()


@pytest.fixture
def plug_in(checkpoint, tmp_path, monkeypatch):
    """`plug_in(encoding, pixels, **settings)` is a processor for these classes, on Qwen2-VL's files."""
    for table in (registry.ENCODINGS, registry.IMAGE_PROCESSORS):
        monkeypatch.setattr(table, "_classes", dict(table._classes))

    def load(encoding, pixels=Qwen2Pixels, **settings):
        name = f"plugged_{next(_numbers)}"
        EncodingRegistry.register(name)(encoding)
        ImageProcessorRegistry.register(name)(pixels)
        folder = shutil.copytree(checkpoint("qwen2_vl"), tmp_path / name)
        for file, changes in (("config.json", {"model_type": name}), ("preprocessor_config.json", settings)):
            (folder / file).write_text(json.dumps({**json.loads((folder / file).read_text()), **changes}))
        return MultiModalProcessor.from_pretrained(folder)

    return load


class Numbered(Encoding):
    """Numbered items with unequal runs, and video that is filled with the image token."""

    placeholders: ClassVar = {"image": PAD, "video": PAD}

    def markers(self, modality):
        return (f"<|{modality}_pad|>",)

    def expand(self, plan, number=0):
        label = f"<{plan.modality} {number}>"
        if plan.num_tokens == 1:
            return [label, Run(1)]
        return [label, Run(1), "|", Run(plan.num_tokens - 1), "."]

    @classmethod
    def media_arrays(cls, inputs):
        return {"pixel_values": cls.pixel_values(inputs.items)}


def conversation():
    frames = [photo(56, 56)] * 2
    return [
        user(image(photo(112, 84)), "one"),
        {"role": "assistant", "content": "two"},
        user(video(frames), image(photo(56, 56)), "three"),
    ]


def check_spans(processor, inputs):
    """The items' spans are exactly the runs of placeholders in the ids, and have their token types."""
    is_pad = inputs.input_ids == processor.tokenizer.token_id(PAD)
    runs = [list(group) for pad, group in groupby(range(len(inputs)), is_pad.__getitem__) if pad]
    assert [span for item in inputs.items for span in item.spans] == [(run[0], len(run)) for run in runs]
    assert np.array_equal(inputs.token_type_ids > 0, is_pad)


def test_runs_have_their_stated_lengths_and_items_their_numbers(plug_in):
    processor = plug_in(Numbered)
    inputs = processor(conversation())
    text = processor.tokenizer.decode(inputs.input_ids.tolist())
    for label, rest in (("image 0", 11), ("video 0", 3), ("image 1", 3)):
        assert f"<{label}>{PAD}|{PAD * rest}." in text
    check_spans(processor, inputs)
    assert inputs.token_type_ids[inputs.token_type_ids > 0].tolist() == [1] * 12 + [2] * 4 + [1] * 4
    assert (inputs.position_ids == np.arange(len(inputs))).all()
    assert processor.count_tokens(conversation()) == len(inputs)


def test_token_ids_find_the_same_runs(plug_in):
    processor = plug_in(Numbered)
    expected = processor(conversation())
    data = {"image": [photo(112, 84), photo(56, 56)], "video": [[photo(56, 56)] * 2]}
    ids = expected.input_ids.tolist()
    got = processor.request2ids({"prompt_token_ids": ids, "multimodal_data": data})
    assert np.array_equal(got["token_type_ids"], expected.token_type_ids)
    assert got["mm_hashes"] == [item.key for item in expected.items]

    ids.insert(expected.items[0].spans[0].offset, ids.pop(expected.items[0].spans[1].offset))
    with pytest.raises(
        RequestError, match="needs spans of 1, 11 placeholder tokens, and the next span has 2"
    ):
        processor.request2ids({"prompt_token_ids": ids, "multimodal_data": data})


class LoneImageIsLarger(Qwen2Pixels):
    def options_in_prompt(self, modality, options, modalities):
        return {**options, "max_pixels": (64 if len(modalities) == 1 else 9) * 28**2}


@pytest.mark.parametrize("pixels", [Qwen2Pixels, LoneImageIsLarger])
@pytest.mark.parametrize("overflow", ["shrink", "drop_turns", "truncate"])
def test_every_policy_counts_what_it_packs(plug_in, overflow, pixels):
    processor, messages = plug_in(Numbered, pixels), conversation()
    fitted = 0
    for limit in range(len(processor(messages)), 20, -3):
        try:
            inputs = processor(messages, max_model_len=limit, overflow=overflow)
        except ContextLengthError:
            continue
        fitted += 1
        assert processor.count_tokens(messages, max_model_len=limit, overflow=overflow) == len(inputs) < limit
        check_spans(processor, inputs)
        if overflow == "drop_turns":  # what is left is planned and numbered as if it had come alone
            assert np.array_equal(inputs.input_ids, processor(messages[2:]).input_ids)
        if overflow == "truncate" and len(inputs.items) == 1:
            assert inputs.items[0].key == processor(messages[:1]).items[0].key
    assert fitted >= 3


def test_token_ids_are_not_cut_where_that_would_resize_an_item(plug_in):
    processor = plug_in(Numbered, LoneImageIsLarger)
    messages = [user(image(photo(112, 84)), image(photo(112, 84)))]
    inputs = processor(messages)
    request = {"prompt_token_ids": inputs.input_ids.tolist(), "messages": messages}
    with pytest.raises(ContextLengthError, match="dropping an item resizes the others"):
        processor.process_request_dict(request, inputs.items[1].spans[1].offset, overflow="truncate")


def test_dropping_stops_before_a_lone_image_grows_too_large(plug_in):
    processor = plug_in(Numbered, LoneImageIsLarger)
    reply = {"role": "assistant", "content": "."}
    messages = [user("x" * 50), reply, user(image(photo(56, 56))), reply, user(image(photo(900, 900)))]
    limit = processor.count_tokens(messages[2:]) + 1
    assert processor.count_tokens(messages[4:]) > limit
    inputs = processor(messages, max_model_len=limit, overflow="drop_turns")
    assert np.array_equal(inputs.input_ids, processor(messages[2:]).input_ids)


@pytest.mark.parametrize(
    ("pieces", "cause"),
    [
        (lambda: [Run(5), "|", Run(5)], "add up to 10 tokens, but the plan has 12"),
        (lambda: "|".join([PAD] * 5), "12 tokens do not divide evenly among 5 placeholders"),
        (lambda: "nothing", "has no <"),
        (lambda: [PAD, Run(12)], "as a Run and not as text"),
        (lambda: [Run(0), Run(12)], "at least 1, got 0"),
        (lambda: [12], "a list of strings and Runs"),
        (lambda: None, "a list of strings and Runs"),
    ],
)
def test_runs_that_do_not_match_the_plan_are_refused(plug_in, pieces, cause):
    class Wrong(Numbered):
        def expand(self, plan, number):
            return pieces()

    processor = plug_in(Wrong)
    for call in (processor, processor.count_tokens):
        with pytest.raises(PluginError, match=f"Wrong.expand: .*{cause}"):
            call(conversation()[:1])


def test_bfloat16_pixels_get_their_type(plug_in):
    import torch

    class Halved(Qwen2Pixels):
        def layout(self, modality):
            return replace(super().layout(modality), rescale=1 / 255, precision="bfloat16", order="pictures")

    inputs = plug_in(Numbered, Halved)(conversation()[:1])
    layout = inputs.items[0].layout
    mean, std = (torch.tensor(x, dtype=torch.bfloat16)[:, None, None] for x in (layout.mean, layout.std))
    scaled = (torch.tensor(inputs.items[0].pixels).permute(0, 3, 1, 2) * (1 / 255)).bfloat16()
    values = inputs.to_transformers()["pixel_values"]
    assert values.dtype == torch.bfloat16
    assert torch.equal(values, (scaled - mean) / std)
    np.testing.assert_array_equal(
        inputs.to_transformers("np")["pixel_values"], values.float().numpy(), strict=True
    )


def test_a_bug_in_a_plug_in_is_not_blamed_on_the_checkpoint(plug_in):
    class Typo(Numbered):
        def __init__(self, checkpoint, tokenizer):
            super().__init__(checkpoint, tokenizer)
            self.size = json.loads("{oops")

    class NoArguments(Numbered):
        def __init__(self):
            pass

    class NoPlaceholders(GridEncoding):
        pass

    class NoVideoToken(GridEncoding):
        placeholders: ClassVar = {"image": PAD}

    for encoding, error, cause in [
        (Typo, json.JSONDecodeError, "property name"),
        (NoArguments, TypeError, "positional argument"),
        (Encoding, TypeError, "abstract"),
        (NoPlaceholders, AttributeError, "placeholders"),
        (NoVideoToken, PluginError, "NoVideoToken.placeholders has no token for video"),
    ]:
        with pytest.raises(error, match=cause):
            plug_in(encoding)


@pytest.mark.parametrize(
    "settings", [{"resample": [3]}, {"image_mean": [0.5, 0.5]}, {"rescale_factor": "small"}]
)
def test_a_malformed_setting_is_blamed_on_the_checkpoint(plug_in, settings):
    class Derived(Qwen2Pixels):
        def __init__(self, checkpoint):
            super().__init__(checkpoint)

    with pytest.raises(CheckpointError, match="plugged_"):
        plug_in(Numbered, Derived, **settings)
