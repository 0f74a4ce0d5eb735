"""The tensors that hold the state of the decoder's layers: their sizes, and each layer's view in a step."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmproc.generation.device.attention import PagedBatch, portable_kernel
from mmproc.generation.device.packing import PackedStep, PackedTokens
from mmproc.generation.device.recurrent import LayerState, StateCache, state_batches
from mmproc.generation.device.startup_checks import AttentionPath
from mmproc.generation.device.step import LayerKv, Step
from mmproc.generation.scheduling.capacity import Capacity, states_needed, window_pages_needed
from mmproc.generation.scheduling.plan import StepPlan
from mmproc.models import AttentionLayer, CannotPageError, ModelAdapter, RecurrentLayer, upload
from mmproc.models.specs import stateless_tail


class KvShape(NamedTuple):
    """Layers that agree in these keep their KV in one tensor."""

    kv_heads: int
    head_size: int
    is_windowed: bool = False


class MemoryLayout:
    """What a model's layers need for each token and each sequence."""

    def __init__(self, adapter: ModelAdapter) -> None:
        self.layer_counts = Counter[KvShape]()
        self.attention: dict[int, tuple[AttentionLayer, KvShape, int]] = {}  # with its index in that tensor
        self.states: dict[int, dict[str, Tensor]] = {}  # one sequence's, as a pattern
        for index, spec in enumerate(adapter.layer_specs):
            if isinstance(spec, RecurrentLayer):
                self.states[index] = _sample_states(adapter, spec)
            elif spec.shares_with is not None:
                self.attention[index] = (spec, *self.attention[spec.shares_with][1:])
            else:
                shape = KvShape(spec.kv_heads, spec.head_size, spec.window is not None)
                self.attention[index] = (spec, shape, self.layer_counts[shape])
                self.layer_counts[shape] += 1
        self.window = max(
            (spec.window for spec, _, _ in self.attention.values() if spec.window), default=None
        )
        self.tail = stateless_tail(adapter.layer_specs)
        self._itemsize = adapter.dtype.itemsize

    def bytes_per_token(self, is_windowed: bool) -> int:
        shapes = [(shape, n) for shape, n in self.layer_counts.items() if shape.is_windowed == is_windowed]
        return sum(2 * count * shape.kv_heads * shape.head_size * self._itemsize for shape, count in shapes)

    @property
    def bytes_per_state(self) -> int:
        return sum(state.nbytes for states in self.states.values() for state in states.values())


def _sample_states(adapter: ModelAdapter, layer: RecurrentLayer) -> dict[str, Tensor]:
    """The states that a layer leaves after one token. Only their shapes and types matter."""
    cache = StateCache({})
    hidden = torch.zeros(1, 1, adapter.decoder.config.hidden_size, dtype=adapter.dtype, device=adapter.device)
    try:
        type(layer.mixer).forward(layer.mixer, hidden, cache)
    except (AttributeError, TypeError) as error:
        raise CannotPageError(
            f"{type(layer.mixer).__name__} keeps its state in a way that the engine does not know ({error}); "
            "it is tested with transformers 5.27"
        ) from error
    return {name: state[0] for name, state in cache.states.items()}


class DecoderMemory:
    """Pages of keys and values, and slots of recurrent state.

    The last page or slot of each pool is never given out, and is for padding to write to. The slot before it
    holds zeros, for a new sequence to read.
    """

    def __init__(
        self, adapter: ModelAdapter, layout: MemoryLayout, capacity: Capacity, attention: AttentionPath
    ) -> None:
        self.layout, self.capacity, self.attention = layout, capacity, attention
        self._adapter = adapter
        self.kv: dict[KvShape, Tensor] = {}
        """Each is (layers, 2, pages, page size, KV heads, head size)."""
        for shape, layers in layout.layer_counts.items():
            pages = capacity.num_window_pages if shape.is_windowed else capacity.num_pages
            size = (layers, 2, pages + 1, capacity.page_size, shape.kv_heads, shape.head_size)
            self.kv[shape] = torch.empty(size, dtype=adapter.dtype, device=adapter.device)
        self.states = {
            index: {name: self._slots(state) for name, state in states.items()}
            for index, states in layout.states.items()
        }

    def _slots(self, state: Tensor) -> Tensor:
        slots = state.new_empty(self.capacity.num_states + 2, *state.shape)
        slots[-2] = 0
        return slots

    def free(self) -> None:
        self.kv.clear()
        self.states.clear()

    def copy_pages(self, plan: StepPlan) -> None:
        for shape, kv in self.kv.items():
            if copies := plan.window_copies if shape.is_windowed else plan.copies:
                sources, targets = upload(copies, kv.device).T
                kv[:, :, targets] = kv[:, :, sources]

    def step(self, packed: PackedStep, tokens: PackedTokens[Tensor]) -> Step:
        """Every layer's part of a step. `tokens` are `packed.tokens` on the device."""
        layout, device = self.layout, self._adapter.device
        step = Step({}, token_extras=self._adapter.token_extras)
        skips_tokens = bool(layout.tail) and packed.max_queries > 1 and not packed.needs_all_tokens
        if skips_tokens:
            step.last_rows = upload(packed.starts[1:] - 1, device)
        batches: dict[object, PagedBatch] = {}  # layers of one kind share a batch, and what it works out
        for index, (spec, shape, kv_index) in layout.attention.items():
            last_only = skips_tokens and index in layout.tail
            kind = shape, spec.window, spec.two_way, last_only
            if kind not in batches:
                batches[kind] = self._batch(
                    spec, shape, packed.last_tokens() if last_only else packed, tokens
                )
            step.attention[index] = LayerKv(spec, batches[kind], kv_index)
        if self.states:
            rounds = state_batches(packed.starts, packed.state_moves, self.capacity.num_states, device)
            step.recurrent = {index: LayerState(slots, rounds) for index, slots in self.states.items()}
        return step

    def _batch(
        self, spec: AttentionLayer, shape: KvShape, packed: PackedStep, tokens: PackedTokens[Tensor]
    ) -> PagedBatch:
        device = self._adapter.device
        slots, lengths, pages = tokens.slots, packed.lengths, packed.pages
        window = reach = None
        if spec.window and packed.windows:
            window_slots, lengths, pages = packed.windows
            slots = upload(window_slots, device)
            window = spec.window if lengths.max() > spec.window else None
        if spec.two_way and packed.reach.any():
            behind, ahead = packed.reach
            reach = upload([behind if spec.two_way == "whole" else np.zeros_like(behind), ahead], device)
        is_fast = self.attention.serves(spec) and reach is None and (not window or packed.max_queries == 1)
        batch = PagedBatch(
            kv=self.kv[shape],
            kernel=self.attention.kernel if is_fast else portable_kernel,
            slots=slots,
            starts=upload(packed.starts, device, "int32"),
            lengths=upload(lengths, device, "int32"),
            pages=upload(pages, device),
            max_queries=packed.max_queries,
            window=window,
            reach=reach,
            on_host=(packed.starts, lengths),
        )
        return batch.without_window() if is_fast and window else batch


_WIDEST_REQUEST = 16  # a request with this many sequences is served however small `max_num_seqs` is
_LONGEST_SPAN = 2048  # a two-way span is computed whole, however small the steps are
_STATE_SHARE = 0.5
_WINDOW_SHARE = 0.75


class DeviceDefaults(NamedTuple):
    """The sizes for options that are left unset."""

    max_seqs: int
    max_step_tokens: int
    kv_share: float
    """Of the free memory. The rest is for activations, and on the host for the user's other work."""
    max_kv_tokens: int
    """Or one whole context, if that is longer."""
    max_vision_bytes: int


GPU_DEFAULTS = DeviceDefaults(
    max_seqs=256, max_step_tokens=8192, kv_share=0.6, max_kv_tokens=2**22, max_vision_bytes=2 * 2**30
)
CPU_DEFAULTS = DeviceDefaults(
    max_seqs=32, max_step_tokens=2048, kv_share=0.3, max_kv_tokens=2**15, max_vision_bytes=256 * 2**20
)


class PoolSizer(NamedTuple):
    """Shares a number of bytes between a model's pools.

    Recurrent and windowed layers get no more than `max_seqs` sequences can use, whatever their length.
    """

    layout: MemoryLayout
    page_size: int
    max_seqs: int
    max_step_tokens: int
    budget: int

    def exactly(self, tokens: int) -> Capacity:
        """Pools for this many tokens, whatever the budget."""
        pages = -(-tokens // self.page_size)
        return Capacity(self.page_size, pages, self.layout.window, self._window_pages(pages), self._states())

    def at_most(self, tokens: int) -> Capacity:
        """Pools for as many of these tokens as the budget allows."""
        full, windowed = (self.layout.bytes_per_token(kind) * self.page_size for kind in (False, True))
        budget = max(self.budget - self._states() * self.layout.bytes_per_state, 0)
        pages = -(-tokens // self.page_size)
        window_pages = self._window_pages(pages)
        if pages * full + window_pages * windowed > budget:
            alike = budget // (full + windowed)  # as many pages in one pool as in the other
            if windowed:
                window_pages = min(window_pages, max(int(budget * _WINDOW_SHARE) // windowed, 1), alike)
            pages = min(pages, (budget - window_pages * windowed) // full) if full else pages
        return Capacity(self.page_size, pages, self.layout.window, window_pages, self._states())

    def _window_pages(self, pages: int) -> int:
        if self.layout.window is None:
            return 0
        width, step_tokens = max(self.max_seqs, _WIDEST_REQUEST), self.max_step_tokens + _LONGEST_SPAN
        return min(pages, window_pages_needed(width, self.layout.window, step_tokens, self.page_size))

    def _states(self) -> int:
        if not self.layout.states:
            return 0
        affordable = int(self.budget * _STATE_SHARE) // self.layout.bytes_per_state
        return max(min(states_needed(max(self.max_seqs, _WIDEST_REQUEST)), affordable), states_needed(1))
