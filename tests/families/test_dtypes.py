"""Pixels that are written in a 16-bit type equal those that torch casts to it."""

import pytest
import torch

from mmproc import MultiModalProcessor
from mmproc.errors import OptionError
from tests.processor.reference import image, user, video
from tests.support.checkpoints import ALL_NAMES
from tests.support.media import photo


@pytest.mark.parametrize("name", ALL_NAMES)
def test_a_type_that_is_asked_for_equals_a_cast(name, checkpoint):
    processor = MultiModalProcessor.from_pretrained(checkpoint(name))
    prompts = [user(image(photo(300, 120)), image(photo(70, 90)), "?")]
    if "video" in processor.get_mm_max_tokens_per_item(100):
        second_length = 4 if name == "llava_onevision" else 2  # its model takes clips of one length
        prompts.append(user(video([photo(64, 48)] * 4), video([photo(48, 64)] * second_length), "?"))

    for prompt in prompts:
        inputs = processor([prompt])
        usual = inputs.to_transformers()
        for dtype in (torch.bfloat16, torch.float16, torch.float32):
            for key, tensor in inputs.to_transformers(dtype=dtype).items():
                if isinstance(tensor, list):
                    assert tensor == usual[key], key
                    continue
                expected = usual[key].to(dtype) if key.startswith("pixel_values") else usual[key]
                assert tensor.dtype == expected.dtype, key
                assert torch.equal(tensor, expected), key


def test_another_type_is_refused(checkpoint):
    inputs = MultiModalProcessor.from_pretrained(checkpoint("qwen2_vl"))([user("Hi")])
    with pytest.raises(OptionError, match="dtype must be one of float32, bfloat16, float16"):
        inputs.to_transformers(dtype=torch.int8)
