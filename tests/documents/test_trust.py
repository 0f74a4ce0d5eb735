"""Blank pages, and the text layer's check."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter, ImageFont

from mmproc import Limits, MediaPolicy
from mmproc.documents.alignment import Layer
from mmproc.documents.sheet import open_sheet
from mmproc.documents.unread import unread_share
from mmproc.documents.verdict import judge
from mmproc.documents.witness import compare, disagreement
from mmproc.media import DecodeOptions
from mmproc.recipes import Block, Cell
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


ROWS = [
    ["Crop", "Bed", "Kilograms"],
    ["Beans", "North", "62"],
    ["Peas", "South", "7"],
    ["Leeks", "East", "7"],
]


def grid(rows, sideways=False):
    """A page's content: a table whose first cell has two lines, with the others centred beside them."""
    cells = [
        f"BT /F 10 Tf {100 + 90 * x} {500 - 30 * y - (6 if x and not y else 0)} Td ({cell}) Tj ET"
        + (" BT /F 10 Tf 100 488 Td (grown) Tj ET" if x == y == 0 else "")
        for y, row in enumerate(rows)
        for x, cell in enumerate(row)
    ]
    return ("0 1 -1 0 612 0 cm " if sideways else "") + " ".join(cells)


@pytest.mark.parametrize("sideways", [False, True])
@pytest.mark.parametrize(
    ("crops", "has_slipped"),
    [
        (["Beans", "Peas", "Leeks"], False),
        (["Beens", "Peas", ""], False),
        (["", "Beans", "Peas"], True),
        (["Peas", "Beans", "Leeks"], True),
    ],
)
def test_a_table_whose_rows_have_slipped(tmp_path, crops, has_slipped, sideways):
    rows = [[first, *row[1:]] for first, row in zip(["Crop grown", *crops], ROWS, strict=True)]
    table = tuple(tuple(map(Cell, row)) for row in rows)
    with sheet(write_pdf(tmp_path / "a.pdf", grid(ROWS, sideways))) as page:
        assert Layer(page.words()).has_other_rows(table) == has_slipped


def test_print_outside_the_boxes_is_unread_but_rules_margins_and_specks_are_not(tmp_path):
    upper, lower = (0.1, 0.09, 0.7, 0.17), (0.1, 0.47, 0.7, 0.55)
    rules = " ".join(f"72 {y} 468 20 re S" for y in range(100, 300, 20))
    content = " ".join([lines(*PROSE), lines(*PROSE, top=400), lines(*PROSE, top=50), rules])
    with sheet(write_pdf(tmp_path / "a.pdf", content)) as page:
        assert unread_share(page.overview(), [upper, lower]) == 0
        assert unread_share(page.overview(), [upper]) == pytest.approx(1 / 3, abs=0.08)
    with sheet(scan(0, "Notes")) as page:
        assert unread_share(page.overview(), [upper]) == 0


def test_text_on_empty_paper_goes_unless_the_layer_has_it(tmp_path):
    heading = Block("heading", "Appendix", (0.11, 0.1, 0.22, 0.12))
    misplaced = Block("text", "Sown in May.", (0.1, 0.8, 0.3, 0.82))
    invented = [
        Block("text", "The following table shows the cases.", (0.11, 0.16, 0.9, 0.19)),
        Block("table", box=(0.11, 0.2, 0.9, 0.4), table=((Cell("Year"), Cell("2004")),)),
    ]
    with sheet(write_pdf(tmp_path / "a.pdf", lines("Appendix", *[""] * 20, "Sown in May."))) as page:
        verdict = judge([heading, *invented, misplaced], page)
    assert (verdict.blocks, verdict.doubts) == ((heading, misplaced), ())
