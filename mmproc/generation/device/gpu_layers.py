"""Faster forms of a model's layers for a GPU, made of torch's own kernels.

Each path first compares itself with the layers that it replaces, and raises if it differs. It returns whether
the model has such layers, and `undo` puts them back.
"""

from __future__ import annotations

import copy
import inspect
from contextlib import ExitStack
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, scaled_dot_product_attention

from mmproc.generation.device.cpu.forwards import FastForward, is_stock, replace_forwards
from mmproc.generation.device.internals import attention_of, replace_attention
from mmproc.generation.device.startup_checks import random_tensor, require_close, waits_forbidden
from mmproc.models import ModelAdapter

_PACKED = "mmproc_flash_packed"  # a tower packs its sequences only if the name has "flash" in it
_ALIGNMENT = 8  # a matrix product's fastest kernels need rows of a multiple of 16 bytes
_LARGEST_TOP_K = 16  # more experts than any published router chooses for a token
_PASSES_OF_A_COPY = 3  # an expert that is copied is read, written, and read again


def pack_vision_attention(adapter: ModelAdapter, undo: ExitStack) -> bool:
    """Attend within all the tower's windows and frames in one call, where transformers makes one for each."""
    has_flash = adapter.dtype != torch.float32 and torch.cuda.get_device_capability(adapter.device) >= (8, 0)
    if not adapter.packed_vision or not has_flash:
        return False
    config = adapter.model.config.vision_config
    heads = getattr(config, "num_heads", None) or config.num_attention_heads
    size = getattr(config, "embed_dim", config.hidden_size) // heads
    bounds = [0, 64, 80, 300]
    parts = random_tensor(adapter, 3, 1, bounds[-1], heads, size).transpose(2, 3)
    alone = [scaled_dot_product_attention(*parts[..., a:b, :].float()) for a, b in pairwise(bounds)]
    packed = torch.tensor(bounds, dtype=torch.int32, device=adapter.device)
    output, _ = _packed_attention(None, *parts, scaling=size**-0.5, cu_seq_lens_q=packed, max_length_q=220)
    require_close(output, torch.cat(alone, dim=2).transpose(1, 2))
    if attention_of(config) != _PACKED:  # or else it is another engine's to put back
        replace_attention(config, _PACKED, _packed_attention, undo)
    return True


def _packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, scaling: float, **packing: Any
) -> tuple[Tensor, None]:
    from torch.nn.attention.varlen import varlen_attn

    bounds, longest = packing["cu_seq_lens_q"], int(packing["max_length_q"])
    query, key, value = (part[0].transpose(0, 1) for part in (query, key, value))
    options = _without_cudnn(varlen_attn)
    output = varlen_attn(query, key, value, bounds, bounds, longest, longest, scale=scaling, **options)
    assert isinstance(output, Tensor)
    return output[None], None


@cache
def _without_cudnn(varlen_attn: Any) -> dict[str, Any]:
    """Options that keep torch from cuDNN, which plans anew for each shape, and every picture has another.

    `varlen_attn` pays no heed to `sdpa_kernel`. But it takes flash attention for grouped queries, and to
    allow those changes nothing else. Earlier releases of torch lack the option.
    """
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def fuse_norms(adapter: ModelAdapter, undo: ExitStack) -> bool:
    """One kernel for an RMS norm, or two, where transformers launches eight."""
    forwards = {
        module: fused for module in adapter.model.modules() if (fused := _fused_norm(adapter, module))
    }
    return replace_forwards(forwards, undo)


def _fused_norm(adapter: ModelAdapter, module: nn.Module) -> FastForward | None:
    """None unless the module multiplies normalised rows by its weight, by 1 + its weight, or by nothing."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    is_named = type(module).__name__.endswith("RMSNorm") and not isinstance(module, nn.RMSNorm)
    if not is_named or not is_stock(module) or not isinstance(epsilon, float):
        return None
    weight = getattr(module, "weight", None)
    sample = random_tensor(adapter, 4, 64 if weight is None else weight.shape[-1])
    rows = sample.float()  # half precision cannot tell a large weight from one more than it
    rows[0] *= epsilon**0.5  # this row shows where epsilon is added
    try:
        expected = type(module).forward(module, rows)
    except TypeError:  # it takes more than rows, such as a gate
        return None
    normalised = rms_norm(rows, rows.shape[-1:], None, epsilon)
    for adds_one in (False, True):
        scale = 1 if weight is None else weight.float() + adds_one
        if torch.allclose(normalised * scale, expected, rtol=1e-4, atol=1e-6):
            fused = partial(_normalise, module, epsilon, adds_one)
            if (output := fused(sample)) is None:
                return None
            require_close(output, type(module).forward(module, sample))
            return fused
    return None


def _normalise(module: nn.Module, epsilon: float, adds_one: bool, rows: Tensor) -> Tensor | None:
    weight = getattr(module, "weight", None)
    if weight is not None and weight.dtype != rows.dtype:
        return None
    if weight is None or not adds_one:
        return rms_norm(rows, rows.shape[-1:], weight, epsilon)
    normalised = rms_norm(rows, rows.shape[-1:], None, epsilon)
    return torch.addcmul(normalised, normalised, weight)  # 1 + weight would lose a small weight's digits


def batch_experts(adapter: ModelAdapter, undo: ExitStack, most_tokens: int) -> bool:
    """Experts that never wait for the device in a step of up to `most_tokens`, so that graphs can replay it.

    transformers' own wait unless torch has a grouped product for the card and the type.
    """
    forwards: dict[nn.Module, FastForward] = {}
    for module in filter(_is_plain_experts, adapter.decoder.modules()):
        # transformers may do without waiting where few are chosen, so it is tried with the most.
        if not _waits(module, _routed_tokens(adapter, module, most_tokens, _LARGEST_TOP_K)):
            continue
        forwards[module] = batched = partial(_run_experts, module, most_tokens)
        for tokens, top_k in ((1, 1), (most_tokens, 2)):
            sample = _routed_tokens(adapter, module, tokens, top_k)
            if (output := batched(*sample)) is not None:
                require_close(output, type(module).forward(module, *sample))
    return replace_forwards(forwards, undo)


def _is_plain_experts(module: Any) -> bool:
    """Whether it is gated MLPs in transformers' common layout, stacked in two unquantised tensors."""
    if not getattr(module, "has_gate", False) or not is_stock(module):
        return False
    extras = (getattr(module, name, False) for name in ("has_bias", "is_transposed", "has_post_expert_norm"))
    weight = getattr(module, "gate_up_proj", None)
    return not any(extras) and type(weight) is nn.Parameter and weight.element_size() > 1


def _routed_tokens(adapter: ModelAdapter, experts: Any, tokens: int, top_k: int) -> tuple[Tensor, ...]:
    """Made-up (tokens, hidden) states, with (tokens, top_k) experts and their weights."""
    count, width, _ = experts.down_proj.shape
    chosen = torch.arange(1, tokens * top_k + 1, device=adapter.device).view(tokens, top_k) % count
    return random_tensor(adapter, tokens, width), chosen, random_tensor(adapter, tokens, top_k).sigmoid()


def _waits(module: nn.Module, sample: tuple[Tensor, ...]) -> bool:
    if not sample[0].is_cuda:  # only CUDA has a grouped product
        return True
    try:
        with waits_forbidden():
            type(module).forward(module, *sample)
    except RuntimeError:
        return True
    return False


def _run_experts(
    experts: Any, most_tokens: int, hidden: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor | None:
    """Copies out the chosen experts if they are few, and else runs every expert on every token.

    A decode step is bound by the bytes that it reads, so the products that are thrown away cost little.
    """
    (tokens, top_k), (count, width, _) = top_k_index.shape, experts.down_proj.shape
    if tokens > most_tokens:
        return None

    def mlps(rows: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        gate, up = torch.bmm(rows, gate_up.mT).chunk(2, dim=-1)
        return torch.bmm(experts.act_fn(gate) * up, down.mT)

    if _PASSES_OF_A_COPY * tokens * top_k < count:
        chosen, rows = top_k_index.flatten(), hidden.repeat_interleave(top_k, 0)[:, None]
        outputs = mlps(rows, experts.gate_up_proj[chosen], experts.down_proj[chosen]).view(tokens, top_k, -1)
    else:
        by_expert = mlps(hidden.expand(count, -1, -1), experts.gate_up_proj, experts.down_proj)
        outputs = by_expert.transpose(0, 1).gather(1, top_k_index[..., None].expand(-1, -1, width))
    return (outputs * top_k_weights[..., None]).sum(1).to(hidden.dtype)


def align_mlps(adapter: ModelAdapter, undo: ExitStack) -> bool:
    """Replace each gated MLP of an awkward width by a copy with a few more hidden units, all zero."""
    copies = {name: wider for name, layer in adapter.model.named_modules() if (wider := _aligned(layer))}
    for name, wider in copies.items():
        sample = random_tensor(adapter, 4, wider.up_proj.in_features)
        require_close(wider(sample), adapter.model.get_submodule(name)(sample))
    for name, wider in copies.items():
        undo.callback(adapter.model.set_submodule, name, adapter.model.get_submodule(name))
        adapter.model.set_submodule(name, wider)
    return bool(copies)


def _aligned(layer: Any) -> Any:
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
    return wider


def _padded(weight: nn.Parameter, *padding: int) -> nn.Parameter:
    return nn.Parameter(nn.functional.pad(weight, padding), requires_grad=False)


def freeze_rope(adapter: ModelAdapter, undo: ExitStack) -> None:
    """Keep dynamic RoPE from reading its positions on the host. The context ends before it would change."""
    for module in adapter.decoder.modules():
        if (kind := getattr(module, "rope_type", None)) == "dynamic":
            undo.callback(setattr, module, "rope_type", kind)
            module.rope_type = "default"
