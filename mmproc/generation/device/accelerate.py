"""Puts a model on the fast paths that its device offers. Each must pass its check, or it is left out."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from mmproc.errors import OptionError
from mmproc.generation.device.attention import Kernel, PagedBatch
from mmproc.generation.device.cpu.attention import in_place_attention, speed_up_tower
from mmproc.generation.device.cpu.forwards import FastForward, replace_forwards
from mmproc.generation.device.cpu.fused_layers import fused_decoder, fused_layers
from mmproc.generation.device.cpu.kernels import FLOAT_TYPES, Kernels, available_kernels
from mmproc.generation.device.cpu.pointwise import fast_gelus, fast_norms
from mmproc.generation.device.cpu.products import fast_linears, fast_patch_embeddings, use_huge_pages
from mmproc.generation.device.gpu_layers import (
    align_mlps,
    batch_experts,
    freeze_rope,
    fuse_norms,
    pack_vision_attention,
)
from mmproc.generation.device.memory import CPU_DEFAULTS, GPU_DEFAULTS
from mmproc.generation.device.quantization import is_quantized, quantize
from mmproc.generation.device.startup_checks import PORTABLE, AttentionPath, checked_attention, passes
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
    if adapter.device.type != "cpu":
        freeze_rope(adapter, undo)
    attention, names = PORTABLE, list[str]()
    if options.accelerate and adapter.device.type == "cpu":
        attention, names = _install_cpu_paths(adapter, undo)
    elif options.accelerate and adapter.device.type in ("cuda", "mps"):
        attention, names = _install_gpu_paths(adapter, options, undo, may_change)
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
    return checked_attention(adapter, in_place_attention(kernels)), names


def _install_gpu_paths(
    adapter: ModelAdapter, options: EngineOptions, undo: ExitStack, may_change: bool
) -> tuple[AttentionPath, list[str]]:
    """The kernel for paged attention, and the names of the other paths that serve this model."""
    is_cuda = adapter.device.type == "cuda"
    max_seqs = options.max_num_seqs or (GPU_DEFAULTS if is_cuda else CPU_DEFAULTS).max_seqs
    paths: dict[str, Callable[[ModelAdapter, ExitStack], bool]] = {}
    if is_cuda:
        paths |= {"packed_vision": pack_vision_attention, "fused_norms": fuse_norms}
    if is_cuda and not may_change:  # an optimiser would change the originals, and a state dict would not fit
        paths["aligned_mlps"] = align_mlps
    paths["batched_experts"] = partial(batch_experts, most_tokens=max_seqs)
    names = []

    def install(name: str) -> None:
        if paths[name](adapter, undo):
            names.append(name)

    for name in paths:
        passes(name, partial(install, name))
    return choose_attention(adapter) if is_cuda else PORTABLE, names


def _triton_kernel(query: Tensor, keys: Tensor, values: Tensor, step: PagedBatch, scale: float) -> Tensor:
    from mmproc.generation.device.triton_attention import triton_kernel

    kernel: Kernel = triton_kernel
    return kernel(query, keys, values, step, scale)


CANDIDATES = (AttentionPath("triton", _triton_kernel, 16),)


def choose_attention(adapter: ModelAdapter) -> AttentionPath:
    """The first candidate that passes its check, or else the portable path."""
    checked = (checked_attention(adapter, attention) for attention in CANDIDATES)
    return next((attention for attention in checked if attention is not PORTABLE), PORTABLE)
