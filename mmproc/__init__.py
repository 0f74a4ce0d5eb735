"""Exact, fast inputs for vision-language models.

Names load on first use, so that the cache server needs no decoder and preprocessing needs no torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmproc.errors import MMProcError

if TYPE_CHECKING:
    from mmproc.encodings import Encoding, EncodingRegistry
    from mmproc.generation.engine import Engine
    from mmproc.image_processors import ImageProcessor, ImageProcessorRegistry
    from mmproc.inputs import MediaItem, ModelInputs
    from mmproc.interop.auto.processor import AutoProcessor
    from mmproc.interop.training.collator import Collator
    from mmproc.limits import Limits
    from mmproc.media import MediaPolicy, load_audio, load_image, load_video
    from mmproc.processor import MultiModalProcessor
    from mmproc.protocols.config.generation_config import GenerationConfig

__all__ = [
    "AutoProcessor",
    "Collator",
    "Encoding",
    "EncodingRegistry",
    "Engine",
    "GenerationConfig",
    "ImageProcessor",
    "ImageProcessorRegistry",
    "Limits",
    "MMProcError",
    "MediaItem",
    "MediaPolicy",
    "ModelInputs",
    "MultiModalProcessor",
    "load_audio",
    "load_image",
    "load_video",
]

_HOMES = {
    "AutoProcessor": "interop.auto.processor",
    "Collator": "interop.training.collator",
    "Encoding": "encodings",
    "EncodingRegistry": "encodings",
    "Engine": "generation.engine",
    "GenerationConfig": "protocols.config.generation_config",
    "ImageProcessor": "image_processors",
    "ImageProcessorRegistry": "image_processors",
    "Limits": "limits",
    "MediaItem": "inputs",
    "MediaPolicy": "media",
    "ModelInputs": "inputs",
    "MultiModalProcessor": "processor",
    "load_audio": "media",
    "load_image": "media",
    "load_video": "media",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmproc' has no attribute {name!r}")
    return getattr(import_module(f"mmproc.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
