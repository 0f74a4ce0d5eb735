"""granite-docling with its real weights. It is an `idefics3` checkpoint with a template of its own."""

import pytest
from PIL import Image, ImageDraw, ImageFont, ImageOps

from mmproc import Engine, GenerationConfig
from tests.processor.reference import Reference, image, user

DOCLING = "ibm-granite/granite-docling-258M"


@pytest.mark.slow
@pytest.mark.real_model
def test_it_reads_a_drawn_invoice_from_transformers_tensors():
    page = Image.new("RGB", (1000, 400), "white")
    ImageDraw.Draw(page).text((80, 120), "Invoice 4721", "black", ImageFont.load_default(64))
    messages, options = [user(image(page), "Convert this page to docling.")], {"size": {"longest_edge": 1024}}
    family = Reference("idefics3", DOCLING)
    inputs = family.check(messages, family.expected(messages, options), mm_processor_kwargs=options)
    (result,) = Engine.from_pretrained(DOCLING, "cpu").generate([inputs], GenerationConfig(max_new_tokens=40))
    assert "Invoice 4721" in result.text
    assert result.text.startswith("<doctag>") and "<|end_of_text|>" not in result.text
    box = [round(edge) for edge in inputs.items[0].parse_boxes(result.text)[0].box]
    ink, boxed = ImageOps.invert(page).getbbox(), page.crop(box)
    assert box[0] <= ink[0] and box[1] <= ink[1] and box[2] >= ink[2] and box[3] >= ink[3]
    assert boxed.width < 1.25 * (ink[2] - ink[0]) and boxed.height < 2 * (ink[3] - ink[1])
