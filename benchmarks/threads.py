"""Many images on two threads, against one."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import simplejpeg

from benchmarks import media
from benchmarks.harness import Settings, on_cores, print_table, ratio, require_equal, time_in_turn
from benchmarks.peers import MEGAPIXEL, Request, load_mmproc
from mmproc import MultiModalProcessor

SIZES = {"640×480 JPEG": (640, 480, 48), "1080p JPEG to 1 MP": (1920, 1080, 24)}  # width, height, count


def decode(data: bytes) -> int:
    """libjpeg-turbo alone, which shows how well the machine's two cores scale."""
    return len(simplejpeg.decode_jpeg(data))


def measure(
    one: MultiModalProcessor, two: MultiModalProcessor, requests: list[Request], rounds: int
) -> list[str]:
    chats = [request.ours for request in requests]
    files = [request.path.read_bytes() for request in requests]
    together = [{"role": "user", "content": [chat[0]["content"][0] for chat in chats]}]
    require_equal(one(together).to_transformers("np"), two(together).to_transformers("np"))
    with ThreadPoolExecutor(2) as callers:
        calls = {
            "together, one": lambda: one(together),
            "together, two": lambda: two(together),
            "apart, one": lambda: [len(one(chat)) for chat in chats],
            "apart, two": lambda: list(callers.map(lambda chat: len(one(chat)), chats)),
            "decode, one": lambda: [decode(data) for data in files],
            "decode, two": lambda: list(callers.map(decode, files)),
        }
        times = time_in_turn(calls, rounds)
    pairs = [(times[f"{way}, one"], times[f"{way}, two"]) for way in ("together", "apart", "decode")]
    return [f"{len(chats) / on_two:.0f} ({ratio(on_one / on_two)})" for on_one, on_two in pairs]


def run(settings: Settings) -> None:
    rows = []
    with on_cores(2):
        one, two = (load_mmproc(settings.checkpoint("qwen2_5_vl"), threads) for threads in (1, 2))
        for name, (width, height, count) in SIZES.items():
            requests = [Request(media.jpeg(width, height, seed), MEGAPIXEL) for seed in range(count)]
            rows.append([f"{count} × {name}", *measure(one, two, requests, settings.rounds(9))])
    header = [
        "Images a second on two threads (against one)",
        "One request, `num_threads=2`",
        "A request each, two callers",
        "The JPEG decoder alone",
    ]
    print_table("Threads", header, rows)
