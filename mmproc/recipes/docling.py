"""Reads DocTags and DocLang, the formats of the Docling project, with its docling-core."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from msgspec.structs import replace

from mmproc.recipes.blocks import Block, Box, Cell, Kind, Table, escaped, scaled_box

_TAG_OR_LESS = re.compile(r"<[^<>\s]+>|<")
_NUMBERED_TAG = re.compile(r"</?(?:loc|key|value|link|section_header_level)_\d+>|<_\S+_>|<\w+_\w+>")
_OPENS_OR_CLOSES = re.compile(r"<(/?)(\w+)>(?=(<loc_|<list_item>)?)")
_LESS_THAN = "\ue000"  # stands in for a "<" of the page's own, which docling-core would take for a tag's
_BULLET = re.compile(r"^[·•●○■□▪◦‣∙–\uf000-\uf0ff-]\s+")  # the range is of Word's symbol fonts
_ITEM_BOX = re.compile("<list_item>" + r"<loc_(\d{1,3})>" * 4)
_GRID = 500
_INDENTS = 0.02, 0.12  # of the page: less is a longer number, and more is another column
_NUMBER = re.compile(r"(\d{1,3})[.)]\s+")
_KINDS: dict[str, Kind] = {
    "caption": "caption",
    "footnote": "footnote",
    "page_header": "furniture",
    "page_footer": "furniture",
}
_CHECKBOXES = {"checkbox_selected": "☑ ", "checkbox_unselected": "☐ "}


def read_doctags(answer: str) -> list[Block]:
    """An answer that was cut keeps what it has of its last block."""
    from docling_core.types.doc.doctags import DocTagsDocument
    from docling_core.types.doc.document import DoclingDocument

    tags = _TAG_OR_LESS.sub(_protected, answer)
    tags = re.sub(r"<(/?)(?:paragraph|reference|handwritten_text|document_index)>", r"<\1text>", tags)
    pages = DocTagsDocument.from_doctags_and_image_pairs([_closed(tags)], None)
    blocks = list(_blocks(DoclingDocument.load_from_doctags(pages)))
    blocks = list(_nested(_with_item_boxes(blocks, tags)))
    untagged = _TAG_OR_LESS.sub(" ", tags).replace(_LESS_THAN, "<")
    return blocks or [Block("text", escaped(untagged))]


def read_doclang(answer: str) -> list[Block]:
    """DocLang is XML, so one that was cut is read as far as its last whole element."""
    from docling_core.transforms.deserializer.doclang import DocLangDocDeserializer

    body = re.sub(r"\A.*?<doclang\b[^>]*>", "", answer, flags=re.DOTALL).partition("</doclang>")[0]
    depth, end = 0, 0
    for tag in re.finditer(r"<(/?)[a-z_]+(?:\s[^<>]*?)?(/?)>", body):
        depth += -1 if tag[1] else 0 if tag[2] else 1
        end = end if depth else tag.end()
    xml = f"<doclang>{body[:end]}</doclang>"
    return list(_blocks(DocLangDocDeserializer().deserialize_str(xml, repair_unescaped_text=True)))


@cache
def _known_tags() -> frozenset[str]:
    from docling_core.types.doc.tokens import DocumentToken

    return frozenset(DocumentToken.get_special_tokens())


def _protected(match: re.Match[str]) -> str:
    tag = match[0]
    if tag == "<|end_of_text|>":
        return ""
    return tag if tag in _known_tags() or _NUMBERED_TAG.fullmatch(tag) else _LESS_THAN + tag[1:]


def _closed(tags: str) -> str:
    """With an end for each block that is still open."""
    still_open: list[str] = []
    for closes, name, opens_a_block in _OPENS_OR_CLOSES.findall(tags):
        if closes and name in still_open:
            del still_open[still_open.index(name) :]
        elif opens_a_block and not closes and not name.startswith("loc_"):
            still_open.append(name)
    return tags + "".join(f"</{name}>" for name in reversed(still_open))


def _blocks(document: Any) -> Iterator[Block]:
    """In reading order. docling-core puts a caption before its table or figure, even one that is below."""
    from docling_core.types.doc.document import ContentLayer

    caption = None
    for item, _ in document.iterate_items(included_content_layers=set(ContentLayer), traverse_pictures=True):
        block = _block(item, document)
        if caption and caption.box and block.box and block.kind in ("table", "figure"):
            yield from sorted([caption, block], key=lambda each: (each.box or ())[1:2])
        else:
            yield from [caption] if caption else []
            yield from [block] if block.kind != "caption" else []
        caption = block if block.kind == "caption" else None
    yield from [caption] if caption else []


def _with_item_boxes(blocks: list[Block], tags: str) -> list[Block]:
    """docling-core drops the boxes of a list's items, unless it is given the page's picture."""
    items = [at for at, block in enumerate(blocks) if block.kind == "list_item"]
    found = [scaled_box(list(map(int, corners)), _GRID) for corners in _ITEM_BOX.findall(tags)]
    boxes = dict(zip(items, found, strict=True)) if len(items) == len(found) else {}
    return [replace(block, box=boxes.get(at, block.box)) for at, block in enumerate(blocks)]


def _nested(blocks: Iterable[Block]) -> Iterator[Block]:
    """Gives a list's items their depths, which DocTags shows only by their boxes."""
    least, most = _INDENTS
    lefts: list[float] = []  # of each depth so far
    for block in blocks:
        if block.kind != "list_item" or block.box is None:
            lefts.clear()
            yield block
            continue
        left = block.box[0]
        lefts = [each for each in lefts if left - each >= least]
        lefts = [*lefts, left] if lefts and left - lefts[-1] <= most else [left]
        yield replace(block, level=len(lefts) - 1)


def _block(item: Any, document: Any) -> Block:
    label, box = item.label.value, _box(item, document)
    text = getattr(item, "text", "").replace(_LESS_THAN, "<")
    if label in ("table", "document_index"):
        return Block("table", box=box, table=_table(item.data))
    if label in ("picture", "chart"):
        return Block("figure", box=box)
    if label == "formula":
        return Block("formula", text, box)
    if label == "code":
        language = item.code_language.value.lower()
        return Block("code", text, box, marker="" if language == "unknown" else language)
    if label in ("title", "section_header"):
        return Block("heading", escaped(text), box, level=1 + getattr(item, "level", 0))
    if label == "list_item":
        number = _NUMBER.match(text)
        marker = f"{number[1]}." if number else item.marker if item.enumerated else ""
        return Block(
            label, escaped(text[number.end() :] if number else _BULLET.sub("", text)), box, 0, marker
        )
    if hasattr(item, "graph"):  # a form's keys and values
        text = " ".join(cell.text for cell in item.graph.cells).replace(_LESS_THAN, "<")
    return Block(_KINDS.get(label, "text"), _CHECKBOXES.get(label, "") + escaped(text), box)


def _box(item: Any, document: Any) -> Box | None:
    if not item.prov:
        return None
    box, size = item.prov[0].bbox, document.pages[item.prov[0].page_no].size
    return scaled_box((box.l / size.width, box.t / size.height, box.r / size.width, box.b / size.height), 1)


def _table(data: Any) -> Table:
    rows: list[list[Cell]] = [[] for _ in range(data.num_rows)]
    for cell in data.table_cells:
        text = cell.text.replace(_LESS_THAN, "<").strip()
        rows[cell.start_row_offset_idx].append(Cell(text, cell.row_span, cell.col_span))
    return tuple(map(tuple, rows))
