"""How PaddleOCR-VL reads a page: a layout model finds the regions, and each has a prompt for its kind."""

from collections.abc import Mapping

from mmproc.recipes.base import RegionRecipe
from mmproc.recipes.blocks import Kind

PP_DOCLAYOUT = "PaddlePaddle/PP-DocLayoutV3_safetensors"
PP_DOCLAYOUT_KINDS: Mapping[str, Kind | None] = {
    "doc_title": "heading",
    "paragraph_title": "heading",
    "figure_title": "caption",
    "algorithm": "code",
    "table": "table",
    "reference": None,
    **dict.fromkeys(["footnote", "vision_footnote"], "footnote"),
    **dict.fromkeys(["formula", "display_formula", "inline_formula"], "formula"),
    **dict.fromkeys(["image", "chart", "seal"], "figure"),
    **dict.fromkeys(["header", "footer", "number", "aside_text"], "furniture"),
    **dict.fromkeys(["header_image", "footer_image"], None),
}

RECIPE = RegionRecipe(
    name="paddleocr-vl",
    layout_model=PP_DOCLAYOUT,
    kinds=PP_DOCLAYOUT_KINDS,
    prompts={"text": "OCR:", "table": "Table Recognition:", "formula": "Formula Recognition:"},
    dpi=144,
    max_tokens=4096,
)
