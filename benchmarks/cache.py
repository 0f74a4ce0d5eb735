"""Cache hits beside our own miss, and beside pickled float32 patches over the same kind of socket."""

from __future__ import annotations

import multiprocessing
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zmq

from benchmarks import media
from benchmarks.harness import (
    Settings,
    duration,
    megabytes,
    print_table,
    ratio,
    require_equal,
    time_in_turn,
)
from mmproc import MultiModalProcessor
from mmproc.cache import CacheClient
from mmproc.cache.protocol import new_socket


@contextmanager
def cache_server(endpoint: str) -> Iterator[float]:
    """Run `mmproc cache serve`. Gives the seconds until it was listening."""
    start = time.perf_counter()
    command = [sys.executable, "-m", "mmproc", "cache", "serve", "--endpoint", endpoint]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            if not process.stdout.readline():
                raise RuntimeError("the cache server did not start")
            yield time.perf_counter() - start
        finally:
            process.terminate()


def serve_pickles(endpoint: str, items: dict[str, Any]) -> None:
    """The baseline's server: it holds live arrays, and pickles those asked for into each reply."""
    socket = new_socket(zmq.Context(), zmq.ROUTER, endpoint)
    socket.bind(endpoint)
    while True:
        client, request = socket.recv_multipart()
        socket.send_multipart([client, pickle.dumps([items[key] for key in pickle.loads(request)])])


@contextmanager
def pickle_client(endpoint: str, items: dict[str, Any]) -> Iterator[zmq.Socket]:
    server = multiprocessing.get_context("spawn").Process(target=serve_pickles, args=(endpoint, items))
    server.start()
    try:
        with zmq.Context() as context, new_socket(context, zmq.DEALER, endpoint) as socket:
            socket.rcvtimeo = 60_000
            socket.connect(endpoint)
            yield socket
    finally:
        server.terminate()
        server.join()


def fetch_pickled(socket: zmq.Socket, key: str) -> np.ndarray:
    socket.send(pickle.dumps([key]))
    return pickle.loads(socket.recv())[0]


def chat(path: Path) -> list[dict[str, Any]]:
    parts = [{"type": "image", "image": str(path)}, {"type": "text", "text": "Describe the picture."}]
    return [{"role": "user", "content": parts}]


def against_a_miss(settings: Settings, endpoint: str) -> None:
    load = partial(
        MultiModalProcessor.from_pretrained,
        settings.checkpoint("qwen2_5_vl"),
        mm_processor_kwargs={"max_pixels": 1_003_520},
    )
    uncached, shared, local = load(cache=False), load(cache=endpoint), load()
    path = media.jpeg(4000, 3000)
    calls = {
        "miss": partial(uncached, chat(path)),
        "A hit through the server": partial(shared, chat(path)),
        "A hit in the process": partial(local, chat(path)),
    }
    expected = uncached(chat(path)).to_transformers("np")
    for call in [*calls.values()] * 2:
        require_equal(call().to_transformers("np"), expected)
    times = time_in_turn(calls, settings.rounds(10))
    miss = times.pop("miss")
    rows = [[name, duration(seconds), ratio(miss / seconds)] for name, seconds in times.items()]
    print_table("Cache: a 12 MP JPEG to 1 MP, whole call", ["Route", "Time", "Speed against no cache"], rows)


def against_pickle(settings: Settings, endpoint: str, folder: str) -> None:
    processor = MultiModalProcessor.from_pretrained(settings.checkpoint("qwen2_5_vl"), cache=endpoint)
    messages = chat(media.jpeg(1920, 1080))
    missed = processor(messages)
    expected, (item,) = missed.to_transformers("np"), missed.items
    patches = expected["pixel_values"]
    with pickle_client(f"ipc://{folder}/pickles", {item.key: patches}) as socket:
        require_equal({"patches": fetch_pickled(socket, item.key)}, {"patches": patches})
        require_equal(processor(messages).to_transformers("np"), expected)
        pickled_size, our_size = megabytes(patches.nbytes), megabytes(item.pixels.nbytes)
        calls = {
            f"Pickled float32 patches ({pickled_size}), the fetch alone": partial(
                fetch_pickled, socket, item.key
            ),
            f"A hit through the server ({our_size}), whole call": partial(processor, messages),
            "The same, then float32 patches": lambda: processor(messages).to_transformers("np"),
        }
        times = time_in_turn(calls, settings.rounds(10))
    pickled = next(iter(times.values()))
    rows = [[name, duration(seconds), ratio(pickled / seconds)] for name, seconds in times.items()]
    print_table("Cache: a 1080p JPEG for Qwen2.5-VL", ["Route", "Time", "Speed"], rows)


def run(settings: Settings) -> None:
    with tempfile.TemporaryDirectory(prefix="mmproc-") as folder:
        endpoint, starts = f"ipc://{folder}/socket", []
        for _ in range(settings.rounds(5)):
            with cache_server(endpoint) as seconds:
                starts.append(seconds)
        with cache_server(endpoint):
            against_a_miss(settings, endpoint)
            against_pickle(settings, endpoint, folder)
            if (misses := CacheClient(endpoint).stats()["misses"]) != 2:
                raise AssertionError(f"two pictures should miss once each, but there were {misses} misses")
    row = [duration(statistics.median(starts))]
    print_table("Cache: the server's start", ["New process → listening"], [row])
