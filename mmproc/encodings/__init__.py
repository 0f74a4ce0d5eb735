"""Per-family tokens, token types and positions, with every type that an `Encoding` takes or returns."""

from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.encodings.base import Arrays, Encoding, EncodingRegistry, GridEncoding
from mmproc.encodings.expansion import Pieces, Run, rows_with_breaks
from mmproc.image_processors import ItemPlan
from mmproc.inputs import Ints, MediaItem, Modality, ModelInputs, Span

__all__ = [
    "Arrays",
    "Checkpoint",
    "Encoding",
    "EncodingRegistry",
    "GridEncoding",
    "Ints",
    "ItemPlan",
    "MediaItem",
    "Modality",
    "ModelInputs",
    "Pieces",
    "Run",
    "Span",
    "Tokenizer",
    "rows_with_breaks",
]
