"""Compares a fast path with the portable one that it replaces, on made-up input, as an engine starts."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mmproc.generation.device.attention import Kernel, PagedBatch, portable_kernel
from mmproc.models import AttentionLayer, ModelAdapter


class AttentionPath(NamedTuple):
    """A kernel for paged attention, and the size of the pages that it reads."""

    name: str
    kernel: Kernel
    page_size: int
    shapes: frozenset[tuple[int, int]] = frozenset()
    """The numbers of KV heads, and their sizes, for which it has passed its check."""

    def serves(self, layer: AttentionLayer) -> bool:
        return (layer.kv_heads, layer.head_size) in self.shapes


PORTABLE = AttentionPath("portable", portable_kernel, 16)


def passes(what: str, check: Callable[[], None]) -> bool:
    """Run a fast path's check. If it fails in any way, say so and let the caller fall back."""
    try:
        check()
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), "")
        message = f"{what} failed its start-up check, so a slower path runs: {type(error).__name__}: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


@contextmanager
def waits_forbidden() -> Iterator[None]:
    """Within this, an operation that would make the host wait for the GPU raises a `RuntimeError`."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _difference(actual: Tensor, expected: Tensor) -> float:
    """The largest error of any row, as a share of the row's length."""
    errors: Tensor = (actual.float() - expected).norm(dim=-1) / expected.float().norm(dim=-1)
    return errors.max().item()


def is_close(actual: Tensor, expected: Tensor) -> bool:
    """Whether every row agrees within the rounding of `actual`'s type."""
    return _difference(actual, expected) < (1e-3 if actual.dtype == torch.float32 else 3e-2)


def require_close(actual: Tensor, expected: Tensor) -> None:
    if not is_close(actual, expected):
        raise ArithmeticError(f"it differs from the portable path by {_difference(actual, expected):.2g}")


def random_tensor(adapter: ModelAdapter, *shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))  # leaves the caller's seed alone
    return torch.randn(shape, generator=generator).to(adapter.device, adapter.dtype)


def checked_attention(adapter: ModelAdapter, attention: AttentionPath) -> AttentionPath:
    """The path for those of the model's layers on whose shape it passes its check, if there are any."""
    layers: dict[tuple[int, int], AttentionLayer] = {}  # one for each shape, with a window if any has
    for layer in adapter.layer_specs:
        if isinstance(layer, AttentionLayer):
            shape = layer.kv_heads, layer.head_size
            if layer.window or shape not in layers:
                layers[shape] = layer
    shapes = frozenset(
        shape
        for shape, layer in layers.items()
        if passes(
            f"{attention.name} attention for heads of size {layer.head_size}",
            partial(check_attention, adapter, attention, layer),
        )
    )
    return attention._replace(shapes=shapes) if shapes else PORTABLE


def check_attention(adapter: ModelAdapter, attention: AttentionPath, layer: AttentionLayer) -> None:
    """A mixed step and a decode step, in this layer's shapes, over pages that are out of order."""
    lengths, size, device = [300, 70, 513, 1], attention.page_size, adapter.device
    per_sequence = -(-max(lengths) // size)
    count = per_sequence * len(lengths)
    kv = random_tensor(adapter, 1, 2, count, size, layer.kv_heads, layer.head_size)
    pages = (
        torch.arange(count, dtype=torch.int32, device=device).flip(0).view(per_sequence, -1).T.contiguous()
    )
    steps: list[tuple[list[int], int | None]] = [([45, 70, 1, 1], None), ([1, 1, 1, 1], None)]
    if layer.window:
        steps.append(([1, 1, 1, 1], 100))  # a window that two of the sequences have passed
    for queries, window in steps:
        starts, ends = (pages.new_tensor(values) for values in ([0, *accumulate(queries)], lengths))
        step = PagedBatch(kv, attention.kernel, torch.empty(0), starts, ends, pages, max(queries), window)
        query = random_tensor(adapter, sum(queries), adapter.num_heads, layer.head_size)
        expected = portable_kernel(query.float(), kv[0, 0].float(), kv[0, 1].float(), step, 0.1)
        if window:
            step = step.without_window()
        require_close(attention.kernel(query, step.kv[0, 0], step.kv[0, 1], step, 0.1), expected)
