"""The tiny checkpoints are only a useful reference if wrong inputs change their answers."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.checkpoints import NAMES
from tests.support.media import photo


@pytest.mark.parametrize("name", NAMES)
def test_greedy_output_depends_on_the_image_and_on_each_position_axis(checkpoint, name):
    processor = AutoProcessor.from_pretrained(checkpoint(name))
    model = AutoModelForImageTextToText.from_pretrained(checkpoint(name))

    def encode(seed):
        parts = [{"type": "image", "image": photo(150, 100, seed)}, {"type": "text", "text": "What is it?"}]
        chat = [{"role": "user", "content": parts}]
        return processor.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )

    @torch.no_grad()
    def greedy(inputs, positions):
        output = model(**inputs, position_ids=positions, use_cache=True)
        tokens = []
        for step in range(1, 9):
            tokens.append(output.logits[:, -1:].argmax(-1))
            position = torch.full_like(positions[..., :1], int(right.max()) + step)
            output = model(tokens[-1], position_ids=position, past_key_values=output.past_key_values)
        return torch.cat(tokens, 1).tolist()

    inputs = encode(0)
    if hasattr(model.model, "get_rope_index"):
        right, _ = model.model.get_rope_index(**inputs)
    else:
        right = torch.arange(inputs["input_ids"].shape[1])[None]
    answer = greedy(inputs, right)

    assert len(set(answer[0])) > 3
    assert greedy(encode(1), right) != answer
    for axis in range(len(right)):
        wrong = right.clone()
        wrong[axis] += (inputs["input_ids"] == model.config.image_token_id).reshape(wrong[axis].shape)
        assert greedy(inputs, wrong) != answer, f"axis {axis}"
