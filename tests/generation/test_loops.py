"""Which texts are loops. Documents repeat too, and those must never be taken for one."""

import itertools
import json
import random
from pathlib import Path

import pytest

from mmproc.protocols.loops import ending_loop, find_loop

OPENING = "# Harvest\n\nThe table gives the weight of each crop.\n\n"
WORDS = ["the", "of", "model", "page", "reads", "a", "long", "table", "and", "its", "rows"]
PARAGRAPH = " ".join(random.Random(0).choices(WORDS, k=200))


def block(top, text, left=59):
    return f"<text><loc_{left}><loc_{top}><loc_392><loc_{top + 6}>{text}</text>\n"


def found_box(left, label):
    return json.dumps({"bbox_2d": [left, 10, left + 20, 90], "label": label}) + ",\n"


# Each gives the text of round n, and the round by which it must have been noticed.
LOOPS = {
    "a word": (lambda n: "the ", 240),
    "a letter": (lambda n: "a", 900),
    "a sentence": (lambda n: "The cat is sitting on the mat. ", 30),
    "Chinese": (lambda n: "这是一只猫。", 150),
    "a paragraph": (lambda n: PARAGRAPH + "\n\n", 5),
    "a block in one place": (lambda n: block(75, "Results of the survey"), 15),
    "blocks that step": (lambda n: block(10 + 7 * n, "Results of the survey"), 15),
    "blocks that step by a rounded amount": (lambda n: block(round(7.4 * n), "Results of the survey"), 15),
    "two blocks in turn": (lambda n: block(14 * n, "The first one") + block(14 * n + 7, "And the other"), 15),
    "paragraphs that step": (lambda n: block(40 * n, PARAGRAPH), 6),
    "boxes that step": (lambda n: found_box(5 * n, "car"), 70),
    "boxes as fractions": (lambda n: f"a red car [0.1, {n / 100:.2f}, 0.4, {n / 100 + 0.05:.2f}]\n", 20),
    "a numbered list": (lambda n: f"{n + 1}. The cat is asleep.\n", 210),
    "a row that never ends": (lambda n: "<ecel>", 520),
    "a table that never ends": (lambda n: "<fcel>0<fcel>0<ecel><nl>", 210),
    "dots that never end": (lambda n: ". ", 1100),
    "blank lines": (lambda n: "\n", 2100),
}
SCATTERED = random.Random(0).choices(range(400), k=300)
NO_LOOPS = {
    "equal cells in OTSL": ("<fcel>0" * 30 + "<nl>") * 80,
    "equal words in OTSL": ("<fcel>not measured" * 12 + "<nl>\n") * 80,
    "empty cells": ("<ecel>" * 60 + "<nl>") * 60,
    "equal cells in HTML": ("<tr>" + "<td>n/a</td>" * 40 + "</tr>\n") * 100,
    "equal cells in Markdown": "|---|---|---|\n" + "| yes | yes | yes |\n" * 150,
    "equal cells in LaTeX": "none & 0 & 0 & 0 \\\\\n" * 100,
    "equal cells in CSV": "none,0,0,0,0\n" * 150,
    "equal cells with spaces": "0 0 0 0 0 0 0 0\n" * 150,
    "equal rows in JSON": json.dumps([{"item": "Bolt", "count": 1}] * 100),
    "numbered equal rows": "".join(f"| Row {n} | 0 | 0 |\n" for n in range(150)),
    "a long table of small numbers": "".join(f"<fcel>{n % 2}<fcel>{n % 3}<nl>" for n in SCATTERED),
    "leader dots": "".join(f"Chapter {n} {'. ' * 150}{10 * n}\n" for n in range(60)),
    "a long leader": "Index " + "." * 1500 + " 9",
    "a form's lines": ("_" * 80 + "\n") * 60,
    "a refrain": "We all live by the sea, by the sea\n" * 8,
    "counting": ", ".join(map(str, range(2000))),
    "even lines that differ": "".join(block(7 * n, f"Line {n} of the page") for n in range(70)),
    "a column of ticks": "".join(block(10 * n, "Yes") for n in range(45)),
    "a crowd": "".join(found_box(left, "a person") for left in SCATTERED),
    "the manual": (Path(__file__).parents[2] / "docs" / "batch.md").read_text(),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_noticed_soon(name):
    write, rounds = LOOPS[name]
    text = OPENING + "".join(map(write, range(rounds)))
    for unwritten in (0, 1, 9, 20):  # a look may fall anywhere in a round
        loop = ending_loop(text[: len(text) - unwritten])
        assert loop and loop.unit in text
        assert len(OPENING) - 2 <= loop.start <= len(OPENING) + 3 * len(write(0))
    assert find_loop(text + write(rounds) * 200 + "And so it ends.")


@pytest.mark.parametrize("name", NO_LOOPS)
def test_what_documents_repeat_is_no_loop(name):
    text = OPENING + NO_LOOPS[name]
    for end in itertools.chain(range(0, len(text), len(text) // 23 | 1), [len(text)]):
        assert ending_loop(text[:end]) is None
