"""How granite-docling and SmolDocling read a page: whole, into DocTags."""

from mmproc.recipes import Recipe
from mmproc.recipes.docling import read_doctags

RECIPE = Recipe(
    name="granite-docling",
    prompt="Convert this page to docling.",
    parse=read_doctags,
    dpi=144,
    options={"stop": ["</doctag>"]},
    own_token="<doctag>",
)
