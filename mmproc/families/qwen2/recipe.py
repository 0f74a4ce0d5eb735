"""How two fine-tunes read a page. Their checkpoints look like any Qwen's, so the user names the recipe."""

import re
from collections.abc import Sequence

from mmproc.recipes.base import Question, Reading, Recipe, Region, RegionRecipe
from mmproc.recipes.blocks import Kind, scaled_box

_FRONT_MATTER = re.compile(r"\s*---\n(.*?)\n---(?:\n|$)", re.DOTALL)
_ROTATED = re.compile(r"is_rotation_valid: *false\s+rotation_correction: *(90|180|270)", re.IGNORECASE)


class OlmOcrRecipe(Recipe):
    """Its answer starts with YAML, which may say that the page must be turned and asked about again."""

    def read(self, layout: Sequence[Region]) -> Reading:
        turns = [0]
        while True:
            (answer,) = yield [Question(self.prompt, turn=turns[-1])]
            front = _FRONT_MATTER.match(answer)
            rotated = front and _ROTATED.search(front[1])
            if not rotated or (turn := (turns[-1] + int(rotated[1])) % 360) in turns:
                return self.parse(answer[front.end() :] if front else answer)
            turns.append(turn)


OLMOCR = OlmOcrRecipe(
    name="olmocr",
    # The model was trained on exactly these words.
    prompt="Attached is one page of a document that you must process. Just return the plain text "
    "representation of this document as if you were reading it naturally. Convert equations to LateX and "
    "tables to HTML.\nIf there are any figures or charts, label them with the following markdown syntax "
    "![Alt text describing the contents of the figure](page_startx_starty_width_height.png)\nReturn your "
    "output as markdown, with a front matter section on top specifying values for the primary_language, "
    "is_rotation_valid, rotation_correction, is_table, and is_diagram parameters.",
    prompt_first=True,
    longest_side=1288,
    max_tokens=8000,
)

_REGION = re.compile(
    r"<\|box_start\|>(\d+) (\d+) (\d+) (\d+)<\|box_end\|><\|ref_start\|>(\w+)<\|ref_end\|>"
    r"(?:<\|rotate_(\w+)\|>)?"
)
_TURNS = {"right": 90, "down": 180, "left": 270}
_MINERU_KINDS: dict[str, Kind | None] = {
    "table": "table",
    "equation": "formula",
    **dict.fromkeys(["title", "doc_title", "paragraph_title"], "heading"),
    **dict.fromkeys(["code", "algorithm"], "code"),
    **dict.fromkeys(["image", "chart", "unknown"], "figure"),
    **dict.fromkeys(["caption", "table_caption", "image_caption", "code_caption"], "caption"),
    **dict.fromkeys(["footnote", "table_footnote", "image_footnote", "page_footnote"], "footnote"),
    **dict.fromkeys(["header", "footer", "page_number", "aside_text"], "furniture"),
    **dict.fromkeys(["list", "image_block", "equation_block", "inline_formula"], None),
}


class MinerURecipe(RegionRecipe):
    """The model finds the regions itself, on a square picture of the page, and then reads each."""

    def read(self, layout: Sequence[Region]) -> Reading:
        (answer,) = yield [Question("\nLayout Detection:", size=(1036, 1036))]
        regions = [
            Region(label.lower(), box, _TURNS.get(direction, 0))
            for *corners, label, direction in _REGION.findall(answer)
            if (box := scaled_box([int(corner) for corner in corners], 1000))
        ]
        return (yield from super().read(regions))

    def question(self, region: Region) -> Question:
        penalties = {"presence_penalty": 1, "frequency_penalty": 0.005 if region.label == "table" else 0.05}
        return super().question(region)._replace(options=penalties)


MINERU = MinerURecipe(
    name="mineru",
    kinds=_MINERU_KINDS,
    prompts={
        "text": "\nText Recognition:",
        "table": "\nTable Recognition:",
        "formula": "\nFormula Recognition:",
    },
    system="You are a helpful assistant.",
)
