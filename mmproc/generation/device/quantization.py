"""Holds a decoder's weights in int8, which halves what a bfloat16 decode step reads from memory."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from mmproc.errors import OptionError


class Int8Linear(nn.Linear):
    """A linear layer whose weight is `codes` times a scale for each row. Its inputs are not quantised."""

    codes: Tensor
    """(out, in) int8"""
    scales: Tensor
    """(out,) float32"""
    float_type: torch.dtype

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Computed on each use, so `nn.Linear.forward` and models that read it need no change."""
        return (self.codes * self.scales[:, None]).to(self.float_type)


def quantize(model: Any, undo: ExitStack) -> None:
    """Turn the linear layers of the decoder and the head into `Int8Linear`, in place.

    The float weights stay among the model's parameters, for `undo` and `requantize`. The vision tower
    stays as it is: its time goes to arithmetic, not to reading weights.
    """
    if getattr(model.config, "quantization_config", None):
        raise OptionError("quantization='int8' cannot apply to a checkpoint that is already quantised")
    layers = {**dict(model.get_decoder().named_modules()), "head": model.get_output_embeddings()}
    if any(hasattr(layer, "base_layer") for layer in layers.values()):
        raise OptionError("quantization='int8' cannot apply to PEFT layers; call merge_and_unload() first")
    for name, layer in layers.items():
        chooses_experts = name.endswith("gate") or "router" in name  # small, and rounding would reroute
        if type(layer) is nn.Linear and not chooses_experts:
            _quantize_layer(layer, undo)


def free_float_weights(model: nn.Module) -> None:
    """After `quantize`, for a model that is never trained or given back."""
    for layer in model.modules():
        if isinstance(layer, Int8Linear):
            layer.register_parameter("weight", None)


def requantize(model: nn.Module) -> None:
    """Round the float weights again after they changed. The codes keep their addresses."""
    for layer in model.modules():
        if isinstance(layer, Int8Linear) and (weight := _float_weight(layer)) is not None:
            codes, scales = _rounded(weight)
            layer.codes.copy_(codes)
            layer.scales.copy_(scales)


def unpack_weights(model: Any) -> None:
    """compressed-tensors unpacks weights on the whole model's first call, which the engine never makes."""
    if hasattr(model, "ct_decompress_hook"):
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 1, dtype=torch.long, device=model.device), use_cache=False)


def is_quantized(model: nn.Module) -> bool:
    """Whether `quantize` has changed the model."""
    return any(isinstance(layer, Int8Linear) for layer in model.modules())


def _float_weight(layer: Int8Linear) -> Tensor | None:
    return dict(layer.named_parameters(recurse=False)).get("weight")


def _rounded(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The codes and the scales."""
    values = weight.detach().float()
    scales = values.abs().amax(1).clamp_(min=1e-30) / 127
    return (values / scales[:, None]).round_().to(torch.int8).contiguous(), scales


def _quantize_layer(layer: Any, undo: ExitStack) -> None:
    codes, scales = _rounded(layer.weight)
    layer.register_buffer("codes", codes, persistent=False)
    layer.register_buffer("scales", scales, persistent=False)
    layer.float_type = layer.weight.dtype
    layer.__class__ = Int8Linear  # the layer stays the same object, so all who hold it see the change
    undo.callback(_restore_layer, layer)


def _restore_layer(layer: Any) -> None:
    layer.__class__ = nn.Linear
    del layer.codes, layer.scales, layer.float_type
