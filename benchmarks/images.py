"""One image file to tensors on one thread, and where the time goes."""

from __future__ import annotations

import os
from collections.abc import Mapping
from statistics import geometric_mean

from benchmarks import media
from benchmarks.harness import (
    DOCS,
    UPDATE_DOCS,
    Settings,
    duration,
    headline,
    on_cores,
    print_table,
    ratio,
    require_equal,
    time_in_turn,
)
from benchmarks.peers import MEGAPIXEL, Request, Transformers, load_mmproc
from mmproc import MultiModalProcessor, load_image
from mmproc.kernel.operations import patchify, resize

Times = Mapping[str, float]


def requests() -> dict[str, Request]:
    return {
        "640×480 JPEG": Request(media.jpeg(640, 480)),
        "1080p JPEG": Request(media.jpeg(1920, 1080)),
        "1080p JPEG to 1 MP": Request(media.jpeg(1920, 1080), MEGAPIXEL),
        "12 MP JPEG to 1 MP": Request(media.jpeg(4000, 3000), MEGAPIXEL),
        "A4 200 dpi PNG": Request(media.page()),
    }


def measure(ours: MultiModalProcessor, theirs: Transformers, request: Request, rounds: int) -> Times:
    messages, routes = request.ours, theirs.routes(request)
    inputs = ours(messages)
    tensors = inputs.to_transformers()
    for route in routes.values():
        require_equal(tensors, route())
    require_equal({"ids": tensors["input_ids"]}, {"ids": theirs.with_qwen_vl_utils(request)["input_ids"]})

    item, decoded = inputs.items[0], load_image(request.path)
    uint8_routes = theirs.uint8_routes(request)
    calls = {
        **routes,
        **uint8_routes,
        "qwen-vl-utils": lambda: theirs.with_qwen_vl_utils(request),
        "float32": lambda: ours(messages).to_transformers(),
        "uint8": lambda: ours(messages),
        "decode": lambda: load_image(request.path),
    }
    stages = {
        "resize": lambda: resize(decoded, *item.pixels.shape[1:3]),
        "patchify": lambda: patchify(item.pixels, item.layout),
        "count": lambda: ours.count_tokens(messages),
    }
    times = time_in_turn(calls, rounds) | time_in_turn(stages, rounds, turn_seconds=0.03)
    times["transformers"] = min(times[route] for route in routes)
    times["transformers, uint8"] = min(times[route] for route in uint8_routes)
    return times


def gain(times: Times, peer: str, baseline: str = "transformers") -> str:
    return f"{duration(times[peer])} ({ratio(times[baseline] / times[peer])})"


def mean_gain(results: Mapping[str, Times], peer: str, baseline: str = "transformers") -> str:
    return ratio(geometric_mean(times[baseline] / times[peer] for times in results.values()))


def print_float32(results: Mapping[str, Times]) -> None:
    peers = ["qwen-vl-utils", "float32"]
    rows = [
        [name, duration(times["path"]), duration(times["PIL"]), *(gain(times, peer) for peer in peers)]
        for name, times in results.items()
    ]
    rows.append(["**Geometric mean**", "", "", *(f"**{mean_gain(results, peer)}**" for peer in peers)])
    header = ["File", "transformers, path", "transformers, PIL", "qwen-vl-utils", "mmproc"]
    print_table("Images to float32, one thread", header, rows)
    headline("mmproc's own processor", mean_gain(results, "float32"))


def print_uint8(results: Mapping[str, Times]) -> None:
    baseline = "transformers, uint8"
    rows = [
        [name, duration(times[baseline]), gain(times, "uint8", baseline)] for name, times in results.items()
    ]
    mean = mean_gain(results, "uint8", baseline)
    rows.append(["**Geometric mean**", "", f"**{mean}**"])
    print_table("Images to uint8, one thread", ["File", "transformers, uint8 patches", "mmproc"], rows)
    headline("The same to uint8", mean)


def print_stages(results: Mapping[str, Times]) -> None:
    rows = []
    for name, times in results.items():
        rest = max(times["uint8"] - times["decode"] - times["resize"], 0)
        stages = [times["decode"], times["resize"], rest, times["patchify"]]
        count = f"{duration(times['count'])} ({times['count'] / times['uint8']:.1%})"
        rows.append([name, *map(duration, stages), ratio(times["uint8"] / times["decode"]), count])
    rows.append(["**Geometric mean**", *[""] * 4, f"**{mean_gain(results, 'decode', 'uint8')}**", ""])
    header = [
        "File",
        "Read and decode",
        "Resize",
        "The rest",
        "To float32",
        "Time over decoding alone",
        "`count_tokens`",
    ]
    print_table("Where the time goes", header, rows)


def run(settings: Settings) -> None:
    cases, checkpoint = requests(), settings.checkpoint("qwen2_5_vl")
    with on_cores(1):
        ours, theirs = load_mmproc(checkpoint, threads=1), Transformers(checkpoint, threads=1)
        results = {name: measure(ours, theirs, case, settings.rounds(7)) for name, case in cases.items()}
    print_float32(results)
    print_uint8(results)
    print_stages(results)
    if os.environ.get(UPDATE_DOCS):
        from benchmarks.chart import draw

        draw(results, DOCS / "speed.png")
