"""The engine beside vLLM, on the CPU, with SmolVLM2-256M's real weights and one tile.

Each runs in a process of its own, and they take turns. MMPROC_BENCHMARKS_VLLM names a virtual environment
that has vLLM for the CPU.
"""

from __future__ import annotations

import ctypes.util
import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks import media
from benchmarks.harness import Settings, duration, headline, print_table, ratio
from mmproc.cores import available_cores
from mmproc.generation.device.devices import pick_dtype

QUESTION = "Describe this picture in detail."
LONG_QUESTION = " ".join([QUESTION] * 250)  # 1,500 tokens
DECODED = 96
DTYPE = str(pick_dtype("auto", torch.device("cpu"))).removeprefix("torch.")  # this CPU's fastest, for both
VLLM, OURS = "vLLM, compiled", "mmproc"
SAMPLING = {"temperature": 1.0, "top_k": 0, "seed": 0}
VLLM_SETTINGS = {
    # These keep it from reporting usage, and from finding its address through an outside host.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    # These give the model every core, in one process.
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_LOGGING_LEVEL": "ERROR",
}

Times = Mapping[str, float]


class Peer(NamedTuple):
    kind: str
    options: Mapping[str, Any]
    variables: Mapping[str, str]
    python: str = sys.executable


def our_peer(**options: str) -> Peer:
    """With no drafts, since an answer that is forced to its length repeats itself and would flatter them."""
    return Peer("mmproc", {**options, "drafts": False}, {"PYTHONPATH": str(media.ROOT)})


def vllm_peer(folder: Path) -> Peer:
    """With the allocator and the OpenMP runtime that vLLM's guide to the CPU asks for."""
    libraries = [ctypes.util.find_library("tcmalloc_minimal"), *folder.glob("lib/libiomp5.so")]
    variables = {
        **VLLM_SETTINGS,
        "OMP_NUM_THREADS": str(available_cores()),
        "LD_PRELOAD": " ".join(str(library) for library in libraries if library),
    }
    return Peer("vllm", {"dtype": DTYPE}, variables, str(folder / "bin" / "python"))


class Worker:
    """A peer's running process."""

    def __init__(self, peer: Peer, model: str, stack: ExitStack) -> None:
        script = str(Path(__file__).with_name("engine_worker.py"))
        command = [peer.python, "-P", script, peer.kind, model, json.dumps(peer.options)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = stack.enter_context(
            subprocess.Popen(command, env=os.environ | peer.variables, **pipes)
        )
        self._seeds = itertools.count(100)

    def new_photos(self, count: int) -> list[str]:
        """Photos that are in none of this engine's caches. Every worker gets the same ones."""
        return [str(media.jpeg(640, 480, next(self._seeds))) for _ in range(count)]

    def seconds(self, photos: list[str], length: int, question: str = QUESTION, **sampling: Any) -> float:
        time.sleep(0.3)  # until the last engine's threads have stopped spinning
        print(json.dumps([photos, question, length, sampling]), file=self._process.stdin, flush=True)
        reply = self._process.stdout.readline()
        if not reply:
            raise RuntimeError(f"this engine's process ended: {self._process.args}")
        seconds, answers = json.loads(reply)
        if [len(answer) for answer in answers] != [length] * len(photos):
            raise AssertionError(f"the answers do not have {length} tokens each")
        return seconds

    def step_seconds(self, steps: int, sequences: int = 1, **sampling: Any) -> float:
        """Of one decode step: what more tokens add to the first, once the prompt is cached."""
        photos = [str(media.jpeg(640, 480))] * sequences
        self.seconds(photos[:1], 1, **sampling)
        return (self.seconds(photos, 1 + steps, **sampling) - self.seconds(photos, 1, **sampling)) / steps


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def in_turn(workers: Mapping[str, Worker], rounds: int, measure: Callable[[Worker], float]) -> Times:
    """Each worker's median."""
    samples = [{name: measure(worker) for name, worker in workers.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in workers}


def rate(seconds: float) -> str:
    return f"{1 / seconds:.0f} tokens/s"


def with_ratios(times: Times, show: Callable[[float], str]) -> list[str]:
    return [f"{show(seconds)} ({ratio(times[VLLM] / seconds)})" for seconds in times.values()]


def compare_answers(workers: Mapping[str, Worker], rounds: int) -> None:
    batch = in_turn(workers, rounds, lambda worker: worker.seconds(worker.new_photos(8), 24))
    first = in_turn(workers, rounds, lambda worker: worker.seconds(worker.new_photos(1), 1))
    alone = in_turn(workers, rounds, lambda worker: worker.step_seconds(DECODED))
    long = in_turn(workers, rounds, lambda worker: worker.seconds(worker.new_photos(1), 1, LONG_QUESTION))
    with busy_process():
        beside = in_turn(workers, 1, lambda worker: worker.step_seconds(DECODED // 2))
    columns = {
        "8 photos, 24 tokens each": with_ratios(batch, duration),
        "One photo: first token": with_ratios(first, duration),
        "Then, decoding": with_ratios(alone, rate),
        "One photo and 1,500 tokens: first token": with_ratios(long, duration),
        "Decoding beside a busy process": [
            f"{rate(beside[name])} ({alone[name] / beside[name]:.0%} kept)" for name in workers
        ],
    }
    title = f"Engines: SmolVLM2-256M, one tile, {DTYPE}, {available_cores()} cores"
    print_table(title, ["Engine", *columns], zip(workers, *columns.values(), strict=True))
    for work, times in [
        ("SmolVLM2-256M", batch),
        ("The same: decoding", alone),
        ("The same: the first", long),
    ]:
        headline(work, ratio(times[VLLM] / times[OURS]))


def compare_sampling(workers: Mapping[str, Worker], rounds: int) -> None:
    def step(**sampling: Any) -> list[str]:
        return with_ratios(
            in_turn(workers, rounds, lambda worker: worker.step_seconds(6, 32, **sampling)), duration
        )

    columns = {
        "Greedy": step(),
        "Sampling": step(**SAMPLING),
        "With `top_p=0.9`": step(**SAMPLING, top_p=0.9),
    }
    rows = zip(workers, *columns.values(), strict=True)
    print_table("Engines: a decode step of 32 sequences", ["Engine", *columns], rows)


def run(settings: Settings) -> None:
    if not (folder := os.environ.get("MMPROC_BENCHMARKS_VLLM")):
        print(
            "engines: skipped, since MMPROC_BENCHMARKS_VLLM names no environment with vLLM", file=sys.stderr
        )
        return
    peers = {
        VLLM: vllm_peer(Path(folder)),
        OURS: our_peer(dtype=DTYPE),
        'mmproc, `quantization="int8"`': our_peer(dtype=DTYPE, quantization="int8"),
    }
    model, rounds = settings.checkpoint("smolvlm"), settings.rounds(3)
    with ExitStack() as stack:
        workers = {name: Worker(peer, model, stack) for name, peer in peers.items()}
        in_turn(workers, 1, lambda worker: worker.seconds(worker.new_photos(2), 4))  # a warm-up
        compare_answers(workers, rounds)
        compare_sampling(workers, rounds)
