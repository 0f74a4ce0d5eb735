"""Calls the C kernels in native/ on torch's tensors. The structures mirror those of native/cpu.h.

The kernels trust what they are given: tensors on the CPU, of the stated shapes, in one of `FLOAT_TYPES`.
"""

from __future__ import annotations

import ctypes
from ctypes import POINTER, Structure, c_bool, c_float, c_int, c_size_t, c_void_p
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from mmproc.generation.device.attention import PagedBatch

FLOAT_TYPES = (torch.float32, torch.bfloat16)
MAX_HEAD_SIZE = 256
"""Of `Kernels.full_attention`."""
MAX_NORM_SIZE = 16384
"""Of `Kernels.rms_norm`."""
INSTRUCTION_SETS = ("avx512_bf16", "avx512", "avx2", "portable")
_TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.int8: 2}


class Activation(IntEnum):
    """The activation functions that the kernels have."""

    SILU = 0
    GELU_TANH = 1


class Pairing(IntEnum):
    """Which numbers of a head RoPE turns together."""

    HALVES = 0
    NEIGHBOURS = 1
    NEIGHBOURS_BY_FIRST_HALF = 2
    """Pair i takes its angle from column i of the tables, not from its own columns."""


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Linear(Structure):
    """Points to a linear layer's tensors, which the caller keeps alive."""

    _fields_ = _fields(c_void_p, "weight scales bias") + _fields(c_int, "type bias_type outputs inputs")

    @classmethod
    def of(cls, weight: Tensor, scales: Tensor | None, bias: Tensor | None) -> Linear:
        bias_type = 0 if bias is None else _TYPES[bias.dtype]
        addresses = weight.data_ptr(), _address(scales), _address(bias)
        return cls(*addresses, _TYPES[weight.dtype], bias_type, *weight.shape)


class Norm(Structure):
    """An RMS norm that multiplies by `offset` + weight. The caller keeps the weight alive."""

    _fields_ = _fields(c_void_p, "weight") + _fields(c_int, "type") + _fields(c_float, "epsilon offset")

    @classmethod
    def of(cls, weight: Tensor, epsilon: float, offset: float) -> Norm:
        return cls(weight.data_ptr(), _TYPES[weight.dtype], epsilon, offset)


class Layer(Structure):
    """A decoder layer's parts. A norm that is left out is not applied."""

    _fields_ = (
        _fields(Linear, "query key value output gate up down")
        + _fields(Norm, "before_attention query_norm key_norm after_attention before_mlp after_mlp")
        + _fields(c_int, "activation")
        + _fields(c_float, "scale")
        + _fields(c_int, "pairing")
    )


class _Paged(Structure):
    _fields_ = _fields(c_void_p, "keys values slots starts lengths pages") + _fields(
        c_int, "type sequences max_pages page_size kv_heads head_size"
    )

    @classmethod
    def of(cls, batch: PagedBatch, keys_address: int, values_address: int) -> _Paged:
        tables = [table.data_ptr() for table in (batch.slots, batch.starts, batch.lengths, batch.pages)]
        sizes = [*batch.pages.shape, *batch.kv.shape[3:]]
        return cls(keys_address, values_address, *tables, _TYPES[batch.kv.dtype], *sizes)


class _Rotation(Structure):
    _fields_ = _fields(c_void_p, "cos sin") + _fields(c_int, "type size")


class _Heads(Structure):
    _fields_ = _fields(c_void_p, "data") + _fields(c_size_t, "image_stride head_stride token_stride")


class _Full(Structure):
    _fields_ = (
        _fields(_Heads, "queries keys values output")
        + _fields(c_int, "type images heads query_count head_size key_count")
        + _fields(c_float, "scale")
        + _fields(c_bool, "is_causal")
    )


class _Machine(Structure):
    _fields_ = _fields(c_void_p, "loops parallel") + _fields(c_int, "threads")


_SIGNATURES: dict[str, list[Any]] = {  # after the machine, which each takes first
    "linear": [POINTER(Linear), c_void_p, c_void_p, c_int, c_int],
    "rms_norm": [POINTER(Norm), c_void_p, c_void_p, c_int, c_int, c_int],
    "activation": [c_int, c_void_p, c_void_p, c_int, c_size_t],
    "paged_attention": [POINTER(_Paged), c_void_p, c_void_p, c_int, c_float],
    "full_attention": [POINTER(_Full)],
    "decoder_layers": [POINTER(Layer), c_int, POINTER(_Paged), POINTER(_Rotation), *[c_void_p] * 3],
}


class Kernels:
    """The kernels for one instruction set. They run on torch's threads, and take their sums in float32."""

    def __init__(self, instruction_set: str, library: ctypes.CDLL, loops: int, parallel: int | None) -> None:
        self.instruction_set = instruction_set
        self._loops, self._parallel = loops, parallel
        self._functions = {name: library[f"mmproc_{name}"] for name in _SIGNATURES}
        for name, function in self._functions.items():
            function.argtypes, function.restype = [POINTER(_Machine), *_SIGNATURES[name]], c_bool

    def linear(self, layer: Linear, rows: Tensor) -> Tensor:
        """(..., outputs) from (..., inputs). It reads the weights once, so it suits a few rows."""
        rows, output = rows.contiguous(), rows.new_empty(*rows.shape[:-1], layer.outputs)
        count = rows.numel() // layer.inputs
        self._call("linear", layer, rows.data_ptr(), output.data_ptr(), _TYPES[rows.dtype], count)
        return output

    def rms_norm(self, norm: Norm, rows: Tensor) -> Tensor:
        rows, output, size = rows.contiguous(), rows.new_empty(rows.shape), rows.shape[-1]
        count = rows.numel() // size
        self._call("rms_norm", norm, rows.data_ptr(), output.data_ptr(), _TYPES[rows.dtype], count, size)
        return output

    def activation(self, kind: Activation, values: Tensor) -> Tensor:
        values, output = values.contiguous(), values.new_empty(values.shape)
        self._call(
            "activation", kind, values.data_ptr(), output.data_ptr(), _TYPES[values.dtype], values.numel()
        )
        return output

    def paged_attention(
        self, query: Tensor, keys: Tensor, values: Tensor, batch: PagedBatch, scale: float
    ) -> Tensor:
        """A `Kernel` that reads the pages in place, once for each query."""
        wide = query.float().contiguous()
        output, paged = torch.empty_like(wide), _Paged.of(batch, keys.data_ptr(), values.data_ptr())
        self._call("paged_attention", paged, wide.data_ptr(), output.data_ptr(), query.shape[1], scale)
        return output.to(query.dtype)

    def full_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float, is_causal: bool = False
    ) -> Tensor:
        """(images, queries, heads, size) from three (images, heads, tokens, size), at a positive scale.

        If it is causal, the queries belong to the last keys.
        """
        images, heads, tokens, size = query.shape
        output = query.new_empty(images, tokens, heads, size)
        tensors = [part if part.stride(3) == 1 else part.contiguous() for part in (query, key, value)]
        parts = [_Heads(part.data_ptr(), *part.stride()[:3]) for part in (*tensors, output.transpose(1, 2))]
        self._call(
            "full_attention", _Full(*parts, _TYPES[query.dtype], *query.shape, key.shape[2], scale, is_causal)
        )
        return output

    def decoder_layers(
        self,
        layers: ctypes.Array[Layer],
        hidden: Tensor,
        rotation: tuple[Tensor, Tensor],
        batch: PagedBatch,
        kv_index: int,
        queries: Tensor | None = None,
    ) -> Tensor:
        """The last layer's output. Their KV is `batch.kv[kv_index:]`. `queries` gets the last's queries."""
        hidden, cos, sin = hidden.contiguous(), rotation[0].contiguous(), rotation[1].contiguous()
        pool_bytes = batch.kv.stride(1) * batch.kv.itemsize  # indexing the tensor would take longer
        keys = batch.kv.data_ptr() + 2 * kv_index * pool_bytes
        paged = _Paged.of(batch, keys, keys + pool_bytes)
        tables = _Rotation(cos.data_ptr(), sin.data_ptr(), _TYPES[cos.dtype], cos.shape[-1])
        output = torch.empty_like(hidden)
        addresses = hidden.data_ptr(), output.data_ptr(), _address(queries)
        self._call("decoder_layers", layers, len(layers), paged, tables, *addresses)
        return output

    def _call(self, name: str, *arguments: Any) -> None:
        machine = _Machine(self._loops, self._parallel, torch.get_num_threads())
        if not self._functions[name](machine, *arguments):
            raise MemoryError(f"the CPU's {name} kernel is out of memory")


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


@cache
def available_kernels() -> tuple[Kernels, ...]:
    """One for each instruction set that this CPU has, the fastest first.

    There are none where the extension is not built, as on Windows, or where torch runs without OpenMP.
    """
    spec, torch_library = find_spec(f"{__package__}._cpu"), find_spec("torch._C")
    if spec is None or torch_library is None:
        return ()
    # A look-up in one of torch's libraries also searches those that it was linked to.
    parallel = getattr(ctypes.CDLL(torch_library.origin), "GOMP_parallel", None)
    if parallel is None:
        return ()
    library, kernels = ctypes.CDLL(spec.origin), []
    for name in INSTRUCTION_SETS:
        find_loops = library[f"mmproc_{name}_loops"]
        find_loops.restype = c_void_p
        if loops := find_loops():
            kernels.append(Kernels(name, library, loops, ctypes.cast(parallel, c_void_p).value))
    return tuple(kernels)
