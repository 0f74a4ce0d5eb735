"""How PaddleOCR-VL reads a page: a layout model finds the regions, and each has a prompt for its kind."""

from mmproc.recipes.base import PP_DOCLAYOUT, PP_DOCLAYOUT_KINDS, RegionRecipe

RECIPE = RegionRecipe(
    name="paddleocr-vl",
    layout_model=PP_DOCLAYOUT,
    kinds=PP_DOCLAYOUT_KINDS,
    prompts={"text": "OCR:", "table": "Table Recognition:", "formula": "Formula Recognition:"},
    dpi=144,
    max_tokens=4096,
)
