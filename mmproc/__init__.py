"""Exact, fast inputs for vision-language models.

Names load on first use, so that the cache server needs no decoder and preprocessing needs no torch.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

from mmproc.errors import MMProcError

_HOMES = {
    "Engine": "generation.engine",
    "GenerationConfig": "generation.config",
    "Limits": "limits",
    "MediaPolicy": "media",
    "ModelInputs": "inputs",
    "MultiModalProcessor": "processor",
    "load_image": "media",
    "load_video": "media",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'mmproc' has no attribute {name!r}")
    return getattr(import_module(f"mmproc.{_HOMES[name]}"), name)
