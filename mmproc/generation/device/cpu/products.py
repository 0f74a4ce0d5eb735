"""Matrix products on the CPU: a few rows at the speed of memory, and many in the fastest arithmetic.

A convolution that cuts an image into patches runs as a product too. Its output then has each patch's channels
side by side. A tower keeps its input's layout through all its residual sums, so with torch's layout every
layer would add and normalise across strides.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from mmproc.generation.device.cpu.forwards import FastForward, is_stock
from mmproc.generation.device.cpu.kernels import FLOAT_TYPES, Kernels, Linear
from mmproc.generation.device.devices import cpu_is_intel, cpu_product_type
from mmproc.generation.device.internals import onednn_has_bfloat16, onednn_linear
from mmproc.generation.device.quantization import Int8Linear
from mmproc.generation.device.startup_checks import random_tensor, require_close
from mmproc.models import ModelAdapter

FEW_ROWS = 32
"""Up to this many rows, the C kernel is ahead of torch's products."""
_SLAB_WEIGHTS = 1 << 23  # bounds the copy that a change of type makes


class Weights(NamedTuple):
    """A linear layer's tensors."""

    matrix: Tensor
    """(outputs, inputs), in `dtype` or int8."""
    scales: Tensor | None
    bias: Tensor | None
    dtype: torch.dtype
    """Of the layer's inputs and outputs."""

    @classmethod
    def of(cls, layer: nn.Module | None) -> Weights | None:
        """None for any other kind of layer, such as PEFT's or a quantisation library's."""
        if type(layer) is Int8Linear:
            weights = cls(layer.codes, layer.scales, layer.bias, layer.float_type)
        elif type(layer) is nn.Linear and type(getattr(layer, "weight", None)) is nn.Parameter:
            weights = cls(layer.weight, None, layer.bias, layer.weight.dtype)
        else:
            return None
        matrix, scales, bias, dtype = weights
        is_plain = dtype in FLOAT_TYPES and matrix.is_cpu and matrix.is_contiguous() and matrix.numel() > 0
        has_plain_bias = bias is None or (bias.dtype == dtype and bias.is_contiguous())
        has_plain_scales = scales is None or scales.dtype == torch.float32
        return weights if is_plain and has_plain_bias and has_plain_scales else None

    def rows(self, start: int, stop: int) -> Weights:
        """The part that gives these outputs."""
        scales, bias = (None if each is None else each[start:stop] for each in (self.scales, self.bias))
        return Weights(self.matrix[start:stop], scales, bias, self.dtype)

    def pointers(self) -> Linear:
        return Linear.of(self.matrix, self.scales, self.bias)


def _forward(kernels: Kernels, layer: nn.Module, input: Tensor) -> Tensor | None:
    weights = Weights.of(layer)  # anew each time, since PEFT merges an adapter by replacing the weight
    if weights is None or input.dtype != weights.dtype or input.shape[-1] != weights.matrix.shape[1]:
        return None
    if input.numel() <= FEW_ROWS * input.shape[-1]:
        return kernels.linear(weights.pointers(), input)
    return large_product(input, weights)


def large_product(input: Tensor, weights: Weights) -> Tensor:
    """(..., outputs) from (..., inputs), through torch, in the type that this CPU multiplies fastest."""
    rows = input.to(cpu_product_type(weights.dtype))
    if weights.matrix.dtype == rows.dtype:
        return _product(rows, weights)
    step = max(_SLAB_WEIGHTS // input.shape[-1], 1)
    slabs = [weights.rows(start, start + step) for start in range(0, len(weights.matrix), step)]
    parts = [_product(rows, slab) for slab in slabs]
    return parts[0] if len(parts) == 1 else torch.cat(parts, -1)


def _product(rows: Tensor, weights: Weights) -> Tensor:
    """Computed in the type of `rows`."""
    matrix = weights.matrix.to(rows.dtype)
    bias = None if weights.bias is None else weights.bias.to(rows.dtype)
    if weights.scales is None:
        return _linear(rows, matrix, bias).to(weights.dtype)
    output = _linear(rows, matrix, None).mul_(weights.scales)
    return (output if bias is None else output.add_(bias)).to(weights.dtype)


def _linear(rows: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
    linear = onednn_linear if _prefers_onednn(rows.dtype) else nn.functional.linear
    return linear(rows, matrix, bias)


def _prefers_onednn(dtype: torch.dtype) -> bool:
    """On x86, torch gives float32 to MKL, which uses AVX-512 on Intel's CPUs only. On AMD's that have it, MKL
    runs at less than half of oneDNN's speed, and on those that have not, a sixth faster.

    torch gives bfloat16 to oneDNN itself, but first copies the bias into every row.
    """
    if not torch.backends.mkl.is_available() or not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.bfloat16:
        return onednn_has_bfloat16()
    return not cpu_is_intel() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def fast_linears(adapter: ModelAdapter, kernels: Kernels) -> dict[nn.Module, FastForward]:
    """For every plain linear layer, those inside PEFT's included. The first of each kind is checked."""
    forwards: dict[nn.Module, FastForward] = {}
    checked = set()
    for layer in adapter.model.modules():
        weights = Weights.of(layer)
        if weights is None or not is_stock(layer):
            continue
        forwards[layer] = partial(_forward, kernels, layer)
        kind = weights.matrix.dtype, weights.dtype, weights.bias is None
        if kind not in checked and weights.matrix.any():  # a new LoRA's zeros would show nothing
            checked.add(kind)
            for count in (1, 7, FEW_ROWS + 1):
                rows = random_tensor(adapter, count, layer.in_features).to(weights.dtype)
                output = _forward(kernels, layer, rows)
                assert output is not None
                require_close(output, type(layer).forward(layer, rows))
    return forwards


def fast_patch_embeddings(adapter: ModelAdapter, _: Kernels) -> dict[nn.Module, FastForward]:
    """For each such convolution, once it has given the same output."""
    forwards: dict[nn.Module, FastForward] = {}
    layers: list[Any] = [layer for layer in adapter.model.modules() if _cuts_patches(layer)]
    for layer in layers:
        sides = [2 * side for side in layer.kernel_size]
        images = random_tensor(adapter, 2, layer.in_channels, *sides).to(layer.weight.dtype)
        if (output := _patch_forward(layer, images)) is not None:
            require_close(output.flatten(1), type(layer).forward(layer, images).flatten(1))
            forwards[layer] = partial(_patch_forward, layer)
    return forwards


def _cuts_patches(layer: Any) -> bool:
    if type(layer) not in (nn.Conv2d, nn.Conv3d) or not is_stock(layer):
        return False
    is_unpadded = layer.padding == "valid" or not any(layer.padding)
    is_dense = layer.groups == 1 and set(layer.dilation) == {1}
    return is_unpadded and is_dense and layer.stride == layer.kernel_size and bool(layer.weight.any())


def _patch_forward(layer: Any, input: Tensor) -> Tensor | None:
    weight = layer.weight
    if input.ndim != weight.ndim or input.dtype != weight.dtype or input.dtype not in FLOAT_TYPES:
        return None
    patches = input
    for axis, side in enumerate(layer.kernel_size, start=2):
        patches = patches.unfold(axis, side, side)  # ends as (images, channels, *grid, *patch)
    last = input.ndim - 1
    rows = patches.movedim(1, last).flatten(last)  # (images, *grid, channels · patch)
    output = large_product(rows, Weights(weight.flatten(1), None, layer.bias, weight.dtype))
    return output.movedim(last, 1)


_HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25  # since Linux 6.1


def use_huge_pages(modules: Iterable[nn.Module]) -> None:
    """Ask Linux to hold the weights in huge pages, so that reading them waits less for the page tables.

    No address or value changes. Where the system declines, as for a mapped file, nothing does.
    """
    if sys.platform != "linux":
        return
    pages: set[int] = set()
    for module in modules:
        for tensor in (*module.parameters(), *module.buffers()):
            if tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE // 32:
                start = tensor.data_ptr()
                pages.update(range(start - start % _HUGE_PAGE, start + tensor.nbytes, _HUGE_PAGE))
    madvise = ctypes.CDLL(None).madvise
    for page in sorted(pages):
        madvise(ctypes.c_void_p(page), ctypes.c_size_t(_HUGE_PAGE), _MADV_COLLAPSE)
