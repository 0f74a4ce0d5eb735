"""How MiniCPM-OCR reads a page, region by region, and MiniCPM-V whole. The prompts are their maker's."""

from mmproc.families.paddleocr.recipe import PP_DOCLAYOUT, PP_DOCLAYOUT_KINDS
from mmproc.recipes.base import Recipe, RegionRecipe

REGIONS = RegionRecipe(
    name="minicpm-ocr",
    layout_model=PP_DOCLAYOUT,
    kinds=PP_DOCLAYOUT_KINDS,
    prompts={"text": "Text Recognition:", "table": "Table Recognition:", "formula": "Formula Recognition:"},
)

WHOLE = Recipe(
    name="minicpm-v",
    prompt="You are an OCR assistant. Your task is to identify and extract all visible text from the image "
    "provided. Preserve the original formatting as closely as possible, including:\n\n"
    "- Line breaks and paragraphs\n"
    "- Headings and subheadings\n"
    "- Any tables, lists, bullet points, or numbered items\n"
    "- Special characters, spacing, and alignment\n\n"
    "Output strictly the extracted text in Markdown format, reflecting the layout and structure of the "
    "original image. Do not add commentary, interpretation, or summarization\u2014only return the raw text "
    "content with its formatting.",
    prompt_first=True,
    max_tokens=4096,
)
