"""The engine's only use of another library's private names. tests/generation/test_internals.py guards it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

_own_attention: dict[int, str | None] = {}  # by the id of a config, while its attention is replaced


def use_attention(config: Any, name: str, function: Callable[..., Any]) -> None:
    """Make the layers that share this config call `function`. With no mask function, no mask is built."""
    from transformers import AttentionInterface

    AttentionInterface.register(name, function)
    set_attention(config, name)


def attention_of(config: Any) -> str | None:
    """The name of the attention function that the layers with this config call."""
    name: str | None = config._attn_implementation
    return name


def set_attention(config: Any, name: str) -> None:
    """Choose one of transformers' attention functions for this config, and for no other of the model's."""
    config._attn_implementation = name


def replace_attention(config: Any, name: str, function: Callable[..., Any], undo: ExitStack) -> None:
    """`use_attention`, until `undo` is closed."""
    undo.callback(setattr, config, "_attn_implementation", attention_of(config))
    if id(config) not in _own_attention:
        _own_attention[id(config)] = attention_of(config)
        undo.callback(_own_attention.pop, id(config))
    use_attention(config, name, function)


def restore_attention(copies: dict[int, Any]) -> None:
    """Undo `replace_attention` in the copies of configs, which are in this memo of a `deepcopy`."""
    for key, name in _own_attention.copy().items():
        if key in copies:
            copies[key]._attn_implementation = name


def children_of(module: Any) -> dict[str, Any]:
    """A module's own table of its children, which shows later changes and is quick to compare."""
    children: dict[str, Any] = module._modules
    return children


def tensors_of(module: Any) -> list[dict[str, Tensor | None]]:
    """A module's own tables of its parameters and its buffers, which also show later changes."""
    return [module._parameters, module._buffers]


def weights_of(module: Any) -> list[tuple[dict[str, Any], str]]:
    """The table and the name of each of a module's own saved tensors. Others, such as RoPE's, are derived."""
    return [
        (table, name)
        for table in tensors_of(module)
        for name, tensor in table.items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    ]


def versions_of(tensors: list[Tensor]) -> list[int]:
    """How often each tensor has been changed in place."""
    return [tensor._version for tensor in tensors]


def hooks_of(module: Any) -> list[dict[int, Any]]:
    """A module's own tables of the hooks around its `forward`, which also show later changes."""
    return [module._forward_pre_hooks, module._forward_hooks]


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`torch.nn.functional.linear` through oneDNN, on ordinary tensors."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows.contiguous(), weight, bias, "none", [], "")
    return output


def onednn_has_bfloat16() -> bool:
    """Whether `onednn_linear` takes bfloat16 on this CPU."""
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
