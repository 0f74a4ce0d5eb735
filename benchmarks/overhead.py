"""The fixed cost of a request and of a job's row, on pictures so small that decoding is next to nothing."""

from __future__ import annotations

import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from PIL import Image

from benchmarks.harness import Settings, duration, on_cores, print_table
from benchmarks.peers import load_mmproc
from mmproc import MultiModalProcessor
from mmproc.batch import preprocess
from tests.support.media import photo

QUESTION = "Describe what you see."
SIDE = 32


def write_pictures(folder: Path, count: int) -> None:
    picture = Image.fromarray(photo(400, 400))
    for number in range(count):
        top, left = divmod(number, 340)
        picture.crop((left, top, left + SIDE, top + SIDE)).save(folder / f"{number}.jpg")


def chat(path: Path, text: str) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": str(path)}, {"type": "text", "text": text}]
    return [{"role": "user", "content": parts}]


def count_calls(processor: MultiModalProcessor, messages: list[dict[str, Any]]) -> list[str]:
    events = Counter[str]()

    def note(_frame: object, event: str, _argument: object) -> None:
        events[event] += 1

    sys.setprofile(note)
    processor(messages)
    sys.setprofile(None)
    return [f"{events['call']:,}", f"{events['call'] + events['c_call']:,}"]


def run_requests(model: str, folder: Path) -> None:
    processor = load_mmproc(model, 1)
    for text in ("Who?", "Where?", "When?", QUESTION):
        processor(chat(folder / "0.jpg", text))
    rows = [
        ["The same question of another picture", *count_calls(processor, chat(folder / "1.jpg", QUESTION))],
        ["Another question", *count_calls(processor, chat(folder / "2.jpg", "What is it?"))],
    ]
    print_table("Calls for one request", ["Request", "Python functions", "With built-in ones"], rows)


def run_job(model: str, pictures: Path, count: int, output: Path) -> None:
    rows = []
    for name in ("From the start", "Resumed, with nothing left to do"):
        started = time.perf_counter()
        summary = preprocess(model, pictures, output, prompt=QUESTION, workers=1)
        seconds = time.perf_counter() - started
        if summary.rows != count or summary.errors:
            raise AssertionError(f"not all {count} rows succeeded: {summary}")
        rows.append([name, duration(seconds), f"{count / seconds:,.0f}"])
    print_table("Tiny pictures, one worker", [f"`preprocess` on {count:,}", "Time", "Rows a second"], rows)


def run(settings: Settings) -> None:
    model, count = settings.checkpoint("qwen2_5_vl"), 200 if settings.quick else 10_000
    with tempfile.TemporaryDirectory() as folder, on_cores(2):
        pictures = Path(folder, "pictures")
        pictures.mkdir()
        write_pictures(pictures, count)
        run_requests(model, pictures)
        run_job(model, pictures, count, Path(folder, "shards"))
