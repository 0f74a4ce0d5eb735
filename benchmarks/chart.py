"""The README's chart."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.harness import duration, ratio

BARS = {
    "transformers": ("transformers", "#9aa0a6"),
    "qwen-vl-utils": ("qwen-vl-utils", "#d3d6da"),
    "float32": ("mmproc, the same float32 tensors", "#1a5fb4"),
}


def draw(results: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """One group of bars for each file. `results` holds seconds by file and peer."""
    matplotlib.rcParams["font.size"] = 9
    figure = Figure((8, 4), layout="constrained")
    axes = figure.subplots()
    for index, (peer, (label, colour)) in enumerate(BARS.items()):
        gains = [times["transformers"] / times[peer] for times in results.values()]
        rows = [row + (index - 1) * 0.28 for row in range(len(results))]
        bars = axes.barh(rows, gains, 0.25, label=label, color=colour)
        texts = [
            f"{ratio(gain)}  {duration(times[peer])}"
            for gain, times in zip(gains, results.values(), strict=True)
        ]
        axes.bar_label(bars, texts, padding=4, fontsize=8)
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.margins(x=0.17, y=0.02)
    axes.tick_params(left=False)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Speed relative to transformers (longer is faster)")
    figure.suptitle("From an image file to Qwen2.5-VL inputs, on one thread", fontweight="bold")
    figure.legend(loc="outside lower center", ncols=len(BARS), frameon=False)
    figure.savefig(path, dpi=150)
