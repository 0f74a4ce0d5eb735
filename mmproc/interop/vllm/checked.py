"""Whether vLLM may be given tensors: only for the releases and the families that tests/vllm/ has checked."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import metadata
from typing import Any

from mmproc.errors import MissingDependencyError
from mmproc.registry import built_in_families

RELEASES = ("0.32",)


def installed_release() -> str:
    """vLLM's version. It is not imported, which takes seconds."""
    try:
        return metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise MissingDependencyError("this needs vLLM: pip install 'mmproc[vllm]'") from None


def why_unchecked(family: str, architecture: str | None, options: Mapping[str, Any]) -> str | None:
    """Why vLLM may not be given this family's tensors, or None if it may. `options` are those of `LLM`."""
    release = installed_release()
    if ".".join(release.split(".")[:2]) not in RELEASES:
        return f"the hand-off is checked with vLLM {' and '.join(RELEASES)}, and this is {release}"
    row = built_in_families().get(family)
    if row is None or row.vllm is None:
        return f"the hand-off is not checked for {family} models"
    if architecture != row.vllm.architecture:
        return f"the hand-off is not checked for {family} models that vLLM runs as {architecture}"
    if options.get("model_impl") not in (None, "auto", "vllm"):
        return f"the hand-off is not checked with model_impl={options['model_impl']!r}"
    if options.get("video_pruning_rate"):
        return "the hand-off is not checked with video_pruning_rate"
    return None
