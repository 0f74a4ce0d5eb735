"""What `Collator` takes, and its options. test_families.py checks its batches against every model."""

import copy
import pickle

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from mmproc import AutoProcessor, Collator, MultiModalProcessor
from mmproc.batch import Shards, preprocess
from mmproc.errors import ContextLengthError, NotNativeError, OptionError, RequestError
from tests.anymodel.strangers import shared
from tests.processor.reference import image, user
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media import photo
from tests.training.helpers import assistant, conversations, learnt

QWEN = "qwen2_5_vl"


@pytest.fixture(scope="module")
def processor():
    return MultiModalProcessor.from_pretrained(tiny_checkpoint(QWEN))


def assert_same(batch, expected):
    assert batch.keys() == expected.keys()
    for name, value in expected.items():
        assert np.array_equal(batch[name], value), name


def test_the_choices_of_labels(processor):
    messages = [*conversations()[0], *conversations()[1]]

    def labelled(choice):
        return learnt(processor, Collator(processor, choice)([messages])["labels"][0])

    assert labelled("assistant") == ["A cat on a mat.<|im_end|>", "Fine.<|im_end|>", "So what.<|im_end|>"]
    assert labelled("last") == ["So what.<|im_end|>"]
    whole = processor.tokenizer.decode(processor(messages, add_generation_prompt=False).input_ids.tolist())
    assert "".join(labelled("all")) == whole.replace("<|image_pad|>", "").removeprefix("<|im_start|>")


def test_padding_is_not_labelled_even_where_it_is_the_end_of_turn_token():
    docling_like = MultiModalProcessor.from_pretrained(tiny_checkpoint("smolvlm"))
    docling_like.tokenizer.pad_token_id = docling_like.eos_token_ids[0]
    batch = Collator(docling_like, "all")(conversations())
    assert (batch["labels"][batch["attention_mask"] == 0] == -100).all()
    assert all("<end_of_utterance>" in learnt(docling_like, row)[-1] for row in batch["labels"])


def test_a_packed_row_has_its_bounds_and_four_rows_of_positions(processor):
    lengths = Collator(processor)(conversations())["attention_mask"].sum(dim=1).tolist()
    batch = Collator(processor, "all", packing=True)(conversations())
    assert batch["position_ids"].shape == (4, 1, sum(lengths))
    assert batch["position_ids"][0, 0].tolist() == [at for length in lengths for at in range(length)]
    assert batch["cu_seq_lens_q"].diff().tolist() == lengths
    assert batch["max_length_q"] == max(lengths)
    assert (batch["labels"][0, batch["cu_seq_lens_q"][:-1]] == -100).all()


def test_the_ways_that_datasets_hold_images(processor):
    first, second = Image.fromarray(photo(60, 90)), Image.fromarray(photo(150, 70, 1))
    answer = assistant("Two.")
    expected = Collator(processor)([[user(image(first), image(second), "Both?"), answer]])
    bare, from_arrow = {"type": "image"}, {"type": "image", "text": None, "image": None}
    for example in [
        {"messages": [user(bare, bare, "Both?"), answer], "images": [first, second], "id": 7},
        {"messages": [user(from_arrow, image(second), "Both?"), answer], "image": first, "tools": None},
        {
            "messages": [user(bare | {"index": 1}, bare | {"index": 0}, "Both?"), answer],
            "images": [second, first],
        },
        {"messages": [{"role": "user", "content": "Both?"}, answer], "images": (first, second)},
    ]:
        before = copy.deepcopy(example)
        assert_same(Collator(processor)([example]), expected)
        assert example == before


@pytest.mark.parametrize(
    ("examples", "message"),
    [
        ([], "at least one example"),
        ({"messages": []}, "a list of examples"),
        ([{}], "remove_unused_columns=False"),
        ([{"text": "Hi"}], "needs 'messages' or a 'prompt'; it has text"),
        ([conversations()[1], [user("Hi")]], r"examples\[1\]: .* needs an assistant message"),
        ([{"messages": [user({"type": "image"}), assistant("A")]}], "1 image part.* 'images' has 0"),
        ([{"messages": conversations()[0], "images": [photo(9, 9)]}], "0 image part.* 'images' has 1"),
        ([{"messages": "Hi"}], "not JSON"),
    ],
)
def test_a_bad_example_is_named(processor, examples, message):
    with pytest.raises(RequestError, match=message):
        Collator(processor)(examples)


@pytest.mark.parametrize(
    "options", [{"labels": "answers"}, {"packing": "yes"}, {"max_length": 0}, {"overflow": ["cut"]}]
)
def test_a_bad_option_is_named(processor, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        Collator(processor, **options)


@pytest.mark.filterwarnings("ignore::mmproc.errors.NotNativeWarning")
def test_only_a_native_processor_serves(processor):
    with pytest.raises(NotNativeError, match="Collator"):
        Collator(shared("janus"))
    with pytest.raises(OptionError, match="got a Tokenizer"):
        Collator(processor.tokenizer)


@pytest.mark.filterwarnings("ignore:truncation")
@pytest.mark.parametrize("overflow", [("shrink", "truncate"), "truncate"])
def test_max_length_never_parts_pixels_from_their_tokens(processor, overflow):
    messages = [*conversations()[0], *conversations()[2]]
    whole = Collator(processor)([messages])
    length = whole["input_ids"].shape[1]
    assert_same(Collator(processor, max_length=length, overflow="error")([messages]), whole)
    for limit in range(8, length, 3):
        batch = Collator(processor, "all", max_length=limit, overflow=overflow)([messages])
        assert batch["input_ids"].shape[1] <= limit
        assert 4 * batch["mm_token_type_ids"].sum() == len(batch.get("pixel_values", []))


@pytest.mark.parametrize("labels", ["assistant", "last", "all"])
@pytest.mark.parametrize("ready", [False, True])
def test_max_length_alone_cuts_only_the_end_of_the_last_answer(processor, labels, ready):
    messages = [*conversations()[0], *conversations()[2]]
    inputs = processor(messages, add_generation_prompt=False, return_turns=True)
    example, start = inputs if ready else messages, inputs.turns[-1].start
    whole = Collator(processor, labels)([example])
    for limit in (start + 1, len(inputs) - 2):
        cut = {name: value[:, :limit] for name, value in whole.items() if value.shape == (1, len(inputs))}
        assert_same(Collator(processor, labels, max_length=limit)([example]), whole | cut)
    for limit in (8, inputs.turns[1].end, start):
        with pytest.raises(ContextLengthError, match=rf"examples\[0\]: .* at least {start + 1}; .*'shrink'"):
            Collator(processor, labels, max_length=limit)([example])


@pytest.mark.filterwarnings("ignore:truncation removed")
def test_truncation_never_makes_an_earlier_answer_the_last(processor):
    messages = conversations()[1]
    limit = processor(messages, return_turns=True).turns[2].end
    with pytest.raises(ContextLengthError, match=r"examples\[0\]: .* nothing to learn"):
        Collator(processor, "last", max_length=limit, overflow="truncate")([messages])
    cut = processor(messages, return_turns=True, max_model_len=limit + 1, overflow="truncate")
    with pytest.raises(RequestError, match="their last answer may be gone"):
        Collator(processor, "last")([cut])


@pytest.mark.parametrize("mark", [{"loss": False}, {"weight": 0}])
def test_a_marked_answer_is_not_learnt(processor, mark):
    wrong, right = [user("a"), assistant("Wrong") | mark], [user("b"), assistant("Right")]
    for choice in ("assistant", "last", "all"):
        text = "".join(learnt(processor, Collator(processor, choice)([wrong + right])["labels"][0]))
        assert "Right" in text and "Wrong" not in text
    for choice, messages in [("last", right + wrong), ("assistant", wrong)]:
        with pytest.raises(RequestError, match="nothing to learn"):
            Collator(processor, choice)([messages])


def test_a_prompt_that_lost_its_picture_needs_allow_text_only(processor):
    record = {"prompt": "What is it?", "completion": "A cat.", "image": None}
    with pytest.raises(RequestError, match="allow_text_only"):
        Collator(processor)([record])
    (labels,) = Collator(processor, allow_text_only=True)([record])["labels"]
    assert learnt(processor, labels) == ["A cat.<|im_end|>"]


def test_the_other_policies_are_asked_for_by_name(processor):
    example = [user(image(photo(300, 200)), "What is it?"), assistant("A cat on a mat.")]
    length = Collator(processor)([example])["input_ids"].shape[1]
    (labels,) = Collator(processor, max_length=length - 5, overflow="shrink")([example])["labels"]
    assert learnt(processor, labels) == ["A cat on a mat.<|im_end|>"]
    with pytest.raises(ContextLengthError):
        Collator(processor, max_length=length - 1, overflow="error")([example])
    with (
        pytest.raises(ContextLengthError, match="nothing to learn"),
        pytest.warns(UserWarning, match="the question"),
    ):
        Collator(processor, max_length=8, overflow=("shrink", "truncate"))([example])


def test_an_answer_that_was_cut_is_not_closed():
    glm = MultiModalProcessor.from_pretrained(tiny_checkpoint("glm4v"))
    example = [user("Count."), assistant("1 2 3 4 5")]
    (labels,) = Collator(glm)([example])["labels"]
    assert learnt(glm, labels) == ["1 2 3 4 5<|user|>"]
    for cut in (1, 2):
        assert torch.equal(Collator(glm, max_length=len(labels) - cut)([example])["labels"][0], labels[:-cut])


@pytest.mark.filterwarnings("ignore:truncation removed")
def test_a_shard_remembers_that_a_row_was_truncated(processor, tmp_path):
    chats = [[user("Count."), assistant(answer)] for answer in ("1", "1 2 3 " * 50)]
    rows = [{"messages": messages, "add_generation_prompt": False} for messages in chats]
    limit = processor.count_tokens(chats[0]) + 5
    preprocess(tiny_checkpoint(QWEN), rows, tmp_path, workers=1, max_model_len=limit, overflow="truncate")
    assert [row.is_truncated for row in Shards(tmp_path)] == [False, True]


def test_shards_through_a_data_loaders_workers(processor, tmp_path):
    rows = [{"messages": messages, "add_generation_prompt": False} for messages in conversations()]
    preprocess(tiny_checkpoint(QWEN), rows, tmp_path / "shards", workers=1)
    shards = Shards(tmp_path / "shards")
    collate = pickle.loads(pickle.dumps(Collator(processor, packing=True)))
    for dataset in (shards, conversations()):
        (batch,) = DataLoader(dataset, batch_size=3, num_workers=1, collate_fn=collate)
        assert_same(batch, collate(conversations()))

    cut = Collator(processor, max_length=len(shards[0]) - 4, overflow="truncate")
    assert_same(cut([shards[0]]), cut(conversations()[:1]))
    with pytest.raises(ContextLengthError, match="preprocess them with max_model_len=9"):
        Collator(processor, max_length=8, overflow="truncate")([shards[0]])
    with pytest.raises(RequestError, match="return_turns=True"):
        Collator(processor)([processor(conversations()[0])])


def test_an_auto_processor_brings_its_present_settings():
    auto = AutoProcessor.from_pretrained(tiny_checkpoint(QWEN), min_pixels=3136, max_pixels=3136)
    auto.tokenizer.add_tokens(["on a mat"])
    messages = conversations()[0]
    batch = Collator(auto)([messages])
    del batch["labels"]
    assert_same(
        batch, auto.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    )
