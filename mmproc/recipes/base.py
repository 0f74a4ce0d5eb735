"""The two ways to read a page: whole, or region by region."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from mmproc.recipes.blocks import WHOLE_PAGE, Block, Box, Kind, escaped, share_inside
from mmproc.recipes.markdown import bare_latex, read_markdown
from mmproc.recipes.tables import read_table

_NESTED = 0.8  # a region with this much of its area in a larger one is read as part of that


class Question(NamedTuple):
    """A prompt about a page, or about a part of it."""

    prompt: str
    box: Box = WHOLE_PAGE
    turn: int = 0
    """Degrees by which the picture is turned anticlockwise: 0, 90, 180 or 270."""
    size: tuple[int, int] | None = None
    """A width and height that the picture is stretched to."""
    options: Mapping[str, Any] = {}
    """Of `GenerationConfig`, over the recipe's."""


class Region(NamedTuple):
    """A part of a page, under its finder's label."""

    label: str
    box: Box
    turn: int = 0


Reading = Generator[Sequence[Question], Sequence[str], list[Block]]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Reads a page with one question. docs/convert.md describes each field."""

    name: str
    prompt: str = ""
    parse: Callable[[str], list[Block]] = read_markdown
    dpi: float = 200
    longest_side: int | None = None
    max_tokens: int = 8192
    options: Mapping[str, Any] = field(default_factory=dict)
    system: str | None = None
    prompt_first: bool = False
    own_token: str | None = None
    """A token that the checkpoints which it suits have, where others of their family lack it."""
    layout_model: str | None = None

    def read(self, layout: Sequence[Region]) -> Reading:
        """Yield questions, get their answers, and return the blocks. `layout` is what `layout_model` found.

        It runs anew whenever answers come, perhaps in another process, so it must depend on nothing else.
        """
        (answer,) = yield [Question(self.prompt)]
        return self.parse(answer)


@dataclass(frozen=True, kw_only=True)
class RegionRecipe(Recipe):
    """Asks about each region of a page by itself."""

    prompts: Mapping[Kind, str]
    """For a kind of block. Any kind that is not here gets that of "text"."""
    kinds: Mapping[str, Kind | None]
    """For a region's label. None drops one that only groups others, and a label that is not here is text."""
    title_label: str = "doc_title"

    def read(self, layout: Sequence[Region]) -> Reading:
        regions = self._outermost(layout)
        if not regions:  # the page is not blank, so something is there to read
            regions = [Region("text", WHOLE_PAGE)]
        asked = [region for region in regions if self._kind(region) != "figure"]
        answers = dict(zip(asked, (yield list(map(self.question, asked))), strict=True))
        return [block for region in regions for block in self._blocks(region, answers.get(region, ""))]

    def question(self, region: Region) -> Question:
        return Question(self.prompts.get(self._kind(region), self.prompts["text"]), region.box, region.turn)

    def _kind(self, region: Region) -> Kind:
        return self.kinds.get(region.label) or "text"

    def _outermost(self, layout: Sequence[Region]) -> list[Region]:
        """Without those that lie in another, such as an inline formula. Of two alike, the first stays."""
        regions = [region for region in layout if self.kinds.get(region.label, "text")]
        kept: list[Region] = []
        for region in sorted(regions, key=lambda each: -share_inside(WHOLE_PAGE, each.box)):
            holders = [other for other in kept if share_inside(region.box, other.box) >= _NESTED]
            # A figure is not read, so the text on a slide's background would be lost.
            if all(self._kind(other) == "figure" != self._kind(region) for other in holders):
                kept.append(region)
        return sorted(kept, key=regions.index)

    def _blocks(self, region: Region, answer: str) -> list[Block]:
        kind, box = self._kind(region), region.box
        if kind == "table" and (table := read_table(answer)):
            return [Block(kind, box=box, table=table)]
        if kind in ("table", "text"):
            return [replace(block, box=box) for block in self.parse(answer)]
        if kind in ("formula", "code"):
            return [Block(kind, bare_latex(answer) if kind == "formula" else answer.strip("\n"), box)]
        if kind == "heading":
            level = 1 if region.label == self.title_label else 2
            return [Block(kind, escaped(answer.lstrip("# ")), box, level)]
        return [Block(kind, escaped(answer), box)]


PLAIN = Recipe(
    name="markdown",
    prompt="Convert this page to Markdown, in reading order. Copy its text exactly, and add nothing. Write "
    "tables in HTML, and formulas in LaTeX between dollar signs. Leave out running headers, footers and page "
    "numbers. Answer with the Markdown alone.",
    longest_side=1540,
    max_tokens=4096,
)
"""For any chat model."""
