"""Compares a fast path with the portable one that it replaces, on made-up input, as an engine starts."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mmproc.generation.device.attention import Kernel, PagedBatch, portable_kernel
from mmproc.models import ModelAdapter


class AttentionPath(NamedTuple):
    """A kernel for paged attention, and the size of the pages that it reads."""

    name: str
    kernel: Kernel
    page_size: int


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


def check_attention(adapter: ModelAdapter, attention: AttentionPath) -> None:
    """A mixed step and a decode step, in this model's shapes, over pages that are out of order."""
    lengths, size, device = [300, 70, 513, 1], attention.page_size, adapter.device
    per_sequence = -(-max(lengths) // size)
    count = per_sequence * len(lengths)
    kv = random_tensor(adapter, 1, 2, count, size, adapter.num_kv_heads, adapter.head_dim)
    pages = (
        torch.arange(count, dtype=torch.int32, device=device).flip(0).view(per_sequence, -1).T.contiguous()
    )
    for queries in ([45, 70, 1, 1], [1, 1, 1, 1]):
        starts, ends = (pages.new_tensor(values) for values in ([0, *accumulate(queries)], lengths))
        step = PagedBatch(kv, attention.kernel, torch.empty(0), starts, ends, pages, max(queries))
        query = random_tensor(adapter, sum(queries), adapter.num_heads, adapter.head_dim)
        expected = portable_kernel(query.float(), kv[0, 0].float(), kv[0, 1].float(), step, 0.1)
        require_close(attention.kernel(query, kv[0, 0], kv[0, 1], step, 0.1), expected)
