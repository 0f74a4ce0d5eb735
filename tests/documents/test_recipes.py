"""Answers in the forms that the makers document become the right blocks, and stay text."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from mmproc import MultiModalProcessor
from mmproc.documents.markdown import page_markdown
from mmproc.documents.stored import Page
from mmproc.errors import OptionError
from mmproc.recipes import Block, Cell, Region, find_recipe
from mmproc.recipes.blocks import escaped
from mmproc.recipes.docling import read_doclang, read_doctags
from mmproc.recipes.lookup import recipe_for
from mmproc.recipes.markdown import read_markdown
from mmproc.recipes.tables import read_table

VIEWER = MarkdownIt("commonmark").enable("table")
AT = "<loc_50><loc_100><loc_450><loc_200>"


def written(blocks):
    return page_markdown(Page(version=1, blocks=tuple(blocks)))


def follow(name, *rounds, layout=()):
    """The questions of each round and the blocks, of a recipe that is given these answers."""
    reading, asked = find_recipe(name).read(layout), []
    asked.append(next(reading))
    for answers in rounds[:-1]:
        asked.append(reading.send(answers))
    with pytest.raises(StopIteration) as finished:
        reading.send(rounds[-1])
    return asked, finished.value.value


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("paddleocr_vl", "paddleocr-vl"),
        ("deepseek_ocr2", "deepseek-ocr"),
        ("glm_ocr", "glm-ocr"),
        ("lighton_ocr", "lighton-ocr"),
        ("idefics3", "markdown"),  # of granite-docling's family, but with no DocTags in its vocabulary
        ("qwen2_5_vl", "markdown"),
    ],
)
def test_a_checkpoint_gets_its_familys_recipe(checkpoint, name, recipe):
    processor = MultiModalProcessor.from_pretrained(checkpoint(name))
    assert recipe_for(processor.checkpoint, processor.tokenizer).name == recipe


def test_an_unknown_recipe_is_refused_with_the_known_ones():
    with pytest.raises(OptionError, match="olmocr"):
        find_recipe("olmo")


def test_doctags():
    blocks = read_doctags(
        f"<doctag><title>{AT}Harvest</title>\n<text>{AT}If a <b and c> d, see <html>.</text>"
        f"<ordered_list><list_item>{AT}4. Four</list_item></ordered_list>"
        f"<otsl>{AT}<ched>Crop<ched>p<nl><fcel>Beans<fcel><0.05<nl></otsl>"
        f"<picture>{AT}<logo><caption><loc_50><loc_210><loc_450><loc_220>Below</caption></picture>"
        f"<formula>{AT}a^2</formula><code>{AT}<_Python_>x = 1</code><text>{AT}Cut sho"
    )
    assert blocks[0] == Block("heading", "Harvest", (0.1, 0.2, 0.9, 0.4), level=1)
    assert written(blocks).split("\n\n") == [
        "# Harvest",
        "If a \\<b and c> d, see \\<html>.",
        "4. Four",
        "| Crop | p |\n| --- | --- |\n| Beans | <0.05 |",
        "[Figure]",
        "Below",
        "$$\na^2\n$$",
        "```python\nx = 1\n```",
        "Cut sho",
    ]


def test_doctags_lists_nest_by_their_boxes_and_scripts_stay_inline():
    items = {25: "\uf0b7 One", 50: "· Inner", 49: "x$_{i}$$^{2}$", 26: "Two", 260: "Next column"}
    tags = "".join(
        f"<list_item><loc_{x}><loc_9><loc_490><loc_20>{text}</list_item>" for x, text in items.items()
    )
    markdown = written(read_doctags(f"<doctag><unordered_list>{tags}</unordered_list>"))
    assert markdown == "- One\n    - Inner\n    - x$_{i}{}^{2}$\n- Two\n- Next column"


def test_doclang_that_was_cut():
    table = "<table><ched/>a<ched/>b<nl/><fcel/>1<fcel/>2<nl/></table>"
    blocks = read_doclang(f'<doclang><heading level="2">Hi</heading><text>a & b</text>{table}<text>cu')
    assert written(blocks) == "## Hi\n\na & b\n\n| a | b |\n| --- | --- |\n| 1 | 2 |"


def test_otsl_and_html_give_the_same_spans():
    otsl = read_table("<fcel>A<lcel><fcel>B<nl><ucel><xcel><fcel>1 < 2<nl><ecel><fcel>x<fcel>y<nl>")
    html = written([Block("table", table=otsl)])
    assert otsl[:2] == ((Cell("A", 2, 2), Cell("B")), (Cell("1 < 2"),))
    assert '<th rowspan="2" colspan="2">A</th>' in html and read_table(html) == otsl


def test_markdown_from_a_chat_model():
    answer = (
        "```markdown\n# Title\nIt costs $5 or $6, and \\( x_1 \\)\nis **bold**.\n\n1. One\n   - Inner\n\n"
        "\\[\na\n= b\n\\]\n<table><tr><td>a<td>b|c</tr>\n\n<tr><td>1<td>2</table>\n![A cat](cat.png)\n```"
    )
    assert written(read_markdown(answer)).split("\n\n") == [
        "# Title",
        "It costs $5 or $6, and $x_1$ is **bold**.",
        "1. One\n    - Inner",
        "$$\na = b\n$$",
        "| a | b\\|c |\n| --- | --- |\n| 1 | 2 |",
        "A cat",
    ]


PIECES = ["<script>", "<img src=x>", "![a](http://b/c)", "[a](javascript:b)", "$", "$$", "`", "\\", "\n", " "]
PIECES += [
    "*",
    "_",
    "# ",
    "1. ",
    "- ",
    "> ",
    "<!--",
    "&amp;",
    "a",
    "|",
    "<table><td>",
    "[a]: b",
    "---",
    "~~~",
]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=7).map("".join)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(TEXTS)
def test_text_stays_text_in_a_viewer(text):
    shown = VIEWER.render(written([block for block in read_markdown(text) if block.text or block.table]))
    assert not any(tag in shown for tag in ("<script", "<img", "<a ", "<!--"))
    if "$" not in text and text.strip():
        _, inline, _ = VIEWER.parse(written([Block("text", escaped(text))]))
        assert "".join(token.content for token in inline.children) == " ".join(text.split())


def test_deepseeks_labels_and_boxes():
    _, blocks = follow(
        "deepseek-ocr",
        [
            "<|ref|>sub_title<|/ref|><|det|>[[0, 0, 999, 100]]<|/det|>\n## Beds\n\n"
            "<|ref|>image<|/ref|><|det|>[[0, 333, 999, 666]]<|/det|>\n\n"
            "<|ref|>image_caption<|/ref|><|det|>[[0, 700, 999, 720]]<|/det|>\n<center>Fig. 1</center>"
        ],
    )
    assert [(block.kind, block.text) for block in blocks] == [
        ("heading", "Beds"),
        ("figure", ""),
        ("caption", "Fig. 1"),
    ]
    assert blocks[1].box == pytest.approx((0, 1 / 3, 1, 2 / 3), abs=1e-3)


def test_olmocr_is_asked_again_turned_but_not_for_ever():
    def answer(valid, text):
        return [
            f"---\nprimary_language: en\nis_rotation_valid: {valid}\nrotation_correction: 90\n---\n{text}"
        ]

    asked, blocks = follow("olmocr", answer(False, "sideways"), answer(True, "Upright."))
    assert [question.turn for (question,) in asked] == [0, 90] and written(blocks) == "Upright."
    asked, _ = follow("olmocr", *[answer(False, "")] * 4)
    assert [question.turn for (question,) in asked] == [0, 90, 180, 270]


def test_mineru_finds_the_regions_and_then_reads_them():
    found = [("100 100 900 200", "title", "up"), ("100 300 900 600", "table", "right")]
    found += [("200 400 300 450", "text", "up"), ("100 700 500 900", "image", "up")]
    layout = "\n".join(
        f"<|box_start|>{box}<|box_end|><|ref_start|>{label}<|ref_end|><|rotate_{way}|>"
        for box, label, way in found
    )
    (first, second), blocks = follow("mineru", [layout], ["Beds", "<fcel>a<fcel>b<nl>"])
    assert first[0].size == (1036, 1036)
    assert [question[:3] for question in second] == [
        ("\nText Recognition:", (0.1, 0.1, 0.9, 0.2), 0),
        ("\nTable Recognition:", (0.1, 0.3, 0.9, 0.6), 90),
    ]
    assert written(blocks) == "## Beds\n\n| a | b |\n| --- | --- |\n\n[Figure]"


@pytest.mark.parametrize(("name", "prompt"), [("paddleocr-vl", "OCR:"), ("glm-ocr", "Text Recognition:")])
def test_regions_are_read_in_the_layouts_order(name, prompt):
    layout = [
        Region("display_formula", (0.1, 0.6, 0.9, 0.7)),
        Region("text", (0.1, 0.1, 0.9, 0.5)),
        Region("inline_formula", (0.2, 0.2, 0.3, 0.25)),
    ]
    (questions,), blocks = follow(name, ["$$ e^x $$", "Let $ x_1 $ be."], layout=layout)
    assert [question.prompt for question in questions] == ["Formula Recognition:", prompt]
    assert written(blocks) == "$$\ne^x\n$$\n\nLet $x_1$ be."
