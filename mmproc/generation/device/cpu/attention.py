"""Attention on the CPU: the decoder's over pages in place, and a vision tower's over whole images."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mmproc.generation.device.attention import PagedBatch, attend_chunk, portable_kernel
from mmproc.generation.device.cpu.kernels import FLOAT_TYPES, MAX_HEAD_SIZE, Kernels
from mmproc.generation.device.devices import cpu_has_amx
from mmproc.generation.device.internals import attention_of, replace_attention
from mmproc.generation.device.startup_checks import PORTABLE, AttentionPath, random_tensor, require_close
from mmproc.models import ModelAdapter

_FEW_QUERIES = 4  # of one sequence; more share the cost of gathering its pages
_FEWEST_IN_BLOCKS = 40  # the kernel works on 64 queries at a time
_TOWER_ATTENTION = "mmproc_cpu_tower"


def in_place_attention(kernels: Kernels) -> AttentionPath:
    """Decode steps read their pages where they lie. Prefill gathers them, and attends in blocks."""

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
        if scale > 0 and _suits_blocks(query) and _blocks_beat_torch(kernels, query.dtype):
            return kernels.full_attention(query, key, value, scale, is_causal=True)  # as the mask is
        return attend_chunk(query, key, value, mask, scale)

    def kernel(query: Tensor, keys: Tensor, values: Tensor, step: PagedBatch, scale: float) -> Tensor:
        if step.max_queries <= _FEW_QUERIES:
            return kernels.paged_attention(query, keys, values, step, scale)
        return portable_kernel(query, keys, values, step, scale, attend)

    return AttentionPath("in_place", kernel, PORTABLE.page_size)


def _tower_attention(
    kernels: Kernels, module: Any, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **keywords: Any
) -> Any:
    """transformers' "sdpa" attention, with the kernel for the calls in which all patches see each other."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    is_causal = keywords.get("is_causal")
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    masks = *rest, keywords.get("attention_mask"), keywords.get("position_bias")
    is_plain = not is_causal and all(mask is None for mask in masks) and not keywords.get("dropout")
    scale = keywords.get("scaling")
    if scale is None:
        scale = query.shape[-1] ** -0.5
    if is_plain and scale > 0 and torch.is_inference_mode_enabled() and _suits_kernel(query, key, value):
        return kernels.full_attention(query, key, value, scale), None
    return sdpa_attention_forward(module, query, key, value, *rest, **keywords)


def _suits_kernel(query: Tensor, key: Tensor, value: Tensor) -> bool:
    if query.ndim != 4 or any(
        part.shape != query.shape or part.dtype != query.dtype for part in (key, value)
    ):
        return False
    return _suits_blocks(query)


def _blocks_beat_torch(kernels: Kernels, dtype: torch.dtype) -> bool:
    return kernels.instruction_set != "portable" and not (dtype == torch.bfloat16 and cpu_has_amx())


def _suits_blocks(query: Tensor) -> bool:
    is_sized = query.shape[2] >= _FEWEST_IN_BLOCKS and query.shape[3] <= MAX_HEAD_SIZE
    return is_sized and query.is_cpu and query.dtype in FLOAT_TYPES


def speed_up_tower(adapter: ModelAdapter, kernels: Kernels, undo: ExitStack) -> bool:
    """Check the kernel and give it to the tower, unless torch has matrix hardware to beat it with."""
    from transformers import AttentionMaskInterface

    config = getattr(adapter.model.config, "vision_config", None)
    if config is None or config.sub_configs or attention_of(config) != "sdpa":
        return False
    if not _blocks_beat_torch(kernels, adapter.dtype):
        return False
    query, key, value = random_tensor(adapter, 3, 2, 2, 101, 72)
    expected = scaled_dot_product_attention(query.float(), key.float(), value.float(), scale=0.2)
    require_close(kernels.full_attention(query, key, value, 0.2), expected.transpose(1, 2))
    AttentionMaskInterface.register(_TOWER_ATTENTION, AttentionMaskInterface()["sdpa"])
    replace_attention(config, _TOWER_ATTENTION, partial(_tower_attention, kernels), undo)
    return True
