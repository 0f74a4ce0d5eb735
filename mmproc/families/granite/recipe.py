"""How GraniteDocling reads a page: whole, into DocLang."""

from mmproc.recipes import Recipe
from mmproc.recipes.docling import read_doclang

RECIPE = Recipe(
    name="granite-doclang",
    prompt="<doclang>",
    parse=read_doclang,
    dpi=144,
    options={"stop": ["</doclang>"]},
)
