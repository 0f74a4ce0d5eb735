"""Files to answers: the engine beside transformers' `generate` on one padded batch, with cold caches.

SmolVLM2-256M's real weights run on the CPU, in float32. gpu_check.py measures a GPU.
"""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from benchmarks import media
from benchmarks.harness import Settings, duration, print_table, ratio
from mmproc import Engine, GenerationConfig, MultiModalProcessor

QUESTIONS = (
    "Describe this picture in detail.",
    "What colours stand out?",
    "Write a short story about what you see here, for a child who cannot fall asleep.",
    "List the objects.",
)

_seeds = itertools.count(100)  # no picture comes twice, so no workload finds another's in a cache


@dataclass(frozen=True)
class Workload:
    name: str
    conversations: list[list[dict[str, Any]]]
    lengths: Sequence[int]


def workload(name: str, sizes: Sequence[Sequence[int]], lengths: Sequence[int]) -> Workload:
    """One request for each answer length, taking the pictures in turn."""
    paths = [str(media.jpeg(width, height, next(_seeds))) for width, height in sizes]
    conversations = []
    for index in range(len(lengths)):
        question = QUESTIONS[(index + index // len(paths)) % len(QUESTIONS)]
        parts = [{"type": "image", "path": paths[index % len(paths)]}, {"type": "text", "text": question}]
        conversations.append([{"role": "user", "content": parts}])
    return Workload(name, conversations, lengths)


def _options(length: int) -> dict[str, Any]:
    """Both peers decode greedily, and neither may end an answer before its length."""
    return {"min_new_tokens": length, "max_new_tokens": length, "do_sample": False, "repetition_penalty": 1.0}


def stock_answers(
    model: Any, processor: Any, work: Workload, media_options: dict[str, Any]
) -> list[list[int]]:
    inputs = processor.apply_chat_template(
        work.conversations,
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
        processor_kwargs={"padding": True, **media_options},
    ).to(model.device)
    longest = max(work.lengths)
    output = model.generate(**inputs, **_options(longest))[:, -longest:].tolist()
    return [row[:length] for row, length in zip(output, work.lengths, strict=True)]


def engine_answers(engine: Engine, work: Workload) -> list[list[int]]:
    configs = [GenerationConfig(**_options(length)) for length in work.lengths]
    return [result.token_ids for result in engine.generate(work.conversations, configs)]


class Peers:
    """transformers and the engine, each with its own copy of a model in float32."""

    def __init__(self, folder: str, model: Any, media_options: dict[str, Any], **engine_options: Any) -> None:
        self.model = model.eval()
        self.processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="left")
        self.media_options = media_options
        ours = MultiModalProcessor.from_pretrained(folder, mm_processor_kwargs=media_options)
        self.engine = Engine(copy.deepcopy(model), ours, **engine_options)

    def theirs(self, work: Workload) -> list[list[int]]:
        return stock_answers(self.model, self.processor, work, self.media_options)

    def ours(self, work: Workload) -> list[list[int]]:
        return engine_answers(self.engine, work)

    def measure(self, work: Workload) -> list[str]:
        seconds, answers = [], []
        for peer in (self.theirs, self.ours):
            start = time.perf_counter()
            answers.append(peer(work))
            seconds.append(time.perf_counter() - start)
        if list(map(len, answers[1])) != list(work.lengths) or answers[0] != answers[1]:
            raise AssertionError(f"the answers differ on {work.name}")
        rates = [f"{duration(s)}, {sum(work.lengths) / s:,.1f} tokens/s" for s in seconds]
        return [work.name, *rates, ratio(seconds[0] / seconds[1])]


def on_cpu(settings: Settings) -> tuple[str, Peers, list[Workload]]:
    folder = settings.checkpoint("smolvlm")
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    size = [(640, 480)]
    work = [workload("1 image, 2 new tokens", size, [2])]
    if not settings.quick:
        work += [
            workload("4 images with 4 questions each, 24 new tokens", size * 4, [24] * 16),
            workload("8 distinct images, 4 to 192 new tokens", size * 8, [4, 8, 12, 16, 24, 48, 96, 192]),
        ]
    title = f"SmolVLM2-256M, float32, no image splitting, {torch.get_num_threads()} CPU threads"
    return title, Peers(folder, model, {"do_image_splitting": False}), work


def run(settings: Settings) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    title, peers, work = on_cpu(settings)
    warm_up, *rows = map(peers.measure, work)
    print_table(f"Generation: {title}", ["Work", "transformers", "mmproc", "Speed-up"], rows or [warm_up])
