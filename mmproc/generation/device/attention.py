"""Attention over paged KV: what a kernel is given, and the kernel that runs everywhere."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from mmproc.inputs import Ints
from mmproc.models import upload

_GATHER_TOKENS = 1 << 16  # bounds the copy of the KV that the portable path makes


class _Reads(NamedTuple):
    """B sequences that each bring Q queries and have up to L keys."""

    rows: Tensor  # (B·Q,) indices among the step's tokens
    slots: Tensor  # (B, L) indices in the pool
    mask: Tensor | None  # (B, 1, Q, L); None where the queries are all the keys


@dataclass
class PagedBatch:
    """Where the T packed tokens of S sequences keep their KV."""

    kv: Tensor
    """The pool: (layers, 2, pages, page size, KV heads, head size)."""
    kernel: Kernel
    slots: Tensor
    """(T,) int64: each token's page · page size + offset in the page."""
    starts: Tensor
    """(S + 1,) int32: the bounds of each sequence's tokens."""
    lengths: Tensor
    """(S,) int32: each sequence's KV length, this step's tokens included."""
    pages: Tensor
    """(S, any) int32: each sequence's pages in order. What lies past its length is never read."""
    max_queries: int
    window: int | None = None
    """A token attends to this many tokens, itself the last."""
    reach: Tensor | None = None
    """(2, T): how many tokens before it each token attends to whatever the window, and how many after it."""
    on_host: tuple[Ints, Ints] | None = None
    """`starts` and `lengths` again, which spares the portable path a wait for the device."""

    def without_window(self) -> PagedBatch:
        """The same attention for a kernel that knows no window, if each sequence brings one token.

        The pool is seen as pages of one token, and a sequence as only the tokens in its window. Nothing is
        copied but the table, and nothing is read on the host, so a CUDA graph can replay it.
        """
        assert self.window and self.max_queries == 1 and self.reach is None
        size = self.kv.shape[3]
        lengths = self.lengths.clamp(max=self.window)
        in_view = torch.arange(min(self.window, self.pages.shape[1] * size), device=self.kv.device)
        offsets = (self.lengths - lengths)[:, None] + in_view
        slots = self.pages.gather(1, offsets // size) * size + offsets % size
        kv = self.kv.flatten(2, 3).unsqueeze(3)
        return replace(self, kv=kv, lengths=lengths, pages=slots.int(), window=None, on_host=None)

    @cached_property
    def reads(self) -> list[_Reads]:
        """For the portable path: each chunk alone, and one-token sequences in groups of like length."""
        starts, lengths = (each.tolist() for each in self.on_host or (self.starts, self.lengths))
        counts = [stop - start for start, stop in pairwise(starts)]
        longest_first = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        groups = [[index] for index in longest_first if counts[index] > 1]
        groups += _group_by_length([index for index in longest_first if counts[index] == 1], lengths)
        return [self._read(group, counts[group[0]], lengths[group[0]]) for group in groups]

    def _read(self, group: list[int], queries: int, longest: int) -> _Reads:
        size, device = self.kv.shape[3], self.kv.device
        members = upload(group, device)
        lengths = self.lengths[members].long()[:, None]
        key_offsets, offsets = torch.arange(longest, device=device), torch.arange(queries, device=device)
        written = torch.minimum(key_offsets, lengths - 1)  # other slots may hold NaN, which no mask can hide
        slots = self.pages[members].long().gather(1, written // size) * size + written % size
        rows = (self.starts[members].long()[:, None] + offsets).flatten()
        if queries == longest and self.window is None and self.reach is None:
            return _Reads(rows, slots, None)
        ahead = key_offsets - (lengths - queries + offsets)[..., None]  # of each key from each query
        if self.reach is None:
            most_behind = most_ahead = ahead.new_zeros(())
        else:
            most_behind, most_ahead = self.reach[:, rows].view(2, len(group), queries, 1)
        mask = ahead <= most_ahead
        if self.window is not None:
            mask &= -ahead <= most_behind.clamp(min=self.window - 1)
        return _Reads(rows, slots, mask[:, None])


def _group_by_length(longest_first: list[int], lengths: list[int]) -> list[list[int]]:
    """Groups in which padding at most doubles a sequence, and whose gathered KV is bounded."""
    groups: list[list[int]] = []
    for index in longest_first:
        if groups:
            longest = lengths[groups[-1][0]]
            if longest <= 2 * lengths[index] and longest * len(groups[-1]) <= _GATHER_TOKENS:
                groups[-1].append(index)
                continue
        groups.append([index])
    return groups


Kernel = Callable[[Tensor, Tensor, Tensor, PagedBatch, float], Tensor]
"""Causal attention of (T, heads, head size) queries over one layer's pages of keys and values, at a scale.

Only the portable one is given a batch with a `window` or a `reach`.
"""


def attend_chunk(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """(1, queries, heads, size) from three (1, heads, tokens, size) of one sequence."""
    attended = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, scale=scale)
    return attended.transpose(1, 2)


def portable_kernel(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    step: PagedBatch,
    scale: float,
    attend: Callable[..., Tensor] = attend_chunk,
) -> Tensor:
    """Gathers the pages and calls torch's attention, or for a chunk `attend`. Runs on every device."""
    output = query.new_empty(query.shape)
    _, heads, size = query.shape
    for rows, slots, mask in step.reads:
        key, value = (
            pool.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
            for pool in (keys, values)
        )
        queries = query.index_select(0, rows)
        if len(rows) == len(slots):  # one token each: the heads that share keys stand in for queries
            queries = queries.view(len(rows), key.shape[1], -1, size)
            attended = scaled_dot_product_attention(queries, key, value, mask, scale=scale)
        else:
            key, value = (part.repeat_interleave(heads // part.shape[1], 1) for part in (key, value))
            attended = attend(queries.transpose(0, 1)[None], key, value, mask, scale)
        output.index_copy_(0, rows, attended.reshape(-1, heads, size))
    return output
