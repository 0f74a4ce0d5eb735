"""How DeepSeek-OCR and Unlimited-OCR read a page: whole, with a label and a box before each block."""

import re

from msgspec.structs import replace

from mmproc.recipes.base import Recipe
from mmproc.recipes.blocks import Block, Kind, scaled_box
from mmproc.recipes.markdown import read_markdown

_LABEL_AND_BOX = re.compile(r"<\|ref\|>(.*?)<\|/ref\|><\|det\|>(.*?)<\|/det\|>", re.DOTALL)
_LABEL_IN_BOX = re.compile(r"<\|det\|>\s*([^\s<\[]+)")
_KINDS: dict[str, Kind] = {
    "title": "heading",
    **dict.fromkeys(["image_caption", "table_caption", "figure_title"], "caption"),
    **dict.fromkeys(["footnote", "table_footnote", "image_footnote", "page_footnote"], "footnote"),
    **dict.fromkeys(["header", "footer", "page_number"], "furniture"),
}


def read_grounded(answer: str) -> list[Block]:
    """Reads `<|ref|>text<|/ref|><|det|>[[114, 84, 140, 100]]<|/det|>` and what follows, on a scale of 999."""
    before, *pieces = _LABEL_AND_BOX.split(answer)
    blocks = read_markdown(before)
    for label, corners, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        numbers = [int(number) for number in re.findall(r"\d{1,4}", corners)[:4]]
        box = scaled_box(numbers, 999) if len(numbers) == 4 else None
        if label in ("image", "figure"):
            blocks.append(Block("figure", box=box))
        for block in read_markdown(text):
            kind = _KINDS.get(label, "text") if block.kind == "text" else block.kind
            level = block.level or (2 if kind == "heading" else 0)  # a title that has no marks
            blocks.append(replace(block, kind=kind, box=box, level=level))
    return blocks


def read_detections(answer: str) -> list[Block]:
    """Reads Unlimited-OCR's form of the same: `<|det|>text [114, 84, 140, 100]<|/det|>`."""
    return read_grounded(_LABEL_IN_BOX.sub(r"<|ref|>\1<|/ref|><|det|>", answer))


RECIPE = Recipe(
    name="deepseek-ocr",
    prompt="<|grounding|>Convert the document to markdown.",
    parse=read_grounded,
    dpi=144,
)

UNLIMITED = Recipe(
    name="unlimited-ocr",
    prompt="document parsing.",
    parse=read_detections,
    dpi=300,
    max_tokens=16384,
)
