"""Swaps layers for equivalents that a GPU runs faster, if all of a kind give what the originals give."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch import nn

from mmproc.generation.device.accelerate import passes, random_tensor, require_close
from mmproc.models import ModelAdapter

_ALIGNMENT = 8  # a matrix product's fastest kernels need rows of a multiple of 16 bytes

Swap = tuple[nn.Module, int]
"""The replacement, and the width of its input."""


def _fused_norm(layer: Any) -> Swap | None:
    """One kernel where transformers launches eight."""
    if not type(layer).__name__.endswith("RMSNorm") or not hasattr(layer, "variance_epsilon"):
        return None
    fused = nn.RMSNorm(len(layer.weight), layer.variance_epsilon, device="meta")
    fused.weight = layer.weight
    return fused, len(layer.weight)


def _aligned_mlp(layer: Any) -> Swap | None:
    """A gated MLP with a few more hidden units, all zero."""
    projections = [getattr(layer, name, None) for name in ("gate_proj", "up_proj", "down_proj")]
    if any(type(projection) is not nn.Linear for projection in projections):
        return None
    extra = -layer.up_proj.out_features % _ALIGNMENT
    if extra == 0:
        return None
    wider = copy.deepcopy(layer)
    for linear in (wider.gate_proj, wider.up_proj):
        linear.weight = _padded(linear.weight, 0, 0, 0, extra)
        if linear.bias is not None:
            linear.bias = _padded(linear.bias, 0, extra)
    wider.down_proj.weight = _padded(wider.down_proj.weight, 0, extra)
    return wider, layer.up_proj.in_features


def _padded(weight: nn.Parameter, *padding: int) -> nn.Parameter:
    return nn.Parameter(nn.functional.pad(weight, padding), requires_grad=False)


SWAPS: dict[str, Callable[[Any], Swap | None]] = {"fused_norms": _fused_norm, "aligned_mlps": _aligned_mlp}
SWAPS_THAT_COPY = {"aligned_mlps"}
"""An optimiser would go on changing the originals, and a state dict would not fit the copies."""


def swap_layers(adapter: ModelAdapter, kind: str, undo: ExitStack) -> bool:
    """Replace every layer of this kind, or none. Returns whether any was replaced."""
    swaps: dict[str, nn.Module] = {}

    def check() -> None:
        for name, layer in adapter.model.named_modules():
            if swap := SWAPS[kind](layer):
                swaps[name], width = swap
                sample = random_tensor(adapter, 4, width)
                require_close(swaps[name](sample), layer(sample))

    if not passes(kind, check):
        return False
    for name, layer in swaps.items():
        undo.callback(adapter.model.set_submodule, name, adapter.model.get_submodule(name))
        adapter.model.set_submodule(name, layer)
    return bool(swaps)
