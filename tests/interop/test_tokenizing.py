"""The swap's tokenizer skips over long runs of placeholders, and gives what transformers' gives."""

import copy
import pickle
from unittest import mock

import pytest
import transformers

from mmproc import AutoProcessor
from tests.interop.pairs import Pair

RUN = "<|image_pad|>" * 50
TEXTS = [f"é 猫 {RUN} and\n{RUN}{'<|video_pad|>' * 9}?", "No picture", RUN, "<b>" * 20 + RUN]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"padding": True},
        {"return_tensors": "pt"},
        {"padding": True, "return_tensors": "np"},
        {"padding": True, "return_tensors": "pt", "padding_side": "left", "return_token_type_ids": True},
        {"padding": True, "padding_side": "right", "return_attention_mask": False},
        {"padding": True, "pad_to_multiple_of": 64},
        {"padding": "max_length", "max_length": 300},
        {"truncation": True, "max_length": 30},
        {"return_offsets_mapping": True},
        {"split_special_tokens": True},
    ],
)
def test_options(qwen, options):
    for texts in (TEXTS, TEXTS[:1], TEXTS[0]):
        qwen.check_outcome(lambda processor: processor.tokenizer(texts, **options))  # noqa: B023


def test_a_run_is_not_read(qwen):
    backend = transformers.TokenizersBackend
    with mock.patch.object(
        backend, "_encode_plus", autospec=True, side_effect=backend._encode_plus
    ) as encode:
        assert len(qwen.ours.tokenizer([RUN]).input_ids[0]) == 50
    assert [call.args[1] for call in encode.call_args_list] == [["<|image_pad|>" * 2]]


def test_tokens_and_offsets_are_of_the_whole_text(qwen):
    def script(processor):
        batch = processor.tokenizer(TEXTS, padding=True)
        return batch.tokens(0), batch.char_to_token(0, 700), pickle.loads(pickle.dumps(batch)).word_ids(2)

    qwen.check(script)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_follows_its_own_settings(qwen, duplicate):
    def script(processor):
        twin = duplicate(processor.tokenizer)
        twin.padding_side = "left" if twin.padding_side == "right" else "right"
        return twin(TEXTS, padding=True), processor.tokenizer(TEXTS, padding=True)

    qwen.check(script)


def test_an_added_token_that_overlaps_the_run(qwen):
    def script(processor):
        processor.tokenizer.add_tokens(["<|image_pad|>" * 2])
        return processor.tokenizer([RUN])

    Pair(qwen.folder).check(script)


def test_a_release_that_the_shortcut_fails_on(qwen):
    with mock.patch("mmproc.interop.auto.tokenizing._repeats", side_effect=AttributeError):
        tokenizer = AutoProcessor.from_pretrained(qwen.folder).tokenizer
        assert tokenizer([RUN]) == qwen.theirs.tokenizer([RUN])
