"""Finds a recipe by name, or by a checkpoint's family."""

from __future__ import annotations

from importlib import import_module
from importlib.metadata import entry_points

from mmproc import checks
from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import OptionError
from mmproc.recipes.base import PLAIN, Recipe
from mmproc.registry import built_in_families, built_in_recipes, family_name

_registered = {PLAIN.name: PLAIN}


def register_recipe(recipe: Recipe) -> Recipe:
    """Make a recipe known by its name, in place of any that has it."""
    if not isinstance(recipe, Recipe):
        raise checks.refusal("recipe", "a Recipe", recipe)
    _registered[recipe.name] = recipe
    return recipe


def find_recipe(name: str) -> Recipe:
    """One that was registered, else an entry point of the group `mmproc.recipes`, else a built-in one."""
    installed = {entry.name: entry for entry in entry_points(group="mmproc.recipes")}
    checks.choice("recipe", name, sorted({*_registered, *installed, *built_in_recipes()}))
    if name in _registered:
        return _registered[name]
    if name in installed:
        try:
            return register_recipe(installed[name].load())
        except Exception as error:
            raise OptionError(f"the recipe {installed[name].value} failed to load: {error}") from error
    folder, attribute = built_in_recipes()[name].split(".")
    recipe: Recipe = getattr(import_module(f"mmproc.families.{folder}.recipe"), attribute)
    return recipe


def recipe_for(checkpoint: Checkpoint, tokenizer: Tokenizer) -> Recipe:
    """That of the checkpoint's family, or else the plain prompt."""
    family = built_in_families().get(family_name(checkpoint))
    recipe = find_recipe((family and family.recipe) or PLAIN.name)
    return PLAIN if recipe.own_token and tokenizer.token_id(recipe.own_token) is None else recipe
