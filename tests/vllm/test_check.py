"""The start-up check of the direct route, against a real vLLM's front end. No engine runs."""

from dataclasses import replace

import pytest

from mmproc.checkpoint.files import Checkpoint
from mmproc.interop.vllm import routes
from mmproc.interop.vllm.launch import engine_arguments, load_renderer
from tests.vllm.support import NEEDS_VLLM, SMALL, wide_checkpoint

pytestmark = NEEDS_VLLM


@pytest.fixture(scope="module")
def disagreement():
    checkpoint = Checkpoint.open(wide_checkpoint("qwen2_5_vl"))
    renderer = load_renderer(engine_arguments(checkpoint, SMALL))
    return lambda: routes.disagreement(checkpoint, lambda: renderer)


def changed(name, change):
    def spoil(prompt, modality):
        field = prompt["mm_kwargs"][modality][0][name]
        field.data = change(field.data)

    return spoil


def shifted(prompt, modality):
    (span,) = spans = prompt["mm_placeholders"][modality]
    spans[0] = replace(span, offset=span.offset + 1)


def test_the_installed_release_agrees(disagreement):
    assert disagreement() is None


@pytest.mark.parametrize(
    ("modality", "spoil", "words"),
    [
        ("image", changed("pixel_values", lambda data: data.float()), "the type of pixel_values"),
        ("image", changed("pixel_values", lambda data: data.flip(0)), "the values of pixel_values"),
        ("image", changed("pixel_values", lambda data: data[1:]), "the shape of pixel_values"),
        ("image", changed("image_grid_thw", lambda data: data[[0, 2, 1]]), "the values of image_grid_thw"),
        ("image", lambda prompt, _: prompt["prompt_token_ids"].pop(), "its tokens"),
        ("image", shifted, "its tokens"),
        (
            "video",
            changed("pixel_values_videos", lambda data: data.flip(1)),
            "the values of pixel_values_videos",
        ),
        ("video", changed("second_per_grid_ts", lambda data: data * 2), "the values of second_per_grid_ts"),
        ("video", lambda prompt, _: prompt["mm_kwargs"]["video"][0].pop("video_grid_thw"), "video_grid_thw"),
    ],
)
def test_a_wrong_tensor_is_caught(disagreement, monkeypatch, modality, spoil, words):
    from mmproc.interop.vllm import tensors

    def spoilt(inputs, model_config, right=tensors.direct_prompt):
        prompt = right(inputs, model_config)
        if inputs.items[0].modality == modality:
            spoil(prompt, modality)
        return prompt

    monkeypatch.setattr(tensors, "direct_prompt", spoilt)
    reason = disagreement()
    assert f"sample {modality}" in reason and words in reason
