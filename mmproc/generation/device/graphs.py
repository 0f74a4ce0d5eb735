"""CUDA graphs for decode steps, in which launching the kernels takes longer than running them."""

from __future__ import annotations

import warnings
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmproc.generation.device.attention import Kernel, PagedBatch
from mmproc.generation.device.packing import PackedStep, PackedTokens, blank_tokens
from mmproc.generation.device.startup_checks import require_close
from mmproc.generation.device.step import LayerKv, Step
from mmproc.inputs import Ints
from mmproc.models import AttentionLayer, ModelAdapter
from mmproc.models.tensors import upload


class DecodeGraphs:
    """Runs one token for each sequence from static buffers, padded to the next of a few batch sizes.

    Padding writes to and reads from the pool's last page, which no sequence is given. Until `capture`, the
    same buffers run eagerly, on any device. Every layer must be plain causal attention with its KV in `kv`.
    """

    def __init__(
        self, adapter: ModelAdapter, kv: Tensor, kernel: Kernel, max_seqs: int, max_pages: int
    ) -> None:
        self._adapter, self._kv, self._kernel = adapter, kv, kernel
        sizes = (1, 2, 4, 8, 16, 32, 48, *range(64, max_seqs, 32))
        self.sizes = [*(size for size in sizes if size < max_seqs), max_seqs]
        self._tokens = torch.zeros((PackedTokens.ROWS, max_seqs), dtype=torch.int64, device=kv.device)
        self._starts = torch.arange(max_seqs + 1, dtype=torch.int32, device=kv.device)
        self._lengths = self._starts.new_ones(max_seqs)
        self._pages = self._starts.new_zeros((max_seqs, max_pages))
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def run(self, packed: PackedStep) -> Tensor:
        """(S, hidden) for a step with one token for each sequence. It is valid until the next run."""
        count = len(packed.lengths)
        size = self._fill(packed.tokens, packed.lengths, packed.pages)
        if size not in self._graphs:
            return self._forward(size)[:count]
        graph, hidden = self._graphs[size]
        graph.replay()
        return hidden[:count]

    def capture(self) -> None:
        """Record every size, and check each on new inputs against an eager run. The pool must be unused."""
        memory, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._fill_for_test(self.sizes[-1], 0)
        self._forward(1)
        with _waits_forbidden():  # a wait inside a capture would leave the device in an error state
            self._forward(self.sizes[-1])
        for size in reversed(self.sizes):  # the smaller ones reuse the largest's memory
            self._fill_for_test(size, 1)
            expected = self._forward(size)
            self._fill_for_test(size, 0)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
                hidden = self._forward(size)
            self._fill_for_test(size, 1)
            graph.replay()
            require_close(hidden, expected)
            self._graphs[size] = graph, hidden

    def _fill_for_test(self, size: int, offset: int) -> None:
        """Sequences that all share page 0, at this offset in it."""
        self._kv[:, :, 0] = 0.5
        tokens = blank_tokens(size)
        tokens.ids[:] = 10 + offset
        tokens.positions[:] = offset
        tokens.slots[:] = offset
        self._fill(tokens, np.full(size, offset + 1), np.zeros((size, 1), np.int32))

    def _fill(self, tokens: PackedTokens[Ints], lengths: Ints, pages: NDArray[np.int32]) -> int:
        """Copy a step to the static buffers, and return the batch size that it was padded to."""
        count, device = len(lengths), self._kv.device
        size = self.sizes[bisect_left(self.sizes, count)]
        scratch, page_size = self._kv.shape[2] - 1, self._kv.shape[3]
        all_tokens = blank_tokens(size)
        all_tokens.slots[:] = scratch * page_size
        all_lengths = np.ones(size, np.int32)
        all_pages = np.full((size, pages.shape[1]), scratch, np.int32)
        all_tokens.array[:, :count] = tokens.array
        all_lengths[:count] = lengths
        all_pages[:count] = pages
        self._tokens[:, :size] = upload(all_tokens.array, device)
        self._lengths[:size] = upload(all_lengths, device)
        self._pages[:size, : pages.shape[1]] = upload(all_pages, device)
        return size

    def _forward(self, size: int) -> Tensor:
        tokens, starts = PackedTokens(self._tokens[:, :size]), self._starts[: size + 1]
        batch = PagedBatch(
            self._kv, self._kernel, tokens.slots, starts, self._lengths[:size], self._pages[:size], 1
        )
        spec = AttentionLayer(*self._kv.shape[-2:])
        step = Step({index: LayerKv(spec, batch, index) for index in range(len(self._kv))})
        return self._adapter.decode(tokens.ids, tokens.positions, None, {"step": step})


@contextmanager
def _waits_forbidden() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
