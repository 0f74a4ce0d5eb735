"""transformers' answer for a conversation, and the comparison with ours."""

import copy
from functools import cached_property

import numpy as np

from mmproc import MultiModalProcessor
from tests.support.families import QUIRKS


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
    """Our processor and transformers' for one checkpoint. `name` is the family's in tests/support."""

    def __init__(self, name, folder):
        import transformers

        self.name, self.folder, self.quirks = name, folder, QUIRKS[name]
        self.theirs = getattr(transformers, self.quirks.processor_class).from_pretrained(folder)
        self.ours = MultiModalProcessor.from_pretrained(folder, cache=False)
        self.tiled = name in ("smolvlm", "idefics3")
        self.takes_video = "video" in self.ours.get_mm_max_tokens_per_item(1)

    @cached_property
    def _model(self):
        import torch
        from transformers import AutoConfig, AutoModelForImageTextToText

        with torch.device("meta"):  # positions need no weights
            return AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(self.folder)).base_model

    def positions(self, tensors):
        """(3, N): the model's own, or 0, 1, 2… if it has no rule for them."""
        if not hasattr(self._model, "get_rope_index"):
            return np.tile(np.arange(tensors["input_ids"].shape[1]), (3, 1))
        return self._model.get_rope_index(**tensors)[0][list(self.quirks.position_axes), 0].numpy()

    def expected(self, messages, processor_kwargs=None, add_generation_prompt=True, **template_kwargs):
        messages, kwargs = copy.deepcopy((messages, processor_kwargs or {}))
        for message in messages:
            content = message.get("content")
            if isinstance(content, str) and self.quirks.needs_lists:
                message["content"] = [{"type": "text", "text": content}]
            elif isinstance(content, list) and any(part["type"] == "image" for part in content):
                kwargs = self.quirks.image_kwargs | kwargs
        return self.theirs.apply_chat_template(
            messages,
            add_generation_prompt=add_generation_prompt,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=kwargs,
            **template_kwargs,
        )

    def video_kwargs(self, metadata, **sampling):
        """What makes transformers sample and bound a video as its maker does."""
        kwargs = {"video_metadata": copy.deepcopy(metadata), "do_sample_frames": True}
        if sampling.keys() & {"fps", "num_frames"} and not self.quirks.keeps_fps:
            kwargs |= {"fps": None, "num_frames": None}
        return kwargs | self.quirks.video_kwargs | sampling

    def check(self, messages, expected, **options):
        """Our result for `messages` equals `expected`. Returns it."""
        import torch

        inputs = self.ours(messages, **options)
        got = inputs.to_transformers()
        assert got.keys() == expected.keys()
        for key, tensor in expected.items():
            if isinstance(tensor, list):
                assert got[key] == tensor, key
                continue
            assert (got[key].shape, got[key].dtype) == (tensor.shape, tensor.dtype), key
            assert torch.equal(got[key], tensor), key
        self.check_consistent(inputs, expected)
        assert self.ours.count_tokens(messages, **options) == len(inputs)
        return inputs

    def check_consistent(self, inputs, tensors):
        """The spans, token types and positions of `inputs` are those that the model finds in `tensors`."""
        types = np.zeros(len(inputs), int)
        for item in inputs.items:
            for offset, length in item.spans:
                types[offset : offset + length] = 1 if item.modality == "image" else 2
        assert np.array_equal(inputs.token_type_ids, types)
        placeholders = [getattr(self._model.config, f"{kind}_token_id", None) for kind in ("image", "video")]
        assert [token in placeholders for token in inputs.input_ids.tolist()] == (types > 0).tolist()
        assert np.array_equal(inputs.position_ids, self.positions(tensors))
        if self.quirks.grid_gives_tokens:
            assert self.ours.mm_num_tokens(inputs.grid_thw) == [item.num_tokens for item in inputs.items]
