"""`mmproc generate --draw`: the question's picture, with the answer's boxes and points on it."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.cli.picture import check_destination, save_detections
from mmproc.errors import OptionError
from mmproc.kernel.layout import Pixels
from mmproc.media import load_image
from mmproc.media_item import MediaItem
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.results import GenerationResult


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
