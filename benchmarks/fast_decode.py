"""What `fast_decode` gains, and what it does to the pixels."""

from __future__ import annotations

import numpy as np

from benchmarks import media
from benchmarks.harness import Settings, on_cores, print_table, ratio, require_equal, time_in_turn
from benchmarks.peers import MEGAPIXEL, Request, load_mmproc

QUARTER = MEGAPIXEL // 4


def errors(exact: np.ndarray, fast: np.ndarray) -> list[str]:
    """The mean and the largest error in levels of 255, and the PSNR."""
    counts = sum(
        np.bincount(np.abs(a.astype(int) - b).ravel(), minlength=256)
        for a, b in zip(exact, fast, strict=True)
    )
    levels, shares = np.arange(256), counts / exact.size
    squared = shares @ levels**2
    psnr = f"{10 * np.log10(255**2 / squared):.1f} dB" if squared else "exact"
    return [f"{shares @ levels:.2f}", str(levels[counts > 0].max()), psnr]


def measure(checkpoint: str, request: Request, rounds: int) -> list[str]:
    with on_cores(1):
        exact, fast = (load_mmproc(checkpoint, 1, fast_decode=mode) for mode in (False, True))
        results = exact(request.ours), fast(request.ours)
        require_equal(*({"ids": result.input_ids, "grid": result.grid_thw} for result in results))
        times = time_in_turn(
            {"exact": lambda: exact(request.ours), "fast": lambda: fast(request.ours)}, rounds
        )
    return [ratio(times["exact"] / times["fast"]), *errors(*(result.items[0].pixels for result in results))]


def run(settings: Settings) -> None:
    requests = {
        "12 MP JPEG to 1 MP": Request(media.jpeg(4000, 3000), MEGAPIXEL),
        "12 MP JPEG to 0.25 MP": Request(media.jpeg(4000, 3000), QUARTER),
        "1080p JPEG to 1 MP": Request(media.jpeg(1920, 1080), MEGAPIXEL),
        "1080p JPEG to 0.25 MP": Request(media.jpeg(1920, 1080), QUARTER),
    }
    checkpoint, rounds = settings.checkpoint("qwen2_5_vl"), settings.rounds(5)
    rows = [[name, *measure(checkpoint, request, rounds)] for name, request in requests.items()]
    print_table("fast_decode", ["File", "Speed against exact", "Mean error", "Largest error", "PSNR"], rows)
