"""The rules of the newer document models that the shared contract does not reach."""

import json
import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from mmproc import Collator, Engine, GenerationConfig, MultiModalProcessor
from mmproc.errors import CheckpointError, OptionError
from mmproc.generation import loading
from mmproc.recipes import Cell, Region
from mmproc.recipes.lookup import recipe_for
from tests.processor.reference import Reference, image, user, video
from tests.support.checkpoints import ALL_NAMES
from tests.support.families.recent import FAMILIES
from tests.support.media import photo

spare = "<\uff5chy_place\u2581holder\u2581no\u2581{}\uff5c>".format
GREEDY = GenerationConfig(max_new_tokens=8, do_sample=False, repetition_penalty=1.0)


def cannot_page(*_):
    raise loading.CannotPageError("it has unknown layers")


def changed(folder, tmp_path, filename, **settings):
    copy = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    (copy / filename).write_text(json.dumps(json.loads((copy / filename).read_text()) | settings))
    return copy


@pytest.mark.parametrize(
    ("name", "options", "back_end"),
    [
        ("granite_docling", {"fine_route": True}, "paged"),
        ("minicpmv4_7", {"downsample_mode": "4x"}, "paged"),
        ("granite_docling", {"fine_route": True}, "transformers"),
        ("minicpmv4_7", {"downsample_mode": "4x"}, "transformers"),
        ("unlimited_ocr", {}, "transformers"),
        ("glm5_next", {}, "transformers"),
    ],
)
def test_the_engine_gives_generates_tokens(checkpoint, name, options, back_end, monkeypatch):
    """The options are those that transformers' processor and its model must both be given."""
    if options and back_end == "transformers":
        monkeypatch.setattr(loading, "_adapter", cannot_page)
    processor = MultiModalProcessor.from_pretrained(checkpoint(name))
    model = AutoModelForImageTextToText.from_pretrained(checkpoint(name), dtype=torch.float32)
    messages = [user(image(photo(400, 230)), "and", image(photo(60, 90, 1)), "Read.")]
    inputs = processor(messages, mm_processor_kwargs=options)
    expected = model.generate(**inputs.to_transformers(), **options, max_new_tokens=8, do_sample=False)
    with Engine(model, processor) as engine:
        assert engine.info.backend == back_end
        (result,) = engine.generate([inputs], GREEDY)
    assert list(result.token_ids) == expected[0, len(inputs) :].tolist()


@pytest.mark.parametrize("name", ["granite_docling"])
def test_generate_takes_one_route_for_all_pictures(checkpoint, name, monkeypatch):
    monkeypatch.setattr(loading, "_adapter", cannot_page)
    messages = [user(image(photo(50, 50), fine_route=True), image(photo(50, 50, 1)))]
    with Engine.from_pretrained(checkpoint(name)) as engine:
        (result,) = engine.generate([messages], GREEDY)
    assert "fine_route must be the same" in str(result.error)


@pytest.mark.parametrize("name", ["minicpmv4_7"])
def test_canvas_positions_where_pictures_touch(checkpoint, name):
    """The tags and newlines between pictures count as no text. Some of these sizes round at a half."""
    family = Reference(name, checkpoint(name))
    random = np.random.default_rng(3)
    options = {"use_image_id": False, "scale_resolution": 400}
    for between in ("", "\n", "x"):
        first, second = (image(photo(*random.integers(40, 1300, 2).tolist())) for _ in range(2))
        parts = [first, *[between] * bool(between), second, video([photo(500, 400)] * 2, fps=1), "\n?"]
        inputs = family.ours([user(*parts)], mm_processor_kwargs=options)
        family.check_consistent(inputs, inputs.to_transformers())


@pytest.mark.parametrize("name", ["hunyuan_vl"])
def test_the_fourth_axis_is_the_models(checkpoint, name):
    family = Reference(name, checkpoint(name))
    inputs = family.ours([user(image(photo(200, 90)), image(photo(70, 150)), "?")])
    numbers = inputs.token_extras["image_numbers"]
    expected = family._model.get_rope_index(**inputs.to_transformers())[0][3, 0]
    assert np.where(numbers, numbers - 1, np.arange(len(inputs))).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "settings", "options", "size"),
    [
        ("granite_docling", {"max_patches": 32, "dense_max_patches": 0}, {}, (2500, 100)),
        ("unlimited_ocr", {"maximum_pad_value": 256}, {"crop_to_patches": False}, (300, 100)),
        ("minicpm_ocr", {"small_image_upsize": "never"}, {}, (80, 40)),
        ("glm5_next", {"patch_expand_factor": 2}, {}, (700, 330)),
    ],
)
def test_a_setting_that_the_tiny_checkpoint_lacks(checkpoint, tmp_path, name, settings, options, size):
    family = Reference(name, changed(checkpoint(name), tmp_path, "preprocessor_config.json", **settings))
    messages = [user(image(photo(*size)), "?")]
    family.check(messages, family.expected(messages, options), mm_processor_kwargs=options)


@pytest.mark.slow
def test_what_cannot_be_honoured_is_refused(checkpoint, tmp_path):
    adaptive = {"small_image_upsize": "adaptive"}
    folder = changed(checkpoint("minicpm_ocr"), tmp_path / "a", "preprocessor_config.json", **adaptive)
    with pytest.raises(CheckpointError, match="small_image_upsize to 'adaptive'"):
        MultiModalProcessor.from_pretrained(folder)
    one_route = {"vision_config": {"use_fine_route": False}}
    folder = changed(checkpoint("granite_docling"), tmp_path / "b", "config.json", **one_route)
    processor = MultiModalProcessor.from_pretrained(folder)
    with pytest.raises(OptionError, match="only one route"):
        processor([user(image(photo(50, 50), fine_route=True))])
    with pytest.raises(OptionError, match="no grid of 17 to 17 tiles"):
        processor([user(image(photo(50, 50), min_patches=17, max_patches=17))])


@pytest.mark.parametrize(
    ("name", "answer", "scale"),
    [
        (
            "granite_docling",
            '<text><location value="100"/><location value="200"/><location value="300"/>'
            '<location value="400"/>Hi</text>',
            512,
        ),
        ("unlimited_ocr", "<|det|>text [100, 200, 300, 400]<|/det|>Hi", 999),
        ("hunyuan_vl", f"{spare(112)}text{spare(113)}{spare(110)}(100,200),(300,400){spare(111)}", 1000),
    ],
)
def test_a_box_is_read_with_its_label(checkpoint, name, answer, scale):
    (item,) = MultiModalProcessor.from_pretrained(checkpoint(name))([user(image(photo(200, 100)))]).items
    (found,) = item.parse_boxes(answer)
    assert found.label == "text"
    assert found.box == pytest.approx(np.array([100 * 200, 200 * 100, 300 * 200, 400 * 100]) / scale)


TABLE = ((Cell("Item"), Cell("Sum")), (Cell("Tea"), Cell("4")))
HTML = "<table><tr><td>Item</td><td>Sum</td></tr><tr><td>Tea</td><td>4</td></tr></table>"


def read(checkpoint, name, answers, layout=()):
    """The questions of the checkpoint's own recipe, and the blocks that it makes of these answers."""
    processor = MultiModalProcessor.from_pretrained(checkpoint(name))
    reading = recipe_for(processor.checkpoint, processor.tokenizer).read(layout)
    prompts = [question.prompt for question in next(reading)]
    with pytest.raises(StopIteration) as end:
        reading.send(answers)
    return prompts, end.value.value


def located(*corners):
    return "".join(f'<location value="{corner}"/>' for corner in corners)


@pytest.mark.parametrize(
    ("name", "prompt", "answer"),
    [
        (
            "granite_docling",
            "<doclang>",
            f'<doclang><heading level="2">{located(64, 32, 256, 64)}Bill</heading>'
            f"<text>{located(64, 96, 448, 128)}Pay soon.</text><table>{located(64, 160, 448, 256)}"
            "<ched/>Item<ched/>Sum<nl/><fcel/>Tea<fcel/>4<nl/></table>",
        ),
        (
            "unlimited_ocr",
            "document parsing.",
            "<|det|>title [125, 62, 500, 125]<|/det|>Bill\n"
            "<|det|>text [125, 187, 874, 250]<|/det|>Pay soon.\n"
            f"<|det|>table [125, 312, 874, 500]<|/det|>{HTML}",
        ),
        ("hunyuan_vl", "Extract all information", f"## Bill\n\nPay soon.\n\n{HTML}"),
        ("minicpmv4_7", "You are an OCR", "## Bill\n\nPay soon.\n\n| Item | Sum |\n|---|---|\n| Tea | 4 |"),
    ],
    ids=lambda value: value if value in ALL_NAMES else "",
)
def test_a_recipe_reads_a_whole_page(checkpoint, name, prompt, answer):
    (asked,), blocks = read(checkpoint, name, [answer])
    assert asked.startswith(prompt)
    assert [(block.kind, block.text, block.level, block.table) for block in blocks] == [
        ("heading", "Bill", 2, ()),
        ("text", "Pay soon.", 0, ()),
        ("table", "", 0, TABLE),
    ]
    if name in ("granite_docling", "unlimited_ocr"):
        assert blocks[0].box == pytest.approx((1 / 8, 1 / 16, 1 / 2, 1 / 8), abs=3e-3)


@pytest.mark.parametrize("name", ["unlimited_ocr"])
def test_figures_and_furniture_are_told_by_their_labels(checkpoint, name):
    answer = (
        "<|det|>header [0, 0, 500, 40]<|/det|>Acme\n<|det|>image [0, 100, 999, 500]<|/det|>\n"
        "<|det|>image_caption [0, 510, 999, 540]<|/det|>A cup\n<|det|>page_number [0, 950, 50, 999]<|/det|>7"
    )
    _, blocks = read(checkpoint, name, [answer])
    assert [block.kind for block in blocks] == ["furniture", "figure", "caption", "furniture"]


def test_a_figure_is_its_caption_and_its_corners(checkpoint):
    answer = (
        f"Above\n\n{spare(114)}A cup{spare(115)}{spare(110)}(100,200),(300,400){spare(111)}\n\n(1,2),(3,4)"
    )
    _, blocks = read(checkpoint, "hunyuan_vl", [answer])
    assert [(block.kind, block.text, block.box) for block in blocks] == [
        ("text", "Above", None),
        ("figure", "", (0.1, 0.2, 0.3, 0.4)),
        ("caption", "A cup", None),
        ("text", "(1,2),(3,4)", None),
    ]


@pytest.mark.parametrize("name", ["minicpm_ocr"])
def test_a_recipe_reads_regions(checkpoint, name):
    labels = ("text", "table", "display_formula")
    layout = [Region(label, (0, row / 3, 1, (row + 1) / 3)) for row, label in enumerate(labels)]
    answers = ["Pay soon.", "<fcel>Item<fcel>Sum<nl><fcel>Tea<fcel>4<nl>", r"\[ x^2 \]"]
    prompts, blocks = read(checkpoint, name, answers, layout)
    assert prompts == ["Text Recognition:", "Table Recognition:", "Formula Recognition:"]
    assert [(block.text, block.table) for block in blocks] == [("Pay soon.", ()), ("", TABLE), ("x^2", ())]


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_a_training_batch_has_the_loss_of_its_examples(checkpoint, name):
    model = AutoModelForImageTextToText.from_pretrained(checkpoint(name), dtype=torch.float32)
    answer = {"role": "assistant", "content": "A cat."}
    rows = [{"messages": [user(image(photo(*size)), "?"), answer]} for size in ((300, 140), (60, 90))]
    if name == "hunyuan_vl":  # transformers goes on counting images from one row of a batch to the next
        rows[0] = {"messages": [user("Which animal?"), answer]}
    processor = MultiModalProcessor.from_pretrained(checkpoint(name))
    collator = Collator(processor, allow_text_only=True)
    batches = [collator(rows)]
    if name == "granite_docling":
        batches.append(Collator(processor, packing=True)(rows))
    with torch.no_grad():
        alone = np.mean([model(**collator([row])).loss.item() for row in rows])
        for batch in batches:
            assert model(**batch).loss.item() == pytest.approx(alone, rel=1e-4)
