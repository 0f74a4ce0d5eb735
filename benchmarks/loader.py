"""Training samples a second from a `DataLoader` over 1080p JPEGs."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image
from torch.utils.data import DataLoader

from benchmarks import media
from benchmarks.harness import Settings, headline, print_table, ratio, require_equal
from benchmarks.peers import Transformers, load_mmproc
from mmproc import AutoProcessor, Collator

MODELS = {"qwen2_5_vl": "Qwen2.5-VL", "qwen3_vl": "Qwen3-VL", "smolvlm": "SmolVLM2"}
SOURCES: dict[str, Callable[[Path], Any]] = {"path": str, "PIL": Image.open}
WORKERS, BATCH_SIZE, PHOTOS = 2, 4, 8
WARM_UP_BATCHES, TIMED_BATCHES = 4 * WORKERS, 6 * WORKERS


@dataclass(frozen=True)
class Photos:
    """A dataset of questions about the photos, each with its answer. A worker opens the file."""

    paths: Sequence[Path]
    source: Callable[[Path], Any]

    def __len__(self) -> int:
        return BATCH_SIZE * (WARM_UP_BATCHES + TIMED_BATCHES)

    def __getitem__(self, index: int) -> list[dict[str, Any]]:
        image = {"type": "image", "image": self.source(self.paths[index % len(self.paths)])}
        answer = "A collage of photographs. " * (1 + index % 4) + "That is all."
        return [
            {"role": "user", "content": [image, {"type": "text", "text": "Describe what you see."}]},
            {"role": "assistant", "content": [{"type": "text", "text": answer}]},
        ]


def usual_collate(processor: Any, examples: list[Any]) -> dict[str, Any]:
    """What fine-tuning scripts write by hand. It labels all but the padding, which is the least work."""
    padding = {"padding": True, "padding_side": "right"}
    batch = processor.apply_chat_template(
        examples, tokenize=True, return_dict=True, return_tensors="pt", processor_kwargs=padding
    )
    return {**batch, "labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def samples_a_second(dataset: Photos, collate: Callable[[list[Any]], Any]) -> float:
    """In the steady state, as the training process receives them."""
    batches = iter(DataLoader(dataset, BATCH_SIZE, num_workers=WORKERS, collate_fn=collate))
    for _ in range(WARM_UP_BATCHES):
        next(batches)
    start = time.perf_counter()
    for _ in range(TIMED_BATCHES):
        next(batches)
    return BATCH_SIZE * TIMED_BATCHES / (time.perf_counter() - start)


def measure(checkpoint: str, rounds: int) -> dict[tuple[str, str], float]:
    """By peer and kind of source."""
    paths = [media.jpeg(1920, 1080, seed) for seed in range(PHOTOS)]
    peers = {
        "transformers": partial(usual_collate, Transformers(checkpoint, threads=1).processor),
        "AutoProcessor": partial(usual_collate, AutoProcessor.from_pretrained(checkpoint)),
        "Collator": Collator(load_mmproc(checkpoint, threads=1)),
    }
    examples = [Photos(paths, str)[index] for index in range(2)]
    expected = {**peers["transformers"](examples), "labels": 0}  # the collator labels only the answers
    for collate in peers.values():
        require_equal({**collate(examples), "labels": 0}, expected)

    rates: dict[tuple[str, str], list[float]] = {(peer, kind): [] for kind in SOURCES for peer in peers}
    for _ in range(rounds):
        for (peer, kind), found in rates.items():
            found.append(samples_a_second(Photos(paths, SOURCES[kind]), peers[peer]))
    return {key: statistics.median(found) for key, found in rates.items()}


def run(settings: Settings) -> None:
    columns = [(peer, kind) for peer in ("Collator", "AutoProcessor") for kind in SOURCES]
    rows, gains = [], []
    for family, title in MODELS.items():
        rates = measure(settings.checkpoint(family), settings.rounds(3))
        baseline = max(rates["transformers", kind] for kind in SOURCES)
        gains += [rates[column] / baseline for column in columns]
        ours = [f"{rates[column]:.0f} ({ratio(rates[column] / baseline)})" for column in columns]
        rows.append([title, f"{baseline:.1f}", *ours])
    header = ["Model", "transformers, at best", *(f"`{peer}`, {kind}" for peer, kind in columns)]
    print_table("Training samples a second", header, rows)
    headline("Training batches", ratio(statistics.geometric_mean(gains)))
