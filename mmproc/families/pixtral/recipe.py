"""How LightOnOCR reads a page: whole and with no prompt, into Markdown."""

from mmproc.recipes import Recipe

RECIPE = Recipe(name="lighton-ocr", longest_side=1540, max_tokens=4096)
