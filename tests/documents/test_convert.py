"""The whole job, on a server whose answers the test chooses, and on tiny models."""

import json
import re
import shutil
from pathlib import Path

import pytest
from PIL import Image
from typer.testing import CliRunner

from mmproc import GenerationConfig, load_image
from mmproc.cli.app import app
from mmproc.documents import convert
from mmproc.documents.folder import write_documents
from mmproc.documents.sheet import open_sheet
from mmproc.errors import BatchError, CheckpointError, OptionError, RequestError
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy
from mmproc.recipes import Recipe, register_recipe
from tests.batch.helpers import write_archive
from tests.documents.helpers import PROSE, SHOUTING, answering, lines, parts_of, read_pages, write_pdf

TEXT = " ".join(PROSE)
LOOP = "The garden gave more. " + "And then the same sentence came once again. " * 60
VERSION_1 = Path(__file__).with_name("version_1")
SHORT = GenerationConfig(max_new_tokens=3)


def test_the_command_marks_what_it_cannot_trust_and_resumes(model, tmp_path):
    write_pdf(tmp_path / "in" / "a" / "report.pdf", lines(*PROSE), "")
    (tmp_path / "in" / "broken.pdf").write_bytes(b"%PDF-1.7\n")
    out = tmp_path / "out"
    with answering(lambda body: TEXT.replace("148", "143")) as server:
        command = ["convert", str(tmp_path / "in"), str(out), "--model", model, "--base-url", server.url]
        result = CliRunner().invoke(app, [*command, "--dpi", "40"])
        assert result.exit_code == 3, result
        assert (
            "1 page(s) suspect, 1 blank" in result.stdout and "a/report.pdf#page=1: Of the" in result.stdout
        )
        markdown = (out / "a" / "report.md").read_text()
        first, doubt, text, second = markdown.strip().split("\n\n")
        assert (first, second) == ("<!-- page 1 -->", "<!-- page 2: blank -->")
        assert doubt.startswith("> **Check page 1.**") and "143" in text
        assert "truncated" in (out / "broken.md").read_text()
        assert (out / "report.html").exists()

        shutil.rmtree(out / "a")
        assert CliRunner().invoke(app, [*command, "--dpi", "40"]).exit_code == 3
        assert (out / "a" / "report.md").read_text() == markdown
        assert len(server.requests) == 1


@pytest.mark.slow
@pytest.mark.parametrize("loops", [1, 3])
def test_a_loop_is_tried_again_in_other_ways(model, tmp_path, loops):
    answers = iter([LOOP] * loops + [TEXT])
    with answering(lambda body: next(answers)) as server:
        source = write_pdf(tmp_path / "a.pdf", lines(*PROSE))
        summary = convert(source, tmp_path / "out", model, base_url=server.url, dpi=40)
    assert [request["body"]["temperature"] for request in server.requests] == [0, 0.3, 0.7][: loops + 1]
    markdown = (tmp_path / "out" / "a.md").read_text()
    if loops == 1:
        assert not summary.suspect and markdown == f"<!-- page 1 -->\n\n{TEXT}\n"
    else:
        assert "repeated itself" in summary.suspect["a.pdf#page=1"]
        assert "The garden gave more." in markdown and markdown.count("once again") <= 2


@pytest.mark.slow
def test_pages_that_are_not_converted_are_marked_until_they_are(model, tmp_path):
    source, out = write_pdf(tmp_path / "a.pdf", *[""] * 6), tmp_path / "out"
    with answering(lambda body: "") as server:
        convert(source, out, model, base_url=server.url, dpi=40, sample=2)
        done = {int(name.rpartition("=")[2]) for name in read_pages(out)}
        gaps = re.findall(r"> \*\*Pages? (\d)(?: to (\d))? \w+ not converted", (out / "a.md").read_text())
        marked = [number for first, last in gaps for number in range(int(first), int(last or first) + 1)]
        assert len(done) == 2 and sorted([*done, *marked]) == [1, 2, 3, 4, 5, 6]

        convert(source, out, model, base_url=server.url, dpi=40)
        assert [path.name for path in out.glob("*.md")] == ["a.md"]
        assert "not converted" not in (out / "a.md").read_text()

        convert(source, tmp_path / "one", model, base_url=server.url, dpi=40, pages="2")
    assert (tmp_path / "one" / "a.md").read_text().strip().split("\n\n") == [
        "<!-- page 1: not converted -->",
        "> **Page 1 is not converted.**",
        "<!-- page 2: blank -->",
        "<!-- pages 3-6: not converted -->",
        "> **Pages 3 to 6 are not converted.**",
    ]


@pytest.mark.slow
def test_a_cut_page_is_marked_until_it_is_read_again(model, tmp_path):
    source, out = write_pdf(tmp_path / "a.pdf", lines(*PROSE)), tmp_path / "out"
    with answering(lambda body: (TEXT, "length" if body["max_tokens"] == 3 else "stop")) as server:
        assert "cut" in convert(source, out, model, SHORT, base_url=server.url).suspect["a.pdf#page=1"]
        assert not convert(source, out, model, base_url=server.url, retry_truncated=True).suspect


@pytest.mark.slow
def test_on_a_scan_what_the_model_left_empty_or_passed_over_is_marked(model, tmp_path):
    page = write_pdf(tmp_path / "a.pdf", lines(*PROSE) + " " + lines(*PROSE, top=400))
    upper, lower = "<loc_50><loc_45><loc_350><loc_85>", "<loc_50><loc_235><loc_350><loc_275>"
    Image.fromarray(load_image(page, dpi=150)).save(scan := tmp_path / "scan.png")
    answers = {
        f"<text>{lower}{TEXT}</text>": None,
        f"<text>{lower}{TEXT}</text><text><loc_50><loc_300><loc_350><loc_400>Made up</text>": "page is empty",
        f"<otsl>{lower}</otsl>": "kept as a picture",
        "": "of the print lies outside",
    }
    for number, (rest, doubt) in enumerate(answers.items()):
        out = tmp_path / str(number)
        with answering(lambda body, rest=rest: f"<doctag><text>{upper}{TEXT}</text>{rest}") as server:
            summary = convert(scan, out, model, recipe="granite-docling", base_url=server.url)
        assert [doubt in why for why in summary.suspect.values()] == ([True] if doubt else [])
        markdown = (out / "scan.md").read_text()
        assert ("![Figure]" in markdown) == ("otsl" in rest) and "Made up" not in markdown


@pytest.mark.slow
def test_regions_of_many_pages_are_drawn_turned_and_asked_together(model, tmp_path):
    red = "1 0 0 rg 61 198 306 198 re f 0 g "
    found = [
        ("100 90 900 170", "text", "up"),
        ("900 90 990 500", "header", "right"),
        ("100 500 600 750", "image", "up"),
    ]
    layout = "".join(
        f"<|box_start|>{b}<|box_end|><|ref_start|>{k}<|ref_end|><|rotate_{w}|>" for b, k, w in found
    )

    def answer(body):
        prompt, picture = parts_of(body)
        if "Layout" in prompt:
            return layout if picture.width == picture.height else ""
        assert picture.width > 4 * picture.height
        return TEXT if picture.convert("L").getextrema()[0] < 220 else ""

    archive = write_archive(
        tmp_path / "in.zip",
        {"x/a b.pdf": write_pdf(tmp_path / "a.pdf", *[red + lines(*PROSE)] * 2).read_bytes()},
    )
    with answering(answer) as server:
        summary = convert(archive, tmp_path / "out", model, recipe="mineru", base_url=server.url)
    assert (summary.succeeded, summary.suspect, len(server.requests)) == (2, {}, 6)
    markdown = (tmp_path / "out" / "x" / "a b.md").read_text()
    link, same = re.findall(r"!\[Figure]\((.*)\)", markdown)
    assert markdown.count(TEXT) == 2 and link == same
    with Image.open(tmp_path / "out" / "x" / link.replace("%20", " ")) as figure:
        assert figure.size == (850, 550) and figure.getpixel((425, 275)) == (255, 0, 0)


@pytest.mark.slow
def test_a_registered_recipe_and_ids_that_are_no_file_names(model, tmp_path):
    source, out = str(write_pdf(tmp_path / "a.pdf", lines("Hello"), lines("Hello"))), tmp_path / "out"
    out.mkdir()
    (out / "mine.md").write_text("My own notes")
    rows = [{"id": name, "document": source} for name in ("../../up.pdf", "mine.pdf", "A.pdf", "a.tif")]
    register_recipe(SHOUTING)
    with answering(lambda body: "hello") as server:
        summary = convert(rows, out, model, recipe="shouting", base_url=server.url)
        with pytest.raises(BatchError, match="other generation or processor options"):
            convert(rows, out, model, base_url=server.url)
    assert (summary.documents, summary.succeeded, summary.suspect) == (4, 8, {})
    assert (out / "report.html").read_text().count("<img ") == 8
    assert sorted(path.name for path in out.glob("*.md")) == [
        "A.md",
        "a.tif.md",
        "mine.md",
        "mine.pdf.md",
        "up.md",
    ]
    assert (out / "mine.md").read_text() == "My own notes" and (out / "up.md").read_text().count("HELLO") == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "mineru", "prompt": "Read."}, "takes none"),
        ({"layout_model": "x"}, "uses none"),
        ({"per": "file"}, "page by page"),
        ({"labels": ["a", "b"]}, "labels cannot apply to convert"),
        ({"config": GenerationConfig(response_format={"type": "json_object"})}, "response_format cannot"),
        ({"recipe": Recipe(name="mine", parse=lambda answer: [])}, "cannot load the recipe"),
    ],
)
def test_what_cannot_apply_is_refused_and_leaves_nothing(model, tmp_path, options, message):
    with pytest.raises(OptionError, match=message):
        convert(write_pdf(tmp_path / "a.pdf", ""), tmp_path / "out", model, **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("other", [{"audio": "a.wav"}, {"messages": [{"role": "user", "content": "Hi"}]}])
def test_a_row_with_more_than_a_page_is_refused(tmp_path, other):
    row = {"document": write_pdf(tmp_path / "a.pdf", ""), **other}
    with (
        pytest.raises(RequestError, match=f"takes no `{min(other)}`"),
        open_sheet(row, MediaPolicy(), DecodeOptions(), Limits()),
    ):
        pass


def test_an_output_inside_the_input_is_refused(model, tmp_path):
    with pytest.raises(OptionError, match="lies in the input"):
        convert(tmp_path, tmp_path / "out", model)


def test_version_1_of_pages_jsonl_gives_its_markdown_and_a_later_one_is_refused(tmp_path):
    pages = Path(shutil.copy(VERSION_1 / "pages.jsonl", tmp_path))
    tally = write_documents(pages)
    assert (tally.documents, tally.blank, list(tally.suspect)) == (1, 1, ["garden.pdf#page=2"])
    markdown = (tmp_path / "garden.md").read_text()
    assert markdown == (VERSION_1 / "garden.md").read_text()
    Image.open(tmp_path / re.search(r"!\[Figure]\((.*)\)", markdown)[1]).verify()

    line = json.loads(pages.read_text().splitlines()[0])
    pages.write_text(json.dumps(line | {"page": {"version": 2}}) + "\n")
    with pytest.raises(BatchError, match="reads version 1"):
        write_documents(pages)
    assert (tmp_path / "garden.md").read_text() == markdown


def tiny_layout_model(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    stages = {"stage_in_channels": [8] * 4, "stage_mid_channels": [8] * 4, "stage_out_channels": [8] * 4}
    backbone = {"model_type": "hgnet_v2", "stem_channels": [3, 8, 8], "hidden_sizes": [8] * 4, **stages}
    backbone |= {"stage_num_blocks": [1] * 4, "out_features": ["stage1", "stage2", "stage3", "stage4"]}
    config = transformers.PPDocLayoutV3Config(
        backbone_config=backbone,
        encoder_in_channels=[8] * 3,
        x4_feat_dim=8,
        num_queries=4,
        decoder_layers=1,
        id2label={0: "text", 1: "table"},
    )
    model = transformers.AutoModelForObjectDetection.from_config(config)
    for name, parameter in model.named_parameters():
        if ("class_embed" in name or "score_head" in name) and name.endswith("bias"):
            parameter.data.fill_(1)  # so that it finds something
    model.save_pretrained(folder)
    transformers.PPDocLayoutV3ImageProcessor(size={"height": 128, "width": 128}).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_a_layout_model_finds_the_regions_that_a_tiny_model_reads(checkpoint, tmp_path):
    source, model = write_pdf(tmp_path / "a.pdf", lines(*PROSE)), checkpoint("paddleocr_vl")
    with pytest.raises(CheckpointError, match="layout model"):
        convert(source, tmp_path / "out", model, layout_model=model)
    layout = tiny_layout_model(tmp_path / "layout")
    summary = convert(source, tmp_path / "out", model, SHORT, layout_model=layout, dpi=40)
    (line,) = read_pages(tmp_path / "out").values()
    assert summary.succeeded == 1, line
    boxes = {tuple(block["box"]) for block in line["page"]["blocks"]}
    assert boxes and (0, 0, 1, 1) not in boxes

    assert convert(source, tmp_path / "out", model, SHORT, layout_model=layout, dpi=40).resumed == 1
    another = shutil.copytree(layout, tmp_path / "another")
    with pytest.raises(BatchError, match="other generation or processor options"):
        convert(source, tmp_path / "out", model, SHORT, layout_model=another, dpi=40)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("deepseek_ocr2", None),
        ("lighton_ocr", None),
        ("qwen2_5_vl", "olmocr"),
        ("smolvlm", "granite-docling"),
    ],
)
def test_a_tiny_model_takes_its_recipe_and_is_not_trusted(checkpoint, tmp_path, name, recipe):
    source = write_pdf(tmp_path / "a.pdf", lines(*PROSE))
    summary = convert(source, tmp_path / "out", checkpoint(name), SHORT, recipe=recipe, dpi=30)
    assert summary.succeeded == 1, read_pages(tmp_path / "out")
    assert summary.prompt_tokens and "leaves out" in summary.suspect["a.pdf#page=1"]
