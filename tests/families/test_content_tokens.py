"""An answer's text keeps the special tokens that are content, and `to_source` reads its numbers."""

import re

import pytest

from mmproc import MultiModalProcessor
from mmproc.generation.decoding.detokenizer import control_tokens
from tests.generation.support import chat, image, processor

MAKERS_CONTENT = {
    "idefics3_docling": "<doctag><otsl><ched><fcel><ecel><nl></otsl><text><picture><code><page_break>",
    "paddleocr_vl": "<|LOC_BEGIN|><|LOC_0|><|LOC_1000|><|LOC_SEP|><|LOC_END|>",
    "ernie4_5_vl": "<|LOC_BEGIN|><|LOC_7|>",
    "qwen2_vl": "<|object_ref_start|><|box_start|><|box_end|><|quad_end|>",
    "qwen3_5": "<|object_ref_start|><|box_start|><|box_end|><|quad_end|>",
    "internvl": "<ref></ref><box></box><quad>",
    "glm46v": "<|begin_of_box|><|end_of_box|>",
}


def test_every_special_token_of_a_prompt_is_a_control_token(family):
    ours = family.ours
    messages = [*chat(image(0, 900, 600), "What?"), {"role": "assistant", "content": "No."}, *chat("And?")]
    ids = ours(messages).input_ids.tolist() + list(ours.eos_token_ids)
    added = ours.tokenizer.backend.get_added_tokens_decoder()
    special = {added[each].content for each in ids if each in added and added[each].special}
    assert special and special - set(control_tokens(ours).values()) == set()


@pytest.mark.parametrize(("name", "text"), MAKERS_CONTENT.items(), ids=MAKERS_CONTENT)
def test_the_makers_content_tokens_are_not(name, text, real_configs):
    ours = MultiModalProcessor.from_pretrained(real_configs(name))
    ids = ours.tokenizer.encode(text)
    assert len(ids) == text.count("<") and not control_tokens(ours).keys() & ids


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("idefics3_docling", "<text><loc_100><loc_50><loc_400><loc_250>Hi</text>"),
        ("qwen2_vl", "<|box_start|>(100,200),(300,400)<|box_end|>"),
        ("qwen2_5_vl", '{"bbox": [10, 20, 30, 40]}'),
        ("qwen3_vl", '{"bbox": [100, 200, 300, 400]}'),
        ("glm4v", "<|begin_of_box|><100,200,300,400><|end_of_box|>"),
        ("ernie4_5_vl", "[100, 200, 300, 400]"),
        ("internvl", "<box>[[100, 200, 300, 400]]</box>"),
        ("minicpmv4_6", "<box>100 200 300 400</box>"),
        ("deepseek_ocr2", "<|det|>[[100, 200, 300, 400]]<|/det|>"),
        ("lighton_ocr", "![image](a.png)100,200,300,400"),
        ("llava", "[0.1, 0.2, 0.3, 0.4]"),
        ("lfm2_vl", '[{"label": "cat", "bbox": [0.1, 0.2, 0.3, 0.4]}]'),
    ],
)
def test_to_source_has_the_scale_of_parse_boxes(name, answer, real_configs):
    (item,) = MultiModalProcessor.from_pretrained(real_configs(name))(chat(image(0, 400, 200))).items
    numbers = [float(number) for number in re.findall(r"\d+\.?\d*", answer)]
    (found,) = item.parse_boxes(answer)
    assert item.to_source(numbers).tolist() == pytest.approx(found.box)


@pytest.mark.parametrize(
    ("name", "answer"),
    [
        ("glm4v", "<|begin_of_box|><100, 200, 300, 400><|end_of_box|>"),
        ("lfm2_vl", '[{"label": "cat", "bbox": [0.1, 0.2, 0.3, 0.4]}]'),
        ("lfm2_vl", '[{"image_id": 0, "bbox_2d": [100, 200, 300, 400], "label": "cat"}]'),
    ],
)
def test_a_box_is_read_on_its_formats_scale(name, answer):
    (found,) = processor(name)(chat(image(0, 200, 100))).items[0].parse_boxes(answer)
    assert found.box == pytest.approx((20, 20, 60, 40))
