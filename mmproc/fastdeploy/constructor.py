"""The arguments that code written for FastDeploy passes to the processor's constructor."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmproc import checks
from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import OptionError
from mmproc.registry import built_in_families

_PARSERS = ("reasoning_parser_obj", "tool_parser_obj")
OPTIONS = ("enable_processor_cache", "config", *_PARSERS)


def check_model_type(model_type: Any, checkpoint: Checkpoint) -> None:
    """The family always comes from the checkpoint, so a `model_type` that is given has to agree with it."""
    family = built_in_families().get(checkpoint.model_type)
    groups = [family.fastdeploy] if family and family.fastdeploy else []
    names = list(dict.fromkeys([*groups, checkpoint.model_type]))
    if model_type is not None and model_type not in names:
        raise checks.refusal("model_type", f"{' or '.join(names)} for {checkpoint.name}", model_type)


def chosen_cache(cache: Any, options: Mapping[str, Any]) -> Any:
    """The `cache` option that FastDeploy's `options` come to. Those that cannot be honoured are refused."""
    for name in _PARSERS:
        if options.get(name) is not None:
            raise OptionError(f"{name} must be None: this processor reads requests, not the model's answers")
    if options.get("enable_processor_cache") is None:
        return cache
    enabled = checks.flag("enable_processor_cache", options["enable_processor_cache"])
    if cache is None:
        return None if enabled else False
    has_cache = cache is not False
    if enabled != has_cache:
        raise OptionError(f"enable_processor_cache={enabled} contradicts cache")
    return cache
