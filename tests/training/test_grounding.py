"""`parse_boxes` on answers as the makers' models write them, and `mmproc generate --draw`."""

import json
import pickle
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from typer.testing import CliRunner

from mmproc import MultiModalProcessor
from mmproc.batch import Shards, preprocess
from mmproc.cli.app import app
from mmproc.errors import CheckpointError, OptionError
from tests.processor.reference import image, user
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media import SAMPLES, photo

WIDTH, HEIGHT = 500, 200
BOX = (50, 40, 150, 160)  # 100, 200, 300, 800 in thousandths
POINT = (50, 40)
LOCATIONS = "".join(f"<|LOC_{number}|>" for number in (100, 210, 300, 200, 290, 800, 110, 790))
CAT = [("cat", BOX)]

ANSWERS = [
    ("qwen2_vl", "<|object_ref_start|>cat<|object_ref_end|><|box_start|>(100,200),(300,800)<|box_end|>", CAT),
    ("qwen2_vl", "cat(100,200),(300,800), a dog(300,800),(100,200)", [*CAT, ("a dog", BOX)]),
    ("qwen2_vl", "It is at (100, 200), (300, 800).", [(None, BOX)]),
    ("qwen2_vl", "<|quad_start|>(100,210),(300,200),(290,800),(110,790)<|quad_end|>", [(None, BOX)]),
    ("qwen2_vl", "cat(100,210),(300,200),(290,800),(110,790)", CAT),
    ("qwen2_vl", "click(start_box='<|box_start|>(100,200)<|box_end|>')", [(None, POINT)]),
    ("qwen3_vl", '```json\n[\n\t{"bbox_2d": [100, 200, 300, 800], "label": "cat"}\n]\n```', CAT),
    ("qwen3_vl", '[{"label": "cat", "bbox_2d": [100, 200, 300, 800]}, {"bbox_2d": [1, 2, 3', CAT),
    ("qwen3_vl", '{"objects": [{"bbox_2d": [100, 200, 300, 800], "text": "x^{2}"}]}', [("x^{2}", BOX)]),
    ("qwen3_vl", '{"point_2d": [100, 200], "label": "eye", "rgba": [1, 2, 3, 4]}', [("eye", POINT)]),
    ("qwen3_vl", "{'bbox_2d': [100, 200, 300, 800]}", [(None, BOX)]),
    ("qwen3_vl", '<points x1="100" y1="200" x2="100" y2="200" alt="eye">eye</points>', [("eye", POINT)] * 2),
    ("qwen3_5", '{"name": "click", "arguments": {"coordinate": [100, 200]}}', [(None, POINT)]),
    ("qwen3_vl", "There are none (0, 0) of them: [] {}", []),
    ("glm4v", "<|begin_of_box|>[[100,200,300,800],[100,200,300,800]]<|end_of_box|>", [(None, BOX)] * 2),
    ("glm4v", "Click <|begin_of_box|>[[100,200]]<|end_of_box|>", [(None, POINT)]),
    ("glm4v", "The answer is <|begin_of_box|>3, 4<|end_of_box|>", []),
    ("ernie4_5_vl", '[{"bbox_2d": [100, 200, 300, 800], "label": "cat"}]', CAT),
    ("gemma4", '[{"box_2d": [200, 100, 800, 300], "label": "cat"}]', CAT),
    ("gemma4", '[{"point": [200, 100], "label": "eye"}]', [("eye", POINT)]),
    ("internvl", "<ref>cat</ref><box>[[100, 200, 300, 800], [100, 200, 300, 800]]</box>", CAT * 2),
    ("internvl", "cat[[100, 200, 300, 800]]", CAT),
    ("minicpmv4_6", "<ref>cat</ref><box>100 200 300 800</box> <point>100 200</point>", [*CAT, (None, POINT)]),
    ("paddleocr_vl", f"<|TEXT_START|>cat<|TEXT_END|><|LOC_BEGIN|>{LOCATIONS}<|LOC_END|>", CAT),
    ("paddleocr_vl", f"cat{LOCATIONS}\n1 < 2{LOCATIONS}</s>", [*CAT, ("1 < 2", BOX)]),
    ("lighton_ocr", "# Title\n\n![image](image_1.png)100,200,300,800\n\n12 cats", [("image_1.png", BOX)]),
]


@cache
def item_of(name):
    processor = MultiModalProcessor.from_pretrained(tiny_checkpoint(name))
    return processor([user(image(photo(WIDTH, HEIGHT)), "Where?")]).items[0]


def found(item, text):
    return [(each.label, pytest.approx(each.box or each.point, abs=0.5)) for each in item.parse_boxes(text)]


@pytest.mark.parametrize(("name", "text", "expected"), ANSWERS)
def test_each_familys_formats(name, text, expected):
    assert found(item_of(name), text) == expected


def test_scales_other_than_thousandths():
    in_pixels = item_of("qwen2_5_vl")
    width, height = in_pixels.resized_size
    assert (width, height) != (WIDTH, HEIGHT)
    assert found(in_pixels, json.dumps({"bbox_2d": [0, 0, width, height / 2]})) == [(None, (0, 0, 500, 100))]
    assert found(item_of("llava"), "[0.0, 0.0, 1.0, 0.5]") == [(None, (150, 0, 350, 100))]  # a centre crop
    answer = "<|ref|>title<|/ref|><|det|>[[0, 0, 999, 999]]<|/det|>"
    assert found(item_of("deepseek_ocr2"), answer) == [("title", (0, 0, 500, 200))]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('{"a":' * 5000, "}" * 5000),
        ('{"a":' * 5000, ""),
        ('{"' * 5000, ""),
        ('{"note": "a \\" and a }", "objects": [', "]}"),
        ('{"label": "never closed, ', ""),
    ],
    ids=["deep", "deep and cut", "a loop", "braces in a string", "an open string"],
)
def test_a_json_box_is_found_whatever_surrounds_it(before, after):
    answer = before + '{"bbox_2d": [100, 200, 300, 800], "label": "cat"}' + after
    assert found(item_of("qwen3_vl"), answer) == CAT


def test_a_box_has_its_centre_as_its_point():
    (detection,) = item_of("qwen3_vl").parse_boxes("[100, 200, 300, 800]")
    assert detection.point == pytest.approx((100, 100))


@pytest.mark.parametrize("name", ["smolvlm", "idefics3", "gemma3", "pixtral", "llama4"])
def test_a_model_without_a_format_is_refused(name):
    with pytest.raises(CheckpointError, match="knows no format"):
        item_of(name).parse_boxes("[1, 2, 3, 4]")


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.data())
def test_a_damaged_answer_gives_ordered_finite_boxes(data):
    name, text, _ = data.draw(st.sampled_from(ANSWERS))
    start, end = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    insertion = data.draw(st.sampled_from(["", "9" * 400, "1e999", "NaN", "null", '"', '{"a":' * 2000, "-"]))
    for detection in item_of(name).parse_boxes(text[:start] + insertion + text[end:]):
        left, top, right, bottom = detection.box or detection.point * 2
        assert -1e10 < left <= right < 1e10
        assert -1e10 < top <= bottom < 1e10


def test_an_item_keeps_its_formats_in_a_pickle_and_a_shard(tmp_path):
    rows = [{"image": photo(WIDTH, HEIGHT), "prompt": "Where?"}]
    preprocess(tiny_checkpoint("qwen3_vl"), rows, tmp_path / "out", workers=1)
    for item in (Shards(tmp_path / "out")[0].items[0], pickle.loads(pickle.dumps(item_of("qwen3_vl")))):
        assert found(item, "cat[100, 200, 300, 800]") == CAT


def generate(name, *arguments):
    command = ["generate", "--model", tiny_checkpoint(name), "--device", "cpu", *arguments, "Where?"]
    return CliRunner().invoke(app, list(map(str, command)))


@pytest.mark.parametrize("flags", [["--image"], ["--pages", "1", "--dpi", "72", "--document"]])
def test_draw_puts_the_answer_on_the_upright_picture(tmp_path, flags):
    if flags == ["--image"]:
        source, turned = tmp_path / "in.png", Image.Exif()
        turned[0x0112] = 6
        Image.new("RGB", (HEIGHT, WIDTH), "white").save(source, exif=turned)
    else:
        source = tmp_path / "in.pdf"
        Image.new("RGB", (WIDTH, HEIGHT), "white").save(source, resolution=72)
    schema = json.dumps({"const": [{"bbox_2d": [100, 200, 300, 800]}, {"point_2d": [800, 500]}]})
    done = generate("qwen3_vl", *flags, source, "--json-schema", schema, "--draw", tmp_path / "out.png")
    assert "drew 1 box(es) and 1 point(s)" in done.stderr, done.exception
    inked = (np.array(Image.open(tmp_path / "out.png")) < 200).any(axis=2)
    assert inked.shape == (HEIGHT, WIDTH)
    rows, columns = inked[:, :300].nonzero()
    assert (columns.min(), rows.min(), columns.max(), rows.max()) == BOX
    assert inked[100, 400]
    assert not inked[100, 100]


@pytest.mark.parametrize(
    ("name", "images", "output", "message"),
    [
        ("smolvlm", 1, "out.png", "knows no format"),
        ("qwen3_vl", 0, "out.png", "needs one picture"),
        ("qwen3_vl", 2, "out.png", "needs one picture"),
        ("qwen3_vl", 1, "out.txt", "extension"),
        ("qwen3_vl", 1, "missing/out.png", "no folder"),
        ("qwen3_vl", 1, "cat.jpg", "would overwrite"),
    ],
)
def test_draw_refuses_before_the_model_answers(tmp_path, name, images, output, message):
    (tmp_path / "cat.jpg").write_bytes((SAMPLES / "cat.jpg").read_bytes())
    done = generate(name, *["--image", tmp_path / "cat.jpg"] * images, "--draw", tmp_path / output)
    assert isinstance(done.exception, OptionError)
    assert message in str(done.exception)
    assert not done.stdout
