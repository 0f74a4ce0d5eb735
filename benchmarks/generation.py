"""Files to answers: the engine beside transformers' `generate` on one padded batch, with cold caches.

With a GPU: random bfloat16 weights at Qwen2.5-VL-3B's size. Without: SmolVLM2-256M's real weights in float32.
"""

from __future__ import annotations

import copy
import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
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
TEXT_3B = {
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_hidden_layers": 36,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "vocab_size": 151936,
    "max_position_embeddings": 128000,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
VISION_3B = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 2048}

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


class Peers:
    """Both decode greedily, and neither may end an answer before its length."""

    def __init__(self, folder: str, model: Any, media_options: dict[str, Any], **engine_options: Any) -> None:
        self.model = model.eval()
        self.processor = transformers.AutoProcessor.from_pretrained(folder, padding_side="left")
        self.media_options = media_options
        ours = MultiModalProcessor.from_pretrained(folder, mm_processor_kwargs=media_options)
        self.engine = Engine(copy.deepcopy(model), ours, **engine_options)

    def theirs(self, work: Workload) -> list[list[int]]:
        inputs = self.processor.apply_chat_template(
            work.conversations,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True, **self.media_options},
        ).to(self.model.device)
        longest = max(work.lengths)
        output = self.model.generate(**inputs, **self._options(longest))[:, -longest:].tolist()
        return [row[:length] for row, length in zip(output, work.lengths, strict=True)]

    def ours(self, work: Workload) -> list[list[int]]:
        configs = [GenerationConfig(**self._options(length)) for length in work.lengths]
        return [result.token_ids for result in self.engine.generate(work.conversations, configs)]

    @staticmethod
    def _options(length: int) -> dict[str, Any]:
        return {
            "min_new_tokens": length,
            "max_new_tokens": length,
            "do_sample": False,
            "repetition_penalty": 1.0,
        }

    def measure(self, work: Workload) -> list[str]:
        seconds, answers = [], []
        for peer in (self.theirs, self.ours):
            start = time.perf_counter()
            answers.append(peer(work))
            seconds.append(time.perf_counter() - start)
        # In bfloat16, random weights leave the likeliest tokens too near each other to compare.
        exact = self.model.dtype == torch.float32
        if list(map(len, answers[1])) != list(work.lengths) or (exact and answers[0] != answers[1]):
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


def on_gpu(settings: Settings) -> tuple[str, Peers, list[Workload]]:
    folder = settings.checkpoint("qwen2_5_vl")
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT_3B, vision_config=VISION_3B, tie_word_embeddings=True
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which slows transformers
    random = np.random.default_rng(0)

    def sizes(count: int) -> list[list[int]]:
        return random.integers(320, 1024, (count, 2)).tolist()

    work = [workload("8 distinct images, 8 new tokens", sizes(8), [8] * 8)]
    if not settings.quick:
        mixed = random.permutation(np.geomspace(16, 512, 128).round().astype(int)).tolist()
        work += [
            workload("128 distinct images, 16 to 512 new tokens", sizes(128), mixed),
            workload("32 distinct images, 128 new tokens", sizes(32), [128] * 32),
            workload("1 image, 128 new tokens", sizes(1), [128]),
        ]
    title = f"random weights at Qwen2.5-VL-3B's size, bfloat16, {torch.cuda.get_device_name()}"
    return title, Peers(folder, model, {}, kv_cache_tokens=1 << 18), work  # leaves transformers its memory


def run(settings: Settings) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    title, peers, work = (on_gpu if torch.cuda.is_available() else on_cpu)(settings)
    warm_up, *rows = map(peers.measure, work)
    print_table(f"Generation: {title}", ["Work", "transformers", "mmproc", "Speed-up"], rows or [warm_up])
