"""`mmproc serve` under 32 clients: its throughput beside the offline engine's, and its memory as it runs.

The clients are threads of this process, so their work comes out of the same cores as the server's.
"""

from __future__ import annotations

import base64
import io
import itertools
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil
from PIL import Image

from benchmarks import media
from benchmarks.harness import Settings, duration, megabytes, print_table
from mmproc import Engine, GenerationConfig
from mmproc.cli.flags import quiet_loading
from tests.server.servers import Server, ask
from tests.support.checkpoints import tiny_checkpoint

CLIENTS = 32
CHAT = "/v1/chat/completions"
MEDIA_OPTIONS = {"do_image_splitting": False}
# No usage report, and no address but loopback.
VLLM_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
}  # fmt: skip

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
        for _ in range(settings.rounds(3)):  # in turn, so that a slow spell of the machine falls on all
            for name, answer in peers.items():
                samples[name].append(tokens_a_second(answer, count, num_tokens))
    rates = {name: statistics.median(each) for name, each in samples.items()}
    rows = [
        [name, f"{rate:,.1f}", f"{rate / rates['`Engine.generate`']:.0%}"] for name, rate in rates.items()
    ]
    title = f"Server: SmolVLM2-256M, {engine.info.dtype}, {count} requests of {num_tokens} new tokens"
    print_table(title, ["Caller", "Tokens a second", "Of the offline engine"], rows)


def family(pid: int) -> list[psutil.Process]:
    return [process := psutil.Process(pid), *process.children(recursive=True)]


def large_chats() -> list[Chat]:
    """One about a 12-megapixel photo and one about a PDF, neither seen before."""
    page = media.collage(850, 1100, next(_seeds))
    page.save(pdf := io.BytesIO(), "PDF", resolution=100, save_all=True, append_images=[page] * 3)
    file = {"type": "file", "file": {"file_data": base64.b64encode(pdf.getvalue()).decode()}}
    photo = ask(data_url(media.collage(4000, 3000, next(_seeds))))
    return [photo, [{"role": "user", "content": [file, "What is this?"]}]]


def memory(settings: Settings) -> None:
    """A tiny model, so that what the server itself keeps would show. The first two rounds fill the caches."""
    per_round, rows = 20 if settings.quick else 500, []
    with Server(tiny_checkpoint("qwen2_5_vl"), "--mm-processor-kwargs", '{"max_pixels": 400000}') as server:
        for done in range(1, settings.rounds(5) + 1):
            work = chats(per_round * 9 // 10, per_round // 4, (112, 112))
            work += [chat for _ in range(per_round // 20) for chat in large_chats()]
            random.Random(done).shuffle(work)
            served(server, work[::2], 8, stream=False)
            served(server, work[1::2], 8, stream=True)
            resident = sum(process.memory_info().rss for process in family(server.process.pid))
            rows.append([f"{done * per_round:,}", megabytes(resident)])
    print_table(f"Server: memory under {CLIENTS} clients", ["Requests so far", "Resident"], rows)


def front_end_seconds(command: list[str], pages: Sequence[str]) -> float:
    """A server's CPU time for a page, outside vLLM's engine. The first page warms it up."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port), "--served-model-name", "m"]
    server = subprocess.Popen(command, env=os.environ | VLLM_ENVIRONMENT, stdout=sys.stderr)
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)

    def is_up() -> bool:
        with suppress(httpx.TransportError):
            return http.get("/health").is_success
        return False

    def seconds_after(some: Sequence[str]) -> float:
        for page in some:
            http.post(CHAT, json={"model": "m", "messages": ask(page), "max_tokens": 1}).raise_for_status()
        return sum(
            sum(each.cpu_times()[:2])
            for each in family(server.pid)
            if "Engine" not in each.name() and "Worker" not in each.name()
        )

    try:
        while not is_up():
            if server.poll() is not None:
                raise AssertionError(f"{command} did not start")
            time.sleep(0.5)
        before = seconds_after(pages[:1])
        return (seconds_after(pages[1:]) - before) / (len(pages) - 1)
    finally:
        http.close()
        server.terminate()
        server.wait()


def front_ends(settings: Settings, environment: Path) -> None:
    from tests.vllm.support import SMALL, wide_checkpoint

    sheet, pages = Image.open(media.page()), []
    for top in range(3 if settings.quick else 13):
        sheet.crop((0, 500 + top, 1920, 1580 + top)).save(png := io.BytesIO(), "PNG")
        pages.append(f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}")
    model, python = str(wide_checkpoint("qwen2_5_vl")), str(environment / "bin/python")
    pixels = ["--mm-processor-kwargs", '{"min_pixels": 3136, "max_pixels": 2200000}']
    options = SMALL | {"max_num_batched_tokens": 4096}
    ours = [python, "-m", "mmproc", "serve", "--backend", "vllm", "--model", model, *pixels]
    ours += ["--engine-options", json.dumps(options)]
    theirs = [python, "-m", "vllm.entrypoints.cli.main", "serve", model, *pixels]
    for name, value in options.items():
        theirs += [f"--{name.replace('_', '-')}", *([] if value is True else [json.dumps(value)])]
    baseline, seconds = front_end_seconds(theirs, pages), front_end_seconds(ours, pages)
    rows = [
        ["`vllm serve`", duration(baseline), "100%"],
        ["`mmproc serve --backend vllm`", duration(seconds), f"{seconds / baseline:.0%}"],
    ]
    print_table(
        "Server: the front end's CPU time for a 1080p page", ["Server", "CPU time", "Of vLLM's"], rows
    )


def run(settings: Settings) -> None:
    quiet_loading()
    throughput(settings)
    memory(settings)
    if folder := os.environ.get("MMPROC_BENCHMARKS_VLLM"):
        front_ends(settings, Path(folder))
