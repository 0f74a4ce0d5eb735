"""Every family's decoder in the paged back end, against transformers' `generate` in float32."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

from mmproc import Engine, GenerationConfig, MultiModalProcessor
from mmproc.models import ModelRegistry
from mmproc.registry import family_name
from tests.generation.audit import audit
from tests.generation.support import assert_idle, chat, image, video
from tests.support.families import QUIRKS

NEW_TOKENS = 8


def checkpoints():
    for name, quirks in QUIRKS.items():
        yield pytest.param(name, None, id=f"tiny-{name}")
        for folder in (name,) if quirks.makers is None else quirks.makers:
            yield pytest.param(name, folder, id=f"real-{folder}")


def mixed_prompts(processor, quirks):
    """Text, two questions about one image, two images, and a video if the family takes one."""
    stills = [
        chat("Say something."),
        chat(image(), "What is this?"),
        chat(image(), "And what colour is it, if you look at it for long enough?"),
        chat("Compare", image(1, 90, 200), "with", image(2), "please."),
    ]
    prompts = [processor(messages, mm_processor_kwargs=quirks.light) for messages in stills]
    if "video" in processor.get_mm_max_tokens_per_item(1):
        prompts.append(
            processor(chat(video(frames=4), "What happens?"), mm_processor_kwargs=quirks.light_video)
        )
    return prompts


def stock_answer(model, inputs, eos_ids):
    """The tokens, and the log-probability of each."""
    output = model.generate(
        **inputs.to_transformers(),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        repetition_penalty=1.0,
        eos_token_id=eos_ids,
        use_cache=True,
        return_dict_in_generate=True,
        output_logits=True,
    )
    tokens = output.sequences[0, len(inputs) :]
    logprobs = torch.cat(output.logits).log_softmax(1).gather(1, tokens[:, None])
    return tokens.tolist(), pytest.approx(logprobs.flatten().tolist(), abs=2e-3)


@pytest.mark.parametrize(("name", "makers"), list(checkpoints()))
def test_greedy_answers_are_transformers(checkpoint, real_configs, name, makers):
    folder = real_configs(makers) if makers else checkpoint(name)
    processor = MultiModalProcessor.from_pretrained(folder)
    if (
        family_name(processor.checkpoint) not in ModelRegistry
        or processor.checkpoint.model_type == "ernie4_5_moe_vl"
    ):
        pytest.skip("the paged back end does not run this checkpoint")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    prompts = mixed_prompts(processor, QUIRKS[name])
    expected = [stock_answer(model, inputs, list(processor.eos_token_ids)) for inputs in prompts]
    config = GenerationConfig(max_new_tokens=NEW_TOKENS, do_sample=False, repetition_penalty=1.0, logprobs=0)

    def check(engine):
        results = engine.generate(prompts, config)
        assert [result.error for result in results] == [None] * len(prompts)
        assert [(r.token_ids, [each.logprob for each in r.logprobs]) for r in results] == expected
        audit(engine._backend.scheduler)
        assert_idle(engine)
        return results

    with Engine(model, processor, max_step_tokens=2**14) as engine:
        assert engine.info.backend == "paged"
        check(engine)
        encoded = engine.info.items_encoded
        again = check(engine)
        assert engine.info.items_encoded == encoded
        assert all(
            r.usage.cached_tokens >= len(inputs) - 32 for r, inputs in zip(again, prompts, strict=True)
        )
    longest = max(map(len, prompts))
    with Engine(
        model, processor, kv_cache_tokens=longest + 16, max_step_tokens=max(13, longest // 12)
    ) as engine:
        check(engine)
