"""Pages become one document."""

import pytest

from mmproc.documents.assembly import flow
from mmproc.documents.markdown import markdown
from mmproc.documents.stored import Page
from mmproc.recipes import Block
from mmproc.recipes.markdown import read_markdown


def document(*pages, numbers=None):
    """The paragraphs that come of pages, each given as Markdown or as blocks."""
    read = [Page(version=1, blocks=tuple(read_markdown(p) if isinstance(p, str) else p)) for p in pages]
    numbered = zip(numbers or range(1, len(read) + 1), read, strict=True)
    return "".join(markdown(flow(numbered), lambda _: "[Figure]")).strip().split("\n\n")


def body(*pages, **options):
    return [paragraph for paragraph in document(*pages, **options) if not paragraph.startswith("<!--")]


@pytest.mark.parametrize(
    ("end", "start", "expected"),
    [
        ("The beans grew", "well in June.", ["The beans grew well in June."]),
        ("The toma-", "toes grew.", ["The tomatoes grew."]),
        ("豆はよく", "育った。", ["豆はよく育った。"]),
        ("The beans grew.", "iPhones did not.", ["The beans grew.", "iPhones did not."]),
        ("Yours truly", "The next letter.", ["Yours truly", "The next letter."]),
    ],
)
def test_a_paragraph_that_crosses_a_page_break(end, start, expected):
    assert body(end, start) == expected


def test_a_paragraph_is_joined_around_furniture_and_footnotes_but_not_over_a_missing_page():
    first = [Block("text", "Beans grew"), Block("footnote", "1 A note."), Block("furniture", "1")]
    second = [Block("furniture", "Report"), Block("figure"), Block("text", "well."), Block("text", "More.")]
    expected = ["<!-- page 1 -->", "Beans grew well.", "1 A note.", "<!-- page 2 -->", "[Figure]", "More."]
    assert document(first, second) == expected
    assert "Beans grew" in document(first, second, numbers=[1, 3])
    assert "Beans grew" in document(first, [Block("figure")], second, numbers=[1, 3, 4])


@pytest.mark.parametrize(
    ("second", "is_joined"),
    [
        ("|Crop|kg|\n|-|-|\n|Peas|3|", True),
        ("|Peas|3|\n|-|-|", True),
        ("|Tool|Price|\n|-|-|\n|Hoe|3|", False),
        ("|Peas|3|4|\n|-|-|-|", False),
        ("## Next year\n\n|Crop|kg|\n|-|-|\n|Peas|3|", False),
    ],
)
def test_a_table_that_crosses_a_page_break(second, is_joined):
    first = body("|Crop|kg|\n|-|-|\n|Beans|62|", second)[0]
    assert first == "| Crop | kg |\n| --- | --- |\n| Beans | 62 |" + "\n| Peas | 3 |" * is_joined


def test_unlabelled_running_headers_and_page_numbers_go_and_totals_stay():
    totals = [105, 230, 17]
    pages = [
        f"Garden report, {n + 40}\n\n# Bed\n\nTotal: {total}\n\n- {n} -" for n, total in enumerate(totals, 1)
    ]
    pages = [page.replace("\n- ", "\n\\- ") for page in pages]
    assert body(*pages) == [text for total in totals for text in ("# Bed", f"Total: {total}")]


def test_what_is_called_a_header_in_the_middle_of_a_page_stays():
    page = [
        Block("furniture", "Running", (0.1, 0.02, 0.9, 0.05)),
        Block("furniture", "Real", (0.2, 0.4, 0.8, 0.5)),
        Block("text", "Body.", (0.2, 0.5, 0.8, 0.6)),
        Block("furniture", "62", (0.5, 0.65, 0.52, 0.66)),
    ]
    assert body(page) == ["Real", "Body."]


def test_a_page_that_is_all_furniture_keeps_what_does_not_recur():
    def page(words):
        header, number = (0.1, 0.02, 0.9, 0.05), (0.5, 0.95, 0.52, 0.96)
        boxes = {"Report": header, words: (0.09, 0.15, 0.14, 0.87), "7": number}
        return [Block("furniture", text, box) for text, box in boxes.items()]

    assert body(page("A sideways note."), page("Another.")) == ["A sideways note.", "Another."]


@pytest.mark.parametrize(
    ("second", "joined"),
    [
        ("and the peas did not.", True),
        ("a) the peas", False),
        ("garden.example/beans", False),
        ("Peas", False),
    ],
)
def test_a_sentence_that_runs_into_the_next_column(second, joined):
    first = "In the northern bed the beans grew well in June"
    assert len(body([Block("text", first), Block("text", second)])) == (1 if joined else 2)


def test_pages_are_not_all_held():
    read = []

    def pages():
        for number in range(1, 2001):
            read.append(number)
            yield (
                number,
                Page(version=1, blocks=(Block("figure"),) if number > 1 else (Block("text", "Open"),)),
            )

    for piece in flow(pages()):
        if isinstance(piece, str):
            assert read[-1] - int(piece.split()[2]) <= 6
