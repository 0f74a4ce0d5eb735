"""Draws items as the model sees them, with a line between tokens."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from mmproc.errors import OptionError
from mmproc.inputs import MediaItem

_GAP = 18
_MOST_PIXELS = 40_000_000
_LINE = (255, 220, 0)


def save_sheet(items: Sequence[MediaItem], path: Path, sources: Sequence[str]) -> None:
    """Each item's frames or tiles in rows, at their true size unless the sheet would be huge."""
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
        raise OptionError(f"--picture would overwrite the input {path}")
    if not items:
        raise OptionError("no item is left in the prompt to draw")
    scale = min(math.sqrt(_MOST_PIXELS / sum(item.pixels.size / 3 for item in items)), 1)
    blocks = [_block(item, scale) for item in items]
    sheet = Image.new("RGB", (max(b.width for b in blocks), sum(b.height for b in blocks)), "white")
    top = 0
    for block in blocks:
        sheet.paste(block, (0, top))
        top += block.height
    try:
        sheet.save(path)
    except (OSError, ValueError, KeyError) as error:
        raise OptionError(f"cannot write {path}: {error}") from None


def _block(item: MediaItem, scale: float) -> Image.Image:
    count, height, width, _ = item.pixels.shape
    across = item.resized_size[0] // width if item.modality == "image" else math.ceil(math.sqrt(count))
    size = (max(round(width * scale), 1), max(round(height * scale), 1))
    step_x, step_y = size[0] + _GAP // 2, size[1] + _GAP
    block = Image.new("RGB", (across * step_x, math.ceil(count / across) * step_y), "white")
    draw = ImageDraw.Draw(block)
    _, rows, columns = item.token_grid
    for index, pixels in enumerate(item.pixels):
        cell = np.array(Image.fromarray(pixels).resize(size))
        for lines, number in ((cell, rows), (cell.swapaxes(0, 1), columns)):
            at = np.arange(1, number) * len(lines) // number
            lines[at] = lines[at] // 2 + np.array(_LINE, np.uint8) // 2
        left, top = index % across * step_x, index // across * step_y
        block.paste(Image.fromarray(cell), (left, top + _GAP))
        label = (
            f"{item.timestamps[index]:.2f} s"
            if item.timestamps
            else f"{width}x{height}, {rows * columns} tokens"
        )
        draw.text((left + 2, top + 4), label, fill="black")
    return block
