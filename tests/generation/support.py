"""Conversations, engines and transformers' own answers."""

from functools import cache

import numpy as np
import torch
from transformers import AutoModelForImageTextToText

from mmproc import Engine, GenerationConfig, MultiModalProcessor
from mmproc.generation.device.sampling import choose
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media import photo

QWEN = "qwen2_5_vl"


def image(seed=0, width=150, height=100):
    return {"type": "image", "image": photo(width, height, seed)}


def video(seed=0, frames=5):
    return {"type": "video", "video": np.stack([photo(96, 64, seed + i) for i in range(frames)]), "fps": 2}


def chat(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return [{"role": "user", "content": content}]


def chats(name):
    """Text alone, images, and for a family that has it, video alone and among images."""
    found = [
        chat("Say something."),
        chat(image(), "What is this?"),
        chat(image(), "And what colour is it?"),
        chat("Compare", image(1, 90, 200), "with", image(2), "please."),
    ]
    if name not in ("paddleocr_vl", "idefics3"):
        found += [chat(video(), "What happens?"), chat(image(3), video(4, 4), image(5, 60, 60), "And here?")]
    return found


@cache
def processor(name):
    return MultiModalProcessor.from_pretrained(tiny_checkpoint(name))


@cache
def prompts(name):
    return [processor(name)(messages) for messages in chats(name)]


def new_engine(name=QWEN, device="cpu", dtype=None, **options):
    return Engine.from_pretrained(processor(name), device, dtype, **options)


@cache
def shared_engine(name=QWEN):
    return new_engine(name)


@cache
def reference_model(folder, device="cpu"):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).to(device)


def reference_output(folder, inputs, device="cpu", **options):
    arguments = {name: tensor.to(device) for name, tensor in inputs.to_transformers().items()}
    return reference_model(folder, device).generate(
        **arguments, use_cache=True, return_dict_in_generate=True, **options
    )


def reference_tokens(folder, inputs, **options):
    return reference_output(folder, inputs, **options).sequences[0, len(inputs) :].tolist()


def reference_logits(name, inputs, token_ids=()):
    """The next token's logits from one uncached pass of the stock model."""
    with torch.no_grad():
        model = reference_model(tiny_checkpoint(name))
        return model(**inputs.with_tokens(token_ids).to_transformers(), use_cache=False).logits[0, -1]


def answer(engine, prompt, **options):
    (result,) = engine.generate([prompt], GenerationConfig(**options))
    assert result.error is None, result.error
    return result


def finish(engine):
    results = {}
    while engine.num_unfinished:
        results |= {output.request_id: output.result for output in engine.step() if output.result}
    return results


def all_tokens(results):
    assert [result.error for result in results] == [None] * len(results)
    return [[output.token_ids for output in result.outputs] for result in results]


def assert_idle(engine):
    info = engine.info
    assert info.free_pages + info.cached_pages == info.num_pages
    assert engine.num_unfinished == 0


def script(engine, monkeypatch, text):
    """Make the model prefer these tokens, in turn, and after them the EOS."""
    wanted = iter(engine.processor.tokenizer.encode(text))

    def biased(logits, sequences):
        logits[:, next(wanted, engine.processor.eos_token_ids[0])] += 1000
        return choose(logits, sequences)

    monkeypatch.setattr("mmproc.generation.device.runner.choose", biased)
