"""How HunyuanOCR reads a page: whole, into Markdown with HTML tables. The prompt is its maker's."""

import re

from mmproc.families.hunyuan.tokens import BOX, FIGURE, HunyuanEncoding
from mmproc.recipes.base import Recipe
from mmproc.recipes.blocks import Block, escaped, scaled_box
from mmproc.recipes.markdown import read_markdown

_FIGURE = re.compile(
    rf"(?:{FIGURE[0]}((?:(?!{FIGURE[0]}).)*?){FIGURE[1]}\s*)?{BOX[0]}([\d(), ]*){BOX[1]}", re.DOTALL
)
_TAG = re.compile("|".join(HunyuanEncoding.grounding_tokens))


def read_with_figures(answer: str) -> list[Block]:
    """Markdown, in which a figure is its caption and then its corners, on a scale of 1000."""
    before, *pieces = _FIGURE.split(answer)
    blocks = read_markdown(_TAG.sub("", before))
    for caption, corners, text in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
        numbers = [int(number) for number in re.findall(r"\d{1,4}", corners)]
        blocks.append(Block("figure", box=scaled_box(numbers, 1000) if len(numbers) == 4 else None))
        if caption and caption.strip():
            blocks.append(Block("caption", escaped(caption)))
        blocks += read_markdown(_TAG.sub("", text))
    return blocks


RECIPE = Recipe(
    name="hunyuan-ocr",
    prompt="Extract all information from the main body of the document image and represent it in markdown "
    "format, ignoring headers and footers. Tables should be expressed in HTML format, formulas in the "
    "document should be represented using LaTeX format, and the parsing should be organized according to "
    "the reading order.",
    parse=read_with_figures,
    max_tokens=16384,
)
