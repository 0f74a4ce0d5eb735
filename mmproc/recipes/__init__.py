"""How a model reads a page: the picture, the prompt, the stops, and how its answer becomes blocks.

A family's own recipe is in its folder. The readers of the answers' formats are in the modules here.
"""

from mmproc.recipes.base import Question, Recipe, Region, RegionRecipe
from mmproc.recipes.blocks import Block, Cell
from mmproc.recipes.lookup import find_recipe, register_recipe

__all__ = ["Block", "Cell", "Question", "Recipe", "Region", "RegionRecipe", "find_recipe", "register_recipe"]
