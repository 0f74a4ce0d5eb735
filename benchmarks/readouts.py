"""Labels beside one generated token, and `mmproc embed` beside sentence-transformers, on 1080p photos."""

from __future__ import annotations

import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import media
from benchmarks.harness import Settings, duration, print_table, ratio, time_in_turn
from mmproc import Engine, GenerationConfig
from mmproc.batch import embed, read_results
from tests.support.retrieval import write_embedder

BATCH_SIZE = 4
PIXELS_A_TOKEN = 32 * 32
LABELS = [
    "person", "animal", "drink", "rocket", "motorcycle", "landscape", "street sign", "microscope slide",
    "kitchen", "hot air balloon",
]  # fmt: skip


def labels_row(name: str, model: str, rounds: int, **options: object) -> list[str]:
    """Every cache is off, so each call reads the photo and computes the whole prompt."""
    photo = {"type": "image", "image": media.jpeg(1920, 1080)}
    question = {"type": "text", "text": f"Which is this: {', '.join(LABELS)}?"}
    conversations = [[{"role": "user", "content": [photo, question]}]]
    uncached = {"cache": False, "prefix_cache": False, "vision_cache_bytes": 0}
    with Engine.from_pretrained(model, "cpu", **uncached, **options) as engine:
        peers = {
            "token": lambda: engine.generate(conversations, GenerationConfig(max_new_tokens=1)),
            "labels": lambda: engine.classify(conversations, LABELS),
        }
        for call in peers.values():
            (result,) = call()
            assert result.error is None, result.error
        seconds = time_in_turn(peers, rounds)
    return [name, *map(duration, seconds.values()), ratio(seconds["labels"] / seconds["token"])]


def vectors_row(name: str, most_tokens: int, count: int, rounds: int) -> list[str]:
    """Each time is of a whole run, from loading the model. The photos repeat, so every cache is off."""
    from sentence_transformers import SentenceTransformer

    photos = [str(media.jpeg(1920, 1080, number % 4)) for number in range(count)]
    size = {"shortest_edge": PIXELS_A_TOKEN, "longest_edge": most_tokens * PIXELS_A_TOKEN}
    uncached = {"cache": False, "engine_options": {"prefix_cache": False, "vision_cache_bytes": 0}}
    theirs, ours = [], []
    with tempfile.TemporaryDirectory() as scratch:
        model = write_embedder(Path(scratch, "model"), image={"size": size})
        for number in range(rounds):
            started = time.perf_counter()
            expected = SentenceTransformer(str(model), device="cpu").encode(photos, batch_size=BATCH_SIZE)
            theirs.append(count / (time.perf_counter() - started))

            output, started = Path(scratch, f"{number}.jsonl"), time.perf_counter()
            embed(model, [{"image": photo} for photo in photos], output, device="cpu", **uncached)
            ours.append(count / (time.perf_counter() - started))
            np.testing.assert_allclose(read_results(output)["vector"].to_pylist(), expected, atol=1e-4)
    return [name, f"{median(theirs):.1f}", f"{median(ours):.1f}", ratio(median(ours) / median(theirs))]


def run(settings: Settings) -> None:
    smolvlm, one_tile = settings.checkpoint("smolvlm"), {"do_image_splitting": False}
    rows = [labels_row("SmolVLM2-256M, one tile", smolvlm, settings.rounds(5), mm_processor_kwargs=one_tile)]
    if not settings.quick:
        rows.insert(0, labels_row("SmolVLM2-256M, 13 tiles", smolvlm, 2))
    print_table("Labels: a 1080p photo", ["Model", "One token", "Ten labels", "Ratio"], rows)

    cases = [("64", 64, 500), ("256", 256, 300), ("2,040, the whole photo", 4096, 12)]
    if settings.quick:
        cases = [("64", 64, 40)]
    rows = [vectors_row(*case, settings.rounds(2)) for case in cases]
    header = ["Most tokens a photo", "sentence-transformers", "mmproc embed", "Ratio"]
    print_table("Vectors: 1080p photos a second, a tiny Qwen3-VL", header, rows)
