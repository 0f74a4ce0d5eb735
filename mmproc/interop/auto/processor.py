"""`AutoProcessor`, in place of transformers'."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from typing import Any

import transformers

from mmproc.errors import NotNativeWarning
from mmproc.registry import built_in_families, is_replaced


class AutoProcessor(transformers.AutoProcessor):  # type: ignore[misc]
    """Loads transformers' processor for a checkpoint, and speeds up its work on images and videos."""

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any) -> Any:
        """The processor that transformers gives for these arguments, of the same class.

        Its `is_native` says whether mmproc decodes and resizes for it. If not, nothing else has changed.
        """
        loaded = super().from_pretrained(pretrained_model_name_or_path, **kwargs)
        processor = loaded[0] if isinstance(loaded, tuple) else loaded  # with return_unused_kwargs
        obstacle = _obstacle(processor, pretrained_model_name_or_path, kwargs) or _accelerate(processor)
        processor.is_native = obstacle is None
        if obstacle and hasattr(processor, "image_processor"):
            message = f"mmproc leaves this {type(processor).__name__} as it is, and no faster: {obstacle}"
            warnings.warn(message, NotNativeWarning, stacklevel=2)
        return loaded


def _obstacle(processor: Any, source: str | os.PathLike[str], keywords: Mapping[str, Any]) -> str | None:
    """Why this processor is not one to speed up, if it is not."""
    families = [
        name
        for name, family in built_in_families().items()
        if family.auto and family.auto.processor == type(processor).__name__
    ]
    if not (families and _ships_with_transformers(processor) and _can_accelerate(processor.image_processor)):
        return "it speeds up the built-in families, with transformers' own code and its torchvision back end"
    model_types = {name: name.partition(":")[0] for name in families}
    replaced = {each for name, each in model_types.items() if is_replaced(name) or is_replaced(each)}
    if replaced:  # several model types share a processor class, and only the config tells them apart
        config, _ = transformers.PreTrainedConfig.get_config_dict(source, **keywords)
        if config.get("model_type") in replaced:
            return f"a plug-in has replaced the built-in family of {config['model_type']}"
    return None


def _accelerate(processor: Any) -> str | None:
    """Swap in faster image and video processors. If one gives other tensors, swap none and say why."""
    # They need torch, which other processors may do without.
    from mmproc.interop.auto import guard, steps, tokenizing

    faster = {}
    for name in ("image_processor", "video_processor"):
        if _can_accelerate(part := getattr(processor, name, None)):
            faster[name] = steps.accelerated(part)
            if difference := guard.difference(part, faster[name]):
                version = transformers.__version__
                return f"on a sample, its {name} does not match that of transformers {version} ({difference})"
    for name, part in faster.items():
        setattr(processor, name, part)
    tokenizer = tokenizing.accelerated(processor.tokenizer)
    if guard.tokenizes_alike(processor.tokenizer, tokenizer):  # else only the pixels are faster
        processor.tokenizer = tokenizer
    return None


def _can_accelerate(part: Any) -> bool:
    """The kernel gives torchvision's pixels, which differ from those of the Pillow back end."""
    return _ships_with_transformers(part) and part.backend == "torchvision"


def _ships_with_transformers(instance: Any) -> bool:
    """A checkpoint's remote code may use the same class names for other rules."""
    return type(instance).__module__.startswith("transformers.")
