"""Blank pages, and the text layer's check."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from mmproc import Limits, MediaPolicy
from mmproc.documents.sheet import open_sheet
from mmproc.documents.witness import compare, disagreement
from mmproc.media import DecodeOptions
from mmproc.recipes import Block
from mmproc.recipes.markdown import read_markdown
from tests.documents.helpers import PROSE, lines, write_pdf

TEXT = " ".join(PROSE)


def sheet(source):
    return open_sheet({"image": source}, MediaPolicy(), DecodeOptions(), Limits())


def scan(seed, text="", points=10, ink=30):
    """A4 at 150 dpi: shaded, grainy paper with specks, a punched hole and a dark edge."""
    random = np.random.default_rng(seed)
    paper = np.linspace(225, 245, 1240) + random.normal(0, 4, (1754, 1240))
    page = Image.fromarray(paper.clip(0, 255).astype(np.uint8))
    draw = ImageDraw.Draw(page)
    for x, y, size in random.integers((0, 0, 1), (1240, 1754, 6), (300, 3)).tolist():
        draw.ellipse((x, y, x + size, y + size), fill=40)
    draw.ellipse((50, 600, 85, 635), fill=0)
    draw.rectangle((0, 0, 12, 1754), fill=0)
    draw.text((300, 800), text, fill=ink, font=ImageFont.load_default(points * 150 / 72))
    return page.filter(ImageFilter.GaussianBlur(0.6))


@pytest.mark.parametrize(
    ("text", "points", "ink"),
    [("", 10, 0), ("", 11, 0), ("Notes", 7, 30), ("No", 10, 30), ("Signed", 12, 170)],
)
def test_a_scan_with_specks_is_blank_unless_it_has_a_word(text, points, ink):
    with sheet(scan(points, text, points, ink)) as page:
        assert page.is_blank() == (not text)


@pytest.mark.parametrize(
    ("content", "is_blank"),
    [("", True), ("0.9 g 0 0 612 792 re f", True), (lines("7", size=5), False), ("99 99 99 99 re f", False)],
)
def test_a_pdfs_page(tmp_path, content, is_blank):
    with sheet(write_pdf(tmp_path / "a.pdf", content)) as page:
        assert page.is_blank() == is_blank


@pytest.mark.parametrize(
    ("answer", "missing", "added", "is_bad"),
    [
        (TEXT, [], [], False),
        (TEXT.replace("The garden", "**THEGARDEN**").replace("kilograms", "kilo- grams"), [], [], False),
        (TEXT.replace("148", "$148$"), [], [], False),
        (TEXT.replace("cold", "cool"), ["cold"], ["cool"], False),
        (TEXT.replace("148", "143"), ["148"], ["143"], True),
        (TEXT.replace("and the summer came late", ""), ["the", "and", "summer", "came", "late"], [], True),
        (TEXT + " Nobody wrote these words.", [], ["nobody", "wrote", "these", "words"], True),
    ],
)
def test_words_and_numbers_are_counted_against_the_layer(tmp_path, answer, missing, added, is_bad):
    with sheet(write_pdf(tmp_path / "a.pdf", lines(*PROSE) + " " + lines("Footer 9", top=30))) as page:
        check = compare(read_markdown(answer), page)
    assert (check.words, check.numbers) == (31, 3)
    assert (sorted(check.missing), sorted(check.added)) == (sorted(missing), sorted(added))
    assert bool(disagreement(check)) == is_bad


def test_the_text_in_a_figure_is_not_missed(tmp_path):
    with sheet(write_pdf(tmp_path / "a.pdf", lines(*PROSE) + " " + lines("axis 10 20 30", top=400))) as page:
        assert len(compare([Block("text", TEXT)], page).missing) == 4
        assert not compare([Block("text", TEXT), Block("figure", box=(0.1, 0.4, 0.9, 0.6))], page).missing


def test_a_layer_in_a_font_with_a_wrong_map_is_no_witness(tmp_path):
    shifted = str.maketrans("abcdefghijklmnopqrstuvwxy", "bcdefghijklmnopqrstuvwxyz")
    with sheet(write_pdf(tmp_path / "a.pdf", lines(*(line.translate(shifted) for line in PROSE)))) as page:
        assert compare([Block("text", TEXT)], page) is None
        assert disagreement(compare([Block("text", "A paper that the model made up. " * 5)], page))


def test_a_few_words_beside_a_bitmap_show_only_what_is_left_out(tmp_path):
    bitmap = "q 99 0 0 99 72 300 cm BI /W 1 /H 1 /BPC 8 /CS /G ID x EI Q "
    with sheet(write_pdf(tmp_path / "a.pdf", bitmap + lines("Dig sow water weed"))) as page:
        assert compare([Block("text", f"Dig sow water weed. {TEXT}")], page) is None
        check = compare([Block("text", TEXT)], page)
    assert disagreement(check) and not check.added
