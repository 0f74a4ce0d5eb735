"""Draws items as the model sees them for inspect, and an answer's boxes and points for generate --draw."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import OptionError
from mmproc.grounding import Detection
from mmproc.kernel.layout import Pixels
from mmproc.media import load_image
from mmproc.media_item import MediaItem, View
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.results import GenerationResult

_GAP = 18
_MOST_PIXELS = 40_000_000
_LINE = (255, 220, 0)
_COLOURS = ("#d62728", "#1f77b4", "#2ca02c", "#9467bd", "#e66a00", "#008b8b", "#c71585", "#8c564b")
_LONGEST_LABEL = 40


def check_destination(flag: str, path: Path, sources: Sequence[str]) -> None:
    """Refuse a path that no picture can be saved to, before any work is done for it."""
    if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
        raise OptionError(f"{flag} would overwrite the input {path}")
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise OptionError(f"cannot write {path}: its name must end in a picture's extension, such as .png")
    if not path.parent.is_dir():
        raise OptionError(f"cannot write {path}: there is no folder {path.parent}")


def save_detections(pixels: Pixels, detections: Sequence[Detection], path: Path) -> None:
    """The picture with an outline for each box and a dot for each point. Each label has its own colour."""
    picture = Image.fromarray(pixels)
    draw = ImageDraw.Draw(picture)
    stroke = max(max(picture.size) // 400, 2)
    font = ImageFont.load_default(6 * stroke)
    colours = dict(zip(dict.fromkeys(each.label for each in detections), cycle(_COLOURS), strict=False))
    for label, box, point in detections:
        left, top, right, bottom = np.clip(box or (*point, *point), 0, np.tile(picture.size, 2) - 1).tolist()
        if box:
            draw.rectangle((left, top, right, bottom), outline=colours[label], width=stroke)
        else:
            draw.circle((left, top), 3 * stroke, fill=colours[label], outline="white")
            left += 4 * stroke
        if label:
            text = " ".join(label.split())[:_LONGEST_LABEL]
            corner = left, max(top - 7 * stroke, 0)
            draw.rectangle(draw.textbbox(corner, text, font), fill=colours[label])
            draw.text(corner, text, "white", font)
    _save(picture, path)


def save_sheet(items: Sequence[MediaItem], path: Path, sources: Sequence[str]) -> None:
    """Each item's frames or tiles in rows, at their true size unless the sheet would be huge."""
    check_destination("--picture", path, sources)
    if not items:
        raise OptionError("no item is left in the prompt to draw")
    scale = min(math.sqrt(_MOST_PIXELS / sum(item.pixels.size / 3 for item in items)), 1)
    blocks = [block for item in items for block in _blocks(item, scale)]
    size = max(block.width for block in blocks), sum(block.height for block in blocks)
    sheet = Image.new("RGB", size, "white")
    top = 0
    for block in blocks:
        sheet.paste(block, (0, top))
        top += block.height
    _save(sheet, path)


def _save(picture: Image.Image, path: Path) -> None:
    try:
        picture.save(path)
    except (OSError, ValueError, KeyError) as error:
        raise OptionError(f"cannot write {path}: {error}") from None


def _blocks(item: MediaItem, scale: float) -> list[Image.Image]:
    """A block for each view. An image's tiles keep their places, and a video's frames form a square."""
    blocks = []
    for number, view in enumerate(item.views):
        count, height, width, _ = view.pixels.shape
        if item.timestamps:
            tiles_per_frame = max(count // len(item.timestamps), 1)
            labels = [f"{seconds:.2f} s" for seconds in np.repeat(item.timestamps, tiles_per_frame)]
            across = math.ceil(math.sqrt(count))
        else:
            labels = [f"{width}x{height}, {math.prod(view.token_grid)} tokens"] * count
            canvas_width, _ = item.view_plans[number].canvas_size if item.view_plans else item.resized_size
            across = max(canvas_width // width, 1)
        blocks.append(_block(view, labels, across, scale))
    return blocks


def _block(view: View, labels: Sequence[str], across: int, scale: float) -> Image.Image:
    count, height, width, _ = view.pixels.shape
    cell_width, cell_height = max(round(width * scale), 1), max(round(height * scale), 1)
    step_x, step_y = cell_width + _GAP // 2, cell_height + _GAP
    block = Image.new("RGB", (across * step_x, math.ceil(count / across) * step_y), "white")
    draw = ImageDraw.Draw(block)
    for index, pixels in enumerate(view.pixels):
        row, column = divmod(index, across)
        left, top = column * step_x, row * step_y
        cell = Image.fromarray(pixels).resize((cell_width, cell_height))
        block.paste(_with_token_lines(cell, view.token_grid), (left, top + _GAP))
        draw.text((left + 2, top + 4), labels[index], fill="black")
    return block


def _with_token_lines(cell: Image.Image, token_grid: tuple[int, int]) -> Image.Image:
    """The lines are half transparent, so that the picture shows through."""
    pixels = np.array(cell)
    rows, columns = token_grid
    half_line = np.array(_LINE, np.uint8) // 2
    ys = np.arange(1, rows) * cell.height // rows
    xs = np.arange(1, columns) * cell.width // columns
    pixels[ys] = pixels[ys] // 2 + half_line
    pixels[:, xs] = pixels[:, xs] // 2 + half_line
    return Image.fromarray(pixels)


@dataclass(frozen=True)
class Drawing:
    """The picture is read once, so that the model sees the very one that is drawn on."""

    path: Path
    pixels: Pixels
    question: dict[str, Any]
    """The user's message, with `pixels` in place of their source."""
    tokenizer: Tokenizer

    @classmethod
    def open(cls, path: Path, question: dict[str, Any], processor: MultiModalProcessor) -> Self:
        """Refuses whatever could not be drawn in the end."""
        if not processor.is_native or not processor.encoding.box_formats:
            name = processor.checkpoint.name
            raise OptionError(f"--draw: mmproc knows no format in which {name} writes boxes or points")
        texts = [part for part in question["content"] if part["type"] == "text"]
        media = [part for part in question["content"] if part["type"] != "text"]
        if len(media) != 1 or not _is_one_picture(media[0]):
            raise OptionError("--draw needs one picture: one --image, or one --document with --pages N")
        (part,) = media
        source = part[part["type"]]
        path = path.expanduser()
        check_destination("--draw", path, [source])

        reading = {"dpi": part["dpi"]} if "dpi" in part else {}
        if "pages" in part:
            reading["page"] = int(part["pages"]) - 1
        pixels = load_image(source, **reading)
        content = [{"type": "image", "image": pixels}, *texts]
        return cls(path, pixels, {**question, "content": content}, processor.tokenizer)

    def save(self, item: MediaItem, result: GenerationResult, prefill: str) -> None:
        """The tokens are decoded anew, since `skip_special_tokens` may have dropped the tags of the boxes."""
        answer = result.content if result.reasoning else self.tokenizer.decode(result.token_ids)
        detections = item.parse_boxes(prefill + answer)
        save_detections(self.pixels, detections, self.path)
        boxes = sum(detection.box is not None for detection in detections)
        print(f"drew {boxes} box(es) and {len(detections) - boxes} point(s) in {self.path}", file=sys.stderr)


def _is_one_picture(part: dict[str, Any]) -> bool:
    pages = part.get("pages", "").strip()
    return part["type"] == "image" or (pages.isdecimal() and int(pages) > 0)
