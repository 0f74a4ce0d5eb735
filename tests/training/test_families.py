"""Every family's batches: the labels, transformers' own tensors, and the loss of the examples run alone."""

import copy
import re

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForImageTextToText
from transformers.masking_utils import flash_attention_mask

from mmproc import Collator, MultiModalProcessor
from mmproc.errors import OptionError, RequestError
from tests.families.conftest import family, tiny  # noqa: F401 (fixtures)
from tests.processor.reference import user, video
from tests.support.media import photo
from tests.training.helpers import assistant, conversations, learnt

RECURRENT = {
    "qwen3_5",
    "qwen3_5_moe",
    "minicpmv4_6",
    "minicpmv4_7",
    "minicpm_ocr",
    "lfm2_vl",
    "lfm3_vl",
    "glm5_next",
}
UNPACKABLE = {*RECURRENT, "gemma3", "gemma4_moe", "llama4", "hunyuan_vl", "unlimited_ocr"}
WITHOUT_FLASH = {"gemma4_unified", "deepseek_ocr2"}  # transformers refuses it for these


def flash_like(module, query, key, value, attention_mask=None, *, scaling=None, **options):
    """Attention by flash attention's rules: it has no mask, and goes by the bounds, else by the positions."""
    length, groups = query.shape[2], query.shape[1] // key.shape[1]
    index = torch.arange(length)
    allowed = torch.ones(length, length, dtype=torch.bool)
    starts = options.get("cu_seq_lens_q")
    if starts is None and options.get("position_ids") is not None:
        starts = (options["position_ids"].flatten() == 0).nonzero().flatten()
    if starts is not None:
        sequence = torch.bucketize(index, starts, right=True)
        allowed &= sequence[:, None] == sequence
    if options.get("is_causal", module.is_causal):
        allowed &= index[:, None] >= index
    if options.get("sliding_window"):
        allowed &= index[:, None] - index < options["sliding_window"]
    key, value = (states.repeat_interleave(groups, dim=1) for states in (key, value))
    output = torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed, scale=scaling)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register("flash_like", flash_like)
AttentionMaskInterface.register("flash_like", flash_attention_mask)


def use_attention(model, name):
    for module in model.modules():
        is_masked_tower = type(module).__name__.startswith("Gemma4Vision")  # its padding needs a mask
        if hasattr(module, "config") and not is_masked_tower:
            module.config._attn_implementation_internal = name


@torch.no_grad()
def summed_loss(model, batch):
    batch = {name: value.float() if name == "pixel_values" else value for name, value in batch.items()}
    return model(**batch).loss.item() * (batch["labels"][:, 1:] != -100).sum().item()


def test_a_batch_has_the_loss_of_its_examples_alone(tiny):  # noqa: F811
    examples = conversations()
    if tiny.takes_video:
        frames = [photo(64, 48, seed) for seed in range(4)]
        examples.insert(1, [user(video(frames), "And this?"), assistant("Four photos.")])
    if tiny.name.startswith("glm"):
        with pytest.raises(RequestError, match="images or videos in a batch"):
            Collator(tiny.ours)(examples)
        del examples[1]
    model = AutoModelForImageTextToText.from_pretrained(tiny.folder).train()
    collate = Collator(tiny.ours)
    alone = pytest.approx(sum(summed_loss(model, collate([example])) for example in examples), rel=1e-5)
    assert summed_loss(model, collate(examples)) == alone

    if tiny.name in UNPACKABLE:
        with pytest.raises(OptionError, match="packing is not safe"):
            Collator(tiny.ours, packing=True)
        return
    packed = Collator(tiny.ours, packing=True)(examples)
    assert len(packed["input_ids"]) == 1
    for attention in ["sdpa", "eager"] if tiny.name in WITHOUT_FLASH else ["sdpa", "eager", "flash_like"]:
        use_attention(model, attention)
        assert summed_loss(model, packed) == alone, attention


def test_a_padded_batch_has_transformers_tensors(tiny):  # noqa: F811
    examples = conversations()[::2]
    options = {"padding": True, "padding_side": "right", **tiny.quirks.image_kwargs}
    expected = tiny.theirs.apply_chat_template(
        copy.deepcopy(examples),
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs=options,
    )
    batch = Collator(tiny.ours)(examples)
    if tiny.name == "hunyuan_vl":
        del batch["position_ids"]
    assert batch.keys() == {*expected, "labels"}
    for name, tensor in expected.items():
        if isinstance(tensor, list):
            assert batch[name] == tensor, name
        elif tensor.shape == expected["input_ids"].shape:  # ours may go on, with a token that ends the answer
            real = expected["attention_mask"].bool()
            real[range(len(real)), real.sum(dim=1) - 1] = tiny.name != "llava"  # it replaces a last space
            assert torch.equal(batch[name][:, : real.shape[1]][real], tensor[real]), name
        else:
            assert torch.equal(batch[name], tensor), name


def test_hunyuans_batch_has_the_positions_that_its_model_gives_each_example_alone(checkpoint):
    model = AutoModelForImageTextToText.from_pretrained(checkpoint("hunyuan_vl")).model
    collate = Collator(MultiModalProcessor.from_pretrained(checkpoint("hunyuan_vl")))
    examples = conversations()[::2]
    together = collate(examples)["position_ids"]
    for index, example in enumerate(examples):
        alone = collate([example])
        expected, _ = model.get_rope_index(
            alone["input_ids"], alone["mm_token_type_ids"], image_grid_thw=alone["image_grid_thw"]
        )
        assert torch.equal(together[:, index, : expected.shape[-1]], expected[:, 0])


def test_answers_are_labelled_and_the_last_ends_in_eos(family):  # noqa: F811
    processor = family.ours
    (labels,) = Collator(processor)(conversations()[1:2])["labels"]
    without_tags = [re.sub(r"<[^<>]*>", "", text).strip() for text in learnt(processor, labels)]
    assert without_tags == ["Fine.", "So what."]
    assert labels[labels != -100][-1] in processor.eos_token_ids
