"""Each family's hand-off, against vLLM's own processor in the same engine."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pytest
from PIL import Image

from mmproc import MultiModalProcessor
from mmproc.errors import ContextLengthError, OptionWarning
from mmproc.families.table import FAMILIES
from mmproc.interop.vllm import Handoff, routes
from mmproc.registry import family_name
from tests.support.families import QUIRKS
from tests.support.media import photo
from tests.vllm.support import NEEDS_VLLM, answer, makers_checkpoint, running, wide_checkpoint

pytestmark = NEEDS_VLLM

WITH_VIDEO = [
    "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "glm4v", "glm46v",
    "glm4v_moe", "glm_ocr", "gemma4", "gemma4_unified", "internvl", "llava_onevision", "minicpmv4_6",
    "smolvlm", "glm46v_moe",
]  # fmt: skip
NAMES = [
    *WITH_VIDEO, "gemma3", "idefics3", "lfm2_vl", "llama4", "llava", "llava_next", "pixtral", "mistral3",
    "paddleocr_vl",
]  # fmt: skip
CASES = {
    "image": [photo(1000, 700)],
    "images": [photo(700, 400, seed=1), photo(120, 200, seed=2)],
    "video": [np.stack([photo(128, 96, seed) for seed in range(6)])],
}
CASES["image and video"] = [CASES["images"][1], *CASES["video"]]
# Where vLLM's processor lays out another prompt than transformers', or has none, the model is the reference.
UNLIKE_TRANSFORMERS = {
    "llava_onevision": ["images"],  # it tiles each of several images
    "smolvlm": ["video", "image and video"],
}


class Setup(NamedTuple):
    name: str
    processor: MultiModalProcessor
    engine: Any


def folder_of(name):
    return makers_checkpoint(name) or wide_checkpoint(name)


@pytest.fixture(scope="module", params=NAMES)
def setup(request):
    processor = MultiModalProcessor.from_pretrained(folder_of(request.param))
    options = {
        "dtype": "float32" if request.param in UNLIKE_TRANSFORMERS else "bfloat16",
        "max_model_len": min(processor.context_length, 8192),
        "max_num_batched_tokens": 8192,  # after a warm-up on small pictures, this bounds one item's tokens
        "block_size": 32 if request.param == "llama4" else None,  # which must divide its small chunks
    }
    with running(processor, enable_prefix_caching=False, **options) as engine:
        yield Setup(request.param, processor, engine)


def modality(pixels):
    return "image" if pixels.ndim == 3 else "video"


def conversation(media):
    parts = [{"type": modality(pixels), modality(pixels): pixels} for pixels in media]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def own_prompt(setup, media):
    """What vLLM makes of the original pictures, and of transformers' rendering of the chat template."""
    from transformers import AutoProcessor

    reference = AutoProcessor.from_pretrained(setup.processor.checkpoint.folder)
    text = reference.apply_chat_template(conversation(media), add_generation_prompt=True)
    if setup.name.startswith("qwen3"):  # vLLM 0.32 keeps the template's wrapper, as older transformers did
        text = text.replace("<|vision_start|><|video_pad|><|vision_end|>", "<|video_pad|>")
    data = {}
    for pixels in media:
        frames = len(pixels)
        timing = {"fps": 2.0, "duration": frames / 2, "total_num_frames": frames, "do_sample_frames": False}
        video = pixels, timing | {"frames_indices": list(range(frames))}
        data.setdefault(modality(pixels), []).append(Image.fromarray(pixels) if pixels.ndim == 3 else video)
    prompt = {
        "prompt_token_ids": setup.processor.tokenizer.encode(text, framed=True),
        "multi_modal_data": data,
    }
    if setup.name == "mistral3":
        prompt["mm_processor_kwargs"] = {"do_pad": True}  # or it cannot take images of two sizes
    return setup.engine.renderer.render_cmpl([prompt])[0]


def transformers_answer(setup, inputs):
    import torch
    from transformers import AutoModelForImageTextToText

    model = AutoModelForImageTextToText.from_pretrained(
        setup.processor.checkpoint.folder, dtype=torch.float32
    )
    output = model.generate(
        **inputs.to_transformers(),
        max_new_tokens=6,
        do_sample=False,
        eos_token_id=[model.config.get_text_config().vocab_size],
        repetition_penalty=1,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = output.sequences[0, len(inputs) :].tolist()
    return tokens, torch.cat(output.logits).log_softmax(-1).topk(3).values.numpy()


@pytest.mark.parametrize("case", CASES)
def test_the_answer_is_that_of_vllms_own_processor(setup, case):
    if "video" in case and setup.name not in WITH_VIDEO:
        pytest.skip("the family takes no video")
    handoff = Handoff(setup.processor, setup.engine)
    assert handoff.is_direct
    inputs = setup.processor(conversation(CASES[case]))
    tokens, logprobs = answer(setup.engine, handoff.prompt(inputs))

    if case in UNLIKE_TRANSFORMERS.get(setup.name, ()):
        expected_tokens, expected_logprobs = transformers_answer(setup, inputs)
    else:
        theirs = own_prompt(setup, CASES[case])
        is_text = inputs.token_type_ids == 0  # InternVL's video has another placeholder in vLLM
        assert len(theirs["prompt_token_ids"]) == len(inputs)
        assert np.array_equal(np.array(theirs["prompt_token_ids"])[is_text], inputs.input_ids[is_text])
        expected_tokens, expected_logprobs = answer(setup.engine, theirs)
    assert tokens == expected_tokens
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-3)

    # The comparison can fail: the last item's pixels do reach the answer.
    *others, last = inputs.items
    negative = replace(inputs, items=(*others, replace(last, pixels=255 - last.pixels, key="negative")))
    assert answer(setup.engine, handoff.prompt(negative))[1] != pytest.approx(logprobs, abs=1e-3)


def test_every_media_option_gives_as_many_features_as_placeholders(setup):
    """A mismatch would end the engine, and so the whole job."""
    if setup.name == "llama4":
        pytest.skip("vLLM's CPU kernel for the patch embedding fails under these options")
    messages, handoff = conversation([photo(640, 300)]), Handoff(setup.processor, setup.engine)
    quirks = QUIRKS[setup.name.replace("glm46v_moe", "glm46v")]
    calls = [{"mm_processor_kwargs": {"images_kwargs": options}} for options in quirks.image_options]
    calls.append({"max_model_len": setup.processor.count_tokens(messages) - 10, "overflow": "shrink"})
    for options in calls:
        with suppress(ContextLengthError):  # some pictures have only one size
            inputs = setup.processor(messages, **{"max_model_len": 4000} | options)
            assert np.isfinite(answer(setup.engine, handoff.prompt(inputs), length=1)[1]).all()


def test_the_ordinary_route_gives_a_prompt_of_the_same_length(setup, monkeypatch):
    if setup.name in UNLIKE_TRANSFORMERS:
        pytest.skip("vLLM's processor lays out another prompt")
    monkeypatch.setattr(routes.check, "difference", lambda *_: "some way")
    with pytest.warns(OptionWarning, match="disagree .* some way.* gets resized pictures"):
        handoff = Handoff(setup.processor, setup.engine)
    assert not handoff.is_direct
    media = CASES["image and video" if setup.name in WITH_VIDEO else "image"]
    prompt = handoff.prompt(conversation(media))
    wrapper = 2 if setup.name.startswith("qwen3") else 0
    assert len(prompt["prompt_token_ids"]) == setup.processor.count_tokens(conversation(media)) + wrapper
    assert len(answer(setup.engine, prompt)[0]) == 6


def test_every_family_that_is_handed_tensors_is_tested():
    tested = {family_name(MultiModalProcessor.from_pretrained(folder_of(name)).checkpoint) for name in NAMES}
    assert tested == {name for name, family in FAMILIES.items() if family.vllm}
