"""`mmproc serve` under 32 clients: its throughput beside the offline engine's, and its memory as it runs.

The clients are threads of this process, so their work comes out of the same cores as the server's.
"""

from __future__ import annotations

import base64
import io
import itertools
import json
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import httpx
import psutil
from PIL import Image

from benchmarks import media
from benchmarks.harness import Settings, megabytes, print_table
from mmproc import Engine, GenerationConfig
from mmproc.cli.flags import quiet_loading
from tests.server.servers import Server, ask
from tests.support.checkpoints import tiny_checkpoint

CLIENTS = 32
CHAT = "/v1/chat/completions"
MEDIA_OPTIONS = {"do_image_splitting": False}

Chat = list[dict[str, Any]]
_seeds = itertools.count(5000)  # no picture comes twice, so no run finds another's in a cache


def data_url(picture: Image.Image) -> str:
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"


def chats(count: int, num_pictures: int, size: tuple[int, int]) -> list[Chat]:
    """Each has a question of its own, and they take the pictures in turn."""
    urls = [data_url(media.collage(*size, next(_seeds))) for _ in range(num_pictures)]
    return [ask(urls[i % num_pictures], f"Describe this picture in {i + 2} words.") for i in range(count)]


def lengths(num_tokens: int) -> dict[str, Any]:
    return {"min_new_tokens": num_tokens, "max_new_tokens": num_tokens, "do_sample": False}


def served(server: Server, work: Sequence[Chat], num_tokens: int, stream: bool) -> int:
    """The tokens that the clients were given."""

    def send(http: httpx.Client, messages: Chat) -> int:
        options = {"stream": stream, "stream_options": {"include_usage": True}, **lengths(num_tokens)}
        text = http.post(CHAT, json={"messages": messages, **options}).raise_for_status().text
        last = text.split("data: ")[-2] if stream else text
        return json.loads(last)["usage"]["completion_tokens"]

    def client(share: Sequence[Chat]) -> int:
        """It has a connection of its own. Plain HTTP needs no certificates, which are slow to load."""
        settings = {"base_url": server.http.base_url, "headers": server.http.headers, "timeout": None}
        with httpx.Client(**settings, verify=False, trust_env=False) as http:
            return sum(send(http, messages) for messages in share)

    with ThreadPoolExecutor(CLIENTS) as pool:
        return sum(pool.map(client, [work[start::CLIENTS] for start in range(CLIENTS)]))


def offline(engine: Engine, work: Sequence[Chat], num_tokens: int) -> int:
    results = engine.generate(work, GenerationConfig(**lengths(num_tokens)))
    return sum(result.usage.completion_tokens for result in results)


def tokens_a_second(answer: Callable[[Sequence[Chat], int], int], count: int, num_tokens: int) -> float:
    work = chats(count, max(1, count // 16), (640, 480))
    start = time.perf_counter()
    if answer(work, num_tokens) != count * num_tokens:
        raise AssertionError("some answers are short")
    return count * num_tokens / (time.perf_counter() - start)


def throughput(settings: Settings) -> None:
    model = settings.checkpoint("smolvlm")
    count, num_tokens = (4, 2) if settings.quick else (2 * CLIENTS, 32)
    with (
        Server(model, "--mm-processor-kwargs", json.dumps(MEDIA_OPTIONS), hub=True) as server,
        Engine.from_pretrained(model, "cpu", "auto", mm_processor_kwargs=MEDIA_OPTIONS) as engine,
    ):
        peers = {
            "`Engine.generate`": partial(offline, engine),
            f"{CLIENTS} clients": partial(served, server, stream=False),
            f"{CLIENTS} clients, streaming": partial(served, server, stream=True),
        }
        for answer in peers.values():
            tokens_a_second(answer, 2, 2)
        samples: dict[str, list[float]] = {name: [] for name in peers}
        for _ in range(settings.rounds(5)):  # in turn, so that a slow spell of the machine falls on all
            for name, answer in peers.items():
                samples[name].append(tokens_a_second(answer, count, num_tokens))
    rates = {name: statistics.median(each) for name, each in samples.items()}
    rows = [
        [name, f"{rate:,.1f}", f"{rate / rates['`Engine.generate`']:.0%}"] for name, rate in rates.items()
    ]
    title = f"Server: SmolVLM2-256M, {engine.info.dtype}, {count} requests of {num_tokens} new tokens"
    print_table(title, ["Caller", "Tokens a second", "Of the offline engine"], rows)


def memory(settings: Settings) -> None:
    """A tiny model, so that what the server itself keeps would show. The first round fills the caches."""
    per_round = 8 if settings.quick else 400
    work, rows = chats(5 * per_round, per_round // 4, (112, 112)), []
    with Server(tiny_checkpoint("qwen2_5_vl")) as server:
        for done in range(per_round, len(work) + 1, per_round):
            part = work[done - per_round : done]
            served(server, part[::2], 8, stream=False)
            served(server, part[1::2], 8, stream=True)
            rows.append([f"{done:,}", megabytes(psutil.Process(server.process.pid).memory_info().rss)])
    print_table(f"Server: memory under {CLIENTS} clients", ["Requests so far", "Resident"], rows)


def run(settings: Settings) -> None:
    quiet_loading()
    throughput(settings)
    memory(settings)
