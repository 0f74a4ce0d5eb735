"""Puts a model on the fast paths that its device offers. Each must pass its check, or it is left out."""

from __future__ import annotations

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from mmproc.errors import OptionError
from mmproc.generation.device.attention import Kernel, PagedBatch
from mmproc.generation.device.cpu.attention import in_place_attention, speed_up_tower
from mmproc.generation.device.cpu.forwards import FastForward, replace_forwards
from mmproc.generation.device.cpu.fused_layers import fused_decoder, fused_layers
from mmproc.generation.device.cpu.kernels import FLOAT_TYPES, Kernels, available_kernels
from mmproc.generation.device.cpu.pointwise import fast_gelus, fast_norms
from mmproc.generation.device.cpu.products import fast_linears, fast_patch_embeddings, use_huge_pages
from mmproc.generation.device.internals import replace_attention
from mmproc.generation.device.quantization import is_quantized, quantize
from mmproc.generation.device.startup_checks import (
    PORTABLE,
    AttentionPath,
    check_attention,
    passes,
    random_tensor,
    require_close,
)
from mmproc.generation.device.step import is_shared
from mmproc.generation.engine_options import EngineOptions
from mmproc.models import ModelAdapter


def install_fast_paths(
    adapter: ModelAdapter, options: EngineOptions, undo: ExitStack, may_change: bool
) -> tuple[AttentionPath, list[str]]:
    """The kernel for paged attention, and the names of the paths in use. `undo` puts the model back.

    `may_change` says that the caller holds the model, and may change its weights.
    """
    if is_shared(adapter) and (options.quantization or is_quantized(adapter.model)):
        raise OptionError("an engine with quantization='int8' cannot share its model; close the other engine")
    if options.quantization:
        quantize(adapter.model, undo)
    attention, names = PORTABLE, list[str]()
    if options.accelerate and adapter.device.type == "cpu":
        attention, names = _install_cpu_paths(adapter, undo)
    elif options.accelerate and adapter.device.type == "cuda":
        attention, names = _install_gpu_paths(adapter, undo, may_change)
    if attention is not PORTABLE:
        names.append(f"{attention.name}_attention")
    return attention, names


# Fused layers come first, so that they are compared with transformers' own computation.
_CPU_FORWARDS: dict[str, Callable[[ModelAdapter, Kernels], dict[nn.Module, FastForward]]] = {
    "fused_layers": fused_layers,
    "fast_products": fast_linears,
    "fused_norms": fast_norms,
    "fused_decoder": fused_decoder,
    "fast_gelu": fast_gelus,
    "fast_patches": fast_patch_embeddings,
}


def _install_cpu_paths(adapter: ModelAdapter, undo: ExitStack) -> tuple[AttentionPath, list[str]]:
    """The kernel for paged attention, and the names of the other paths that serve this model."""
    if not available_kernels() or adapter.dtype not in FLOAT_TYPES:
        return PORTABLE, []
    kernels, names = available_kernels()[0], []

    def replace(name: str) -> None:
        if replace_forwards(_CPU_FORWARDS[name](adapter, kernels), undo):
            names.append(name)

    def replace_tower_attention() -> None:
        if speed_up_tower(adapter, kernels, undo):
            names.append("vision_attention")

    for name in _CPU_FORWARDS:
        passes(name, partial(replace, name))
    passes("vision_attention", replace_tower_attention)
    use_huge_pages([adapter.decoder, adapter.model.get_output_embeddings()])
    attention = in_place_attention(kernels)
    is_right = passes("in_place attention", partial(check_attention, adapter, attention))
    return attention if is_right else PORTABLE, names


def _install_gpu_paths(
    adapter: ModelAdapter, undo: ExitStack, may_change: bool
) -> tuple[AttentionPath, list[str]]:
    attention = choose_attention(adapter)
    names = ["packed_vision"] if pack_vision_attention(adapter, undo) else []
    kinds = [kind for kind in SWAPS if not (may_change and kind in SWAPS_THAT_COPY)]
    return attention, names + [kind for kind in kinds if swap_layers(adapter, kind, undo)]


def _triton_kernel(query: Tensor, keys: Tensor, values: Tensor, step: PagedBatch, scale: float) -> Tensor:
    from mmproc.generation.device.triton_attention import triton_kernel

    kernel: Kernel = triton_kernel
    return kernel(query, keys, values, step, scale)


CANDIDATES = (AttentionPath("triton", _triton_kernel, 16),)


def choose_attention(adapter: ModelAdapter) -> AttentionPath:
    """The first candidate that passes its check, or else the portable path."""
    for attention in CANDIDATES:
        if passes(f"{attention.name} attention", partial(check_attention, adapter, attention)):
            return attention
    return PORTABLE


def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **packing: Any
) -> tuple[Tensor, None]:
    from torch.nn.attention.varlen import varlen_attn

    bounds, longest = packing["cu_seq_lens_q"], int(packing["max_length_q"])
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    output = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scaling)
    assert isinstance(output, Tensor)
    return output[None], None


def pack_vision_attention(adapter: ModelAdapter, undo: ExitStack) -> bool:
    """Attend within all the tower's windows and frames in one call, where transformers makes one for each."""
    if not adapter.packed_vision or adapter.dtype == torch.float32:  # torch's kernel is for half precision
        return False
    config = adapter.model.config.vision_config

    def check() -> None:
        heads = getattr(config, "num_heads", None) or config.num_attention_heads
        size = getattr(config, "embed_dim", config.hidden_size) // heads
        bounds = [0, 64, 80, 300]
        parts = random_tensor(adapter, 3, 1, bounds[-1], heads, size).transpose(2, 3)
        alone = [scaled_dot_product_attention(*parts[..., a:b, :].float()) for a, b in pairwise(bounds)]
        packed = torch.tensor(bounds, dtype=torch.int32, device=adapter.device)
        output, _ = _packed_attention(
            None, *parts, scaling=size**-0.5, cu_seq_lens_q=packed, max_length_q=220
        )
        require_close(output, torch.cat(alone, dim=2).transpose(1, 2))

    if not passes("packed vision attention", check):
        return False
    # A tower packs its sequences only if the name has "flash" in it.
    replace_attention(config, "mmproc_flash_packed", _packed_attention, undo)
    return True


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
