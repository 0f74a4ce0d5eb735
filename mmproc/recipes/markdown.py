"""Reads an answer in Markdown, with tables as pipes or HTML, and formulas in LaTeX."""

from __future__ import annotations

import re
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

from mmproc.recipes.blocks import INLINE_MATH, Block, Cell, inert_latex, with_dollars
from mmproc.recipes.tables import read_html_table

# Without rules for HTML and link definitions, such lines stay text and none is lost.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table").disable(["reference", "code"])
_WRAPPED = re.compile(r"\s*```(?:markdown|md)\n(.*?)(?:\n```)?\s*", re.DOTALL)  # as chat models like to
# What Markdown's own rules would cut up. Code comes first, since it may hold the others.
_WHOLE = re.compile(
    r"^```[^\n]*\n.*?^```"
    r"|(?P<table><table\b.*?(?:</table>|\Z))"
    r"|^[ \t]*(?P<formula>\$\$(?:(?!\$\$).)+\$\$|\\\[(?:(?!\\\]).)+\\\])[ \t]*$",
    re.DOTALL | re.MULTILINE,
)
_DELIMITED = re.compile(r"\$\$(.*)\$\$|\\\[(.*)\\\]|\\\((.*)\\\)|\$(.*)\$", re.DOTALL)
_IMAGE = re.compile(r"!\[([^\]]*)\]\([^)]*\)")
_CODE_SPAN = re.compile(r"(?<![`\\])(`[^`]+`)(?!`)")
_HTML_OR_PICTURE = re.compile(
    r"\\.|(<(?!/?(?:su[bp]|br ?/?)>|https?://)(?=[A-Za-z/!?])|!(?=\[)|\](?=\((?!http)))"
)
_WRAPPER_TAG = re.compile(r"</?(?:center|div|html|body)\b[^<>]*>")


def read_markdown(answer: str) -> list[Block]:
    """The blocks, which have no boxes. Of a link to a picture, which cannot exist, only the text stays."""
    if wrapped := _WRAPPED.fullmatch(answer):
        answer = wrapped[1]
    blocks: list[Block] = []
    position = 0
    for match in _WHOLE.finditer(answer):
        if match.lastgroup:
            blocks += _read_prose(answer[position : match.start()])
            if match["table"]:
                blocks.append(Block("table", table=read_html_table(match["table"])))
            else:
                blocks.append(Block("formula", bare_latex(match["formula"])))
            position = match.end()
    return [*blocks, *_read_prose(answer[position:])]


def bare_latex(formula: str) -> str:
    """Without the delimiters around it."""
    match = _DELIMITED.fullmatch(formula.strip())
    return (match[match.lastindex or 0] if match else formula).strip()


def _read_prose(text: str) -> Iterator[Block]:
    for node in SyntaxTreeNode(_PARSER.parse(text)).children:
        yield from _read_node(node, depth=0)


def _read_node(node: SyntaxTreeNode, depth: int) -> Iterator[Block]:
    if node.type == "heading":
        yield Block("heading", _inline(node), level=int(node.tag[1]))
    elif node.type == "paragraph":
        yield Block("text", _inline(node))
    elif node.type == "fence":
        yield Block("code", node.content.rstrip("\n"), marker=node.info.strip())
    elif node.type == "table":
        rows = (row for section in node.children for row in section.children)
        yield Block("table", table=tuple(tuple(map(_cell, row.children)) for row in rows))
    elif node.type == "list_item":
        children = list(node.children)
        text = _inline(children.pop(0)) if children and children[0].type == "paragraph" else ""
        yield Block("list_item", text, level=depth, marker=f"{node.info}." if node.info else "")
        for child in children:
            yield from _read_node(child, depth + 1)
    else:  # a list or a quote
        for child in node.children:
            yield from _read_node(child, depth)


def _cell(node: SyntaxTreeNode) -> Cell:
    pieces = INLINE_MATH.split(with_dollars(node.children[0].content))
    pieces[::2] = [re.sub(r"\*\*|`|\\(?=[^\w\s])", "", piece).replace("<br>", " ") for piece in pieces[::2]]
    return Cell("".join(pieces))


def _inline(node: SyntaxTreeNode) -> str:
    """Its Markdown on one line, in which nothing runs or is fetched when it is shown."""
    pieces = _CODE_SPAN.split(" ".join(node.children[0].content.split()))
    pieces[::2] = map(_inert, pieces[::2])
    return "".join(pieces).strip()


def _inert(text: str) -> str:
    pieces = INLINE_MATH.split(with_dollars(_WRAPPER_TAG.sub("", _IMAGE.sub(r"\1", text))))
    pieces[::2] = [
        _HTML_OR_PICTURE.sub(lambda m: f"\\{m[1]}" if m[1] else m[0], each) for each in pieces[::2]
    ]
    pieces[1::2] = map(inert_latex, pieces[1::2])
    return "".join(pieces)
