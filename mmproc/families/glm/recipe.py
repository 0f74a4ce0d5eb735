"""How GLM-OCR reads a page: a layout model finds the regions, and each has a prompt for its kind."""

from mmproc.families.paddleocr.recipe import PP_DOCLAYOUT, PP_DOCLAYOUT_KINDS
from mmproc.recipes.base import RegionRecipe

RECIPE = RegionRecipe(
    name="glm-ocr",
    layout_model=PP_DOCLAYOUT,
    kinds=PP_DOCLAYOUT_KINDS,
    prompts={"text": "Text Recognition:", "table": "Table Recognition:", "formula": "Formula Recognition:"},
    options={"repetition_penalty": 1.1},
)
