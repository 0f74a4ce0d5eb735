"""Thin adapters between the engine and transformers' model classes, one for each family."""

from mmproc.errors import MissingDependencyError

try:
    import torch  # noqa: F401
except ImportError as error:
    raise MissingDependencyError(
        "generation needs mmproc's 'torch' extra: pip install 'mmproc[torch]'"
    ) from error

from mmproc.models.base import Media, ModelAdapter, ModelRegistry, PictureAdapter, TileAdapter, joined
from mmproc.models.specs import AttentionLayer, CannotPageError, LayerSpec, RecurrentLayer
from mmproc.models.tensors import patchify, upload

__all__ = [
    "AttentionLayer",
    "CannotPageError",
    "LayerSpec",
    "Media",
    "ModelAdapter",
    "ModelRegistry",
    "PictureAdapter",
    "RecurrentLayer",
    "TileAdapter",
    "joined",
    "patchify",
    "upload",
]
