"""transformers' answer for a conversation, and the comparison with ours."""

import copy
from functools import cached_property

import numpy as np

from mmproc import MultiModalProcessor


def user(*parts):
    return {
        "role": "user",
        "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts],
    }


def image(source, **options):
    return {"type": "image", "image": source, **options}


def video(source, **options):
    return {"type": "video", "video": source, **options}


class Reference:
    def __init__(self, name, folder):
        from transformers import AutoProcessor

        self.name, self.folder = name, folder
        self.theirs = AutoProcessor.from_pretrained(folder)
        self.ours = MultiModalProcessor.from_pretrained(folder, cache=False)
        self.tiled = name in ("smolvlm", "idefics3")
        self.takes_video = name not in ("paddleocr_vl", "idefics3")

    @cached_property
    def _model(self):
        import torch
        from transformers import AutoConfig, AutoModelForImageTextToText

        with torch.device("meta"):  # positions need no weights
            return AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(self.folder)).model

    def positions(self, tensors):
        return self._model.get_rope_index(**tensors)[0][:, 0].numpy()

    def expected(self, messages, processor_kwargs=None, add_generation_prompt=True, **template_kwargs):
        messages = copy.deepcopy(messages)
        for message in messages:  # PaddleOCR's template drops string content
            if self.name == "paddleocr_vl" and isinstance(message["content"], str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        return self.theirs.apply_chat_template(
            messages,
            add_generation_prompt=add_generation_prompt,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=copy.deepcopy(processor_kwargs),
            **template_kwargs,
        )

    def video_kwargs(self, metadata, **sampling):
        """What makes transformers sample and bound a video as its maker does."""
        cap = {"cap_pixels_per_frame": True} if self.name.startswith("qwen") else {}
        default = {"fps": None} if "num_frames" in sampling and not self.tiled else {}
        return {
            "video_metadata": copy.deepcopy(metadata),
            "do_sample_frames": True,
            **cap,
            **default,
            **sampling,
        }

    def check(self, messages, expected, **options):
        """Our result for `messages` equals `expected`. Returns it."""
        inputs = self.ours(messages, **options)
        got = inputs.to_transformers()
        assert got.keys() == expected.keys()
        for key, tensor in expected.items():
            assert (got[key].shape, got[key].dtype) == (tensor.shape, tensor.dtype), key
            assert float((got[key] - tensor).abs().max()) <= 1e-6, key
        if self.tiled:
            positions = np.tile(np.arange(len(inputs)), (3, 1))
            placeholders = inputs.input_ids == self.theirs.image_token_id
            assert np.array_equal(inputs.token_type_ids > 0, placeholders)
        else:
            positions = self.positions(expected)
        assert np.array_equal(inputs.position_ids, positions)
        assert self.ours.count_tokens(messages, **options) == len(inputs)
        assert self.ours.mm_num_tokens(inputs.grid_thw) == [item.num_tokens for item in inputs.items]
        return inputs
