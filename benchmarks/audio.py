"""Sound from a file to a model's tensors, against transformers; and the windows of a long recording."""

from __future__ import annotations

import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers.audio_utils import load_audio as load_with_transformers

from benchmarks.harness import (
    Settings,
    added_memory,
    duration,
    megabytes,
    on_cores,
    print_table,
    ratio,
    time_in_turn,
)
from mmproc import load_audio
from tests.support.hearing import Hearer, hearer, question
from tests.support.sounds import RATE, encoded, noisy, wav

FAMILIES = {"Gemma 4": "gemma4", "Qwen2.5-Omni": "qwen2_5_omni", "Qwen3-Omni": "qwen3_omni_moe"}
CD_RATE = 44_100
WINDOW_SECONDS = 60


def speech_like(seconds: float, rate: int) -> np.ndarray:
    return load_audio((noisy(seconds), RATE), rate)


def compare(model: Hearer, path: Path, rounds: int) -> list[str]:
    """Resampling has no one reference, so the check gives transformers the samples that mmproc read."""

    def theirs(source: object) -> dict[str, torch.Tensor]:
        messages = question({"type": "audio", "audio": source})
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True}
        return dict(model.theirs.apply_chat_template(messages, **options, return_tensors="pt"))

    processor, messages = model.processor(num_threads=1), question({"type": "audio", "audio": path})
    hearing, extractor = processor._pipeline.family.hearing, model.theirs.feature_extractor
    settings = {"sampling_rate": RATE, **getattr(model.theirs, "audio_kwargs", {})}

    def our_features() -> None:
        samples = load_audio(path)
        plan = hearing.plan(len(samples), len(samples))
        hearing.fill(samples, plan, np.empty(plan.shape, np.float32))

    peers = {
        "their features": lambda: extractor([load_with_transformers(str(path))], **settings),
        "our features": our_features,
        "their request": partial(theirs, str(path)),
        "our request": lambda: processor(messages).to_transformers(),
    }
    torch.testing.assert_close(peers["our request"](), theirs(load_audio(path)), rtol=0, atol=1e-4)
    assert torch.equal(peers["our request"]()["input_ids"], peers["their request"]()["input_ids"])
    their_time, our_time, their_request, our_request = time_in_turn(peers, rounds).values()
    return [
        duration(their_time),
        duration(our_time),
        ratio(their_time / our_time),
        ratio(their_request / our_request),
    ]


def windows(path: Path, count: int, rounds: int) -> list[str]:
    """A request for each of three windows, with a cache that holds none of them."""
    processor = hearer("gemma4").processor(num_threads=1)

    def read(number: int) -> None:
        times = {"start_time": (number - 1) * WINDOW_SECONDS, "end_time": number * WINDOW_SECONDS}
        processor(question({"type": "audio", "audio": path, **times}))

    started = time.perf_counter()
    read(1)
    first_call = time.perf_counter() - started
    times = time_in_turn({str(number): partial(read, number) for number in (1, 10, count)}, rounds)
    return [
        duration(first_call),
        *map(duration, times.values()),
        megabytes(added_memory(lambda: read(count))),
    ]


def run(settings: Settings) -> None:
    torch.set_num_threads(1)
    rounds, minutes = settings.rounds(7), 12 if settings.quick else 120
    with TemporaryDirectory() as name, on_cores(1):
        minute = speech_like(WINDOW_SECONDS, CD_RATE)
        bare_minute = encoded(minute, CD_RATE, "mp3", "libmp3lame", write_xing="0", id3v2_version="0")
        contents = {
            "5 s WAV, 16 kHz mono": wav(noisy(5)),
            "30 s MP3, 44.1 kHz stereo": encoded(minute[: 30 * CD_RATE], CD_RATE, "mp3", "libmp3lame"),
            "long": bare_minute * minutes,
        }
        *short, long = paths = [Path(name, file) for file in ("short.wav", "short.mp3", "long.mp3")]
        for path, data in zip(paths, contents.values(), strict=True):
            path.write_bytes(data)
        rows = [
            [label, family, *compare(hearer(model_type), path, rounds)]
            for label, path in zip(contents, short, strict=False)
            for family, model_type in FAMILIES.items()
        ]
        print_table(
            "Audio", ["File", "Model", "transformers", "mmproc", "Speed-up", "As a whole request"], rows
        )
        header = ["File", "First request", "Window 1", "Window 10", "Last window", "Added memory"]
        print_table(
            "Windows of a recording", header, [[f"{minutes} min MP3", *windows(long, minutes, rounds)]]
        )
