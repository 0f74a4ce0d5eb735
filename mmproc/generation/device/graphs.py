"""CUDA graphs for decode steps, in which launching the kernels takes longer than running them."""

from __future__ import annotations

from bisect import bisect_left
from typing import Generic

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmproc.generation.device.attention import PagedBatch
from mmproc.generation.device.memory import DecoderMemory, KvShape
from mmproc.generation.device.packing import ArrayT, PackedStep, PackedTokens, WindowPlaces, blank_tokens
from mmproc.generation.device.recurrent import LayerState, StateBatch
from mmproc.generation.device.startup_checks import require_close, waits_forbidden
from mmproc.generation.device.step import LayerKv, Step
from mmproc.generation.scheduling.plan import StateMove
from mmproc.models import ModelAdapter, upload


class _Rows(Generic[ArrayT]):
    """All that a decode step knows of its rows but their pages: views of one array, uploaded in one copy."""

    FIELDS = PackedTokens.ROWS + 5

    def __init__(self, array: ArrayT) -> None:
        self.array: ArrayT = array
        self.tokens: PackedTokens[ArrayT] = PackedTokens(array[: PackedTokens.ROWS])
        self.lengths: ArrayT = array[-5]
        self.window_slots: ArrayT = array[-4]
        self.window_lengths: ArrayT = array[-3]
        self.state_sources: ArrayT = array[-2]
        self.state_targets: ArrayT = array[-1]


class DecodeGraphs:
    """Runs steps whose chunks are one token each, from static buffers, padded to the next of a few sizes.

    Padding writes to the last page and slot of each pool, which no sequence is given. The memory's fast
    kernel must serve every attention layer.
    """

    def __init__(self, adapter: ModelAdapter, memory: DecoderMemory, max_rows: int, max_length: int) -> None:
        self._adapter, self._memory = adapter, memory
        sizes = (1, 2, 4, 8, 16, 32, 48, *range(64, max_rows, 32))
        self.sizes = [*(size for size in sizes if size < max_rows), max_rows]
        page_size, window = memory.capacity.page_size, memory.capacity.window or 0
        self._rows = torch.zeros((_Rows.FIELDS, max_rows), dtype=torch.int64, device=adapter.device)
        self._starts = torch.arange(max_rows + 1, dtype=torch.int32, device=adapter.device)
        self._pages = self._starts.new_zeros((max_rows, max_length // page_size + 1))
        # A window may start and end in the middle of a page.
        self._window_pages = self._starts.new_zeros((max_rows, min(window, max_length) // page_size + 2))
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    def can_run(self, packed: PackedStep) -> bool:
        """Whether the step is few enough single tokens, none of which goes on from another's state."""
        if packed.max_queries > 1 or len(packed.lengths) > self.sizes[-1] or packed.extras.any():
            return False
        moves, targets = packed.state_moves, {target for _, target in packed.state_moves}
        return len(targets) == len(moves) and all(old == new or old not in targets for old, new in moves)

    def load(self, packed: PackedStep) -> None:
        """Copy a step to the static buffers. The device does so after the work that it already has."""
        capacity, count = self._memory.capacity, len(packed.lengths)
        size = self._padded_size(count)
        rows = _Rows(np.zeros((_Rows.FIELDS, size), np.int64))
        rows.lengths[:] = rows.window_lengths[:] = 1
        rows.tokens.slots[:] = capacity.num_pages * capacity.page_size
        rows.window_slots[:] = capacity.num_window_pages * capacity.page_size
        rows.state_sources[:], rows.state_targets[:] = capacity.num_states, capacity.num_states + 1

        rows.tokens.array[:, :count] = packed.tokens.array
        rows.lengths[:count] = packed.lengths
        _load_pages(self._pages[:size], packed.pages, capacity.num_pages)
        if packed.windows:
            rows.window_slots[:count], rows.window_lengths[:count], pages = packed.windows
            _load_pages(self._window_pages[:size], pages, capacity.num_window_pages)
        if moves := packed.state_moves:
            rows.state_sources[:count] = [capacity.num_states if old is None else old for old, _ in moves]
            rows.state_targets[:count] = [new for _, new in moves]
        self._rows[:, :size] = upload(rows.array, self._adapter.device)

    def replay(self, count: int, token_ids: list[int] | None = None) -> Tensor:
        """(count, hidden) for the loaded step, valid until the next. `token_ids` replace its own."""
        if token_ids:
            _Rows(self._rows).tokens.ids[:count] = upload(token_ids, self._adapter.device)
        graph, hidden = self._graphs[self._padded_size(count)]
        graph.replay()
        return hidden[:count]

    def capture(self) -> None:
        """Record every size, and check each against the runner's eager steps. The pools must be unused."""
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        for size in reversed(self.sizes):  # the smaller ones reuse the largest's memory
            first, second = (self._trial_step(size, offset) for offset in (0, 1))
            self._run_eagerly(first)  # which also lets libraries compile, tune and allocate
            expected = self._run_eagerly(second)
            self.load(first)
            with waits_forbidden():  # a wait inside a capture would leave the device in an error state
                self._forward(size)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                self._graphs[size] = graph, self._forward(size)
            self._spoil_trial()
            self.load(first)
            self.replay(size)
            token_ids = second.tokens.ids.tolist()
            second.tokens.ids[:] = 0  # as in a step that is prepared before its tokens are chosen
            self.load(second)
            require_close(self.replay(size, token_ids), expected)

    def _padded_size(self, count: int) -> int:
        return self.sizes[bisect_left(self.sizes, count)]

    def _forward(self, size: int) -> Tensor:
        memory, rows = self._memory, _Rows(self._rows[:, :size])
        step = Step({}, token_extras=self._adapter.token_extras)
        batches: dict[object, PagedBatch] = {}
        for index, (spec, shape, kv_index) in memory.layout.attention.items():
            if (shape, spec.window) not in batches:
                batches[shape, spec.window] = self._batch(rows, shape, spec.window)
            step.attention[index] = LayerKv(spec, batches[shape, spec.window], kv_index)
        if memory.states:
            states = StateBatch(self._starts[:size, None].long(), rows.state_sources, rows.state_targets)
            step.recurrent = {index: LayerState(slots, [states]) for index, slots in memory.states.items()}
        return self._adapter.decode(rows.tokens.ids, rows.tokens.positions, None, {"step": step})

    def _batch(self, rows: _Rows[Tensor], shape: KvShape, window: int | None) -> PagedBatch:
        slots, lengths, pages = rows.tokens.slots, rows.lengths, self._pages
        if window:
            slots, lengths, pages = rows.window_slots, rows.window_lengths, self._window_pages
        kv, kernel, size = self._memory.kv[shape], self._memory.attention.kernel, len(slots)
        batch = PagedBatch(
            kv, kernel, slots, self._starts[: size + 1], lengths.int(), pages[:size], 1, window
        )
        return batch.without_window() if window else batch

    def _trial_step(self, size: int, offset: int) -> PackedStep:
        """Copies of one sequence's token at this offset. Its KV goes to page 0, its state to that slot."""
        tokens, lengths, pages = blank_tokens(size), np.full(size, offset + 1), np.zeros((size, 1), np.int32)
        tokens.ids[:] = 10 + offset
        tokens.positions[:] = tokens.slots[:] = offset
        move = StateMove(offset - 1 if offset else None, offset)
        return PackedStep(
            tokens=tokens,
            extras=np.zeros((0, size), np.int64),
            reach=np.zeros((2, size), np.int64),
            starts=np.arange(size + 1),
            lengths=lengths,
            pages=pages,
            max_queries=1,
            windows=WindowPlaces(tokens.slots, lengths, pages),
            state_moves=[move] * size if self._memory.states else [],
        )

    def _run_eagerly(self, packed: PackedStep) -> Tensor:
        tokens = PackedTokens(upload(packed.tokens.array, self._adapter.device))
        step = self._memory.step(packed, tokens)
        return self._adapter.decode(tokens.ids, tokens.positions, None, {"step": step})

    def _spoil_trial(self) -> None:
        """So that a graph which fails to write its keys or its state cannot pass on those left before it."""
        for kv in self._memory.kv.values():
            kv[:, :, 0] = torch.nan
        for states in self._memory.states.values():
            for slots in states.values():
                slots[:2] = torch.nan


def _load_pages(table: Tensor, pages: NDArray[np.int32], scratch_page: int) -> None:
    """Fill a static table. Pages past its width, which a row has for later drafts, are never read."""
    width = min(pages.shape[1], table.shape[1])
    padded = np.full((len(table), width), scratch_page, np.int32)
    padded[: len(pages)] = pages[:, :width]
    table[:, :width] = upload(padded, table.device)
