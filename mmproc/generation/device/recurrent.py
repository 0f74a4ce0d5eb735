"""Runs recurrent layers over packed sequences, each from its own slot of state.

These layers know nothing of packing. So they are called with ordinary batches of chunks of one length, and
transformers chooses their kernels as it always does: flash-linear-attention's on a GPU that has them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mmproc.generation.scheduling.plan import StateMove
from mmproc.inputs import Ints
from mmproc.models import upload


class StateCache:
    """As much of transformers' `Cache` as a recurrent layer calls, for that one layer and one batch."""

    def __init__(self, states: dict[str, Tensor]) -> None:
        self.states = states

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(f"conv {state_idx}")

    def update_conv_state(
        self, inputs: Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> Tensor:
        """The (batch, channels, tokens) inputs with those before them, of which the last few are kept."""
        earlier = self.get_conv_state(layer_idx, state_idx)
        if earlier is None:
            earlier = inputs.new_zeros(*inputs.shape[:2], conv_kernel_size)
        inputs = torch.cat([earlier, inputs], dim=2)
        self.states[f"conv {state_idx}"] = inputs[..., -conv_kernel_size:]
        return inputs

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.states.get(f"recurrent {state_idx}")

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        self.states[f"recurrent {state_idx}"] = state
        return state

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The scheduler counts the tokens."""

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def get_recurrent_states_to_keep(self, layer_idx: int) -> int:
        return 0


class StateBatch(NamedTuple):
    """B chunks of L tokens each, none of which reads a slot that another writes."""

    rows: Tensor
    """(B, L) indices among the step's tokens."""
    sources: Tensor
    """(B,) slots to read."""
    targets: Tensor
    """(B,) slots to write."""


def state_batches(
    starts: Ints, moves: list[StateMove], zero_slot: int, device: torch.device
) -> list[StateBatch]:
    """A step's chunks, batched by length, each after the one whose state it goes on from.

    So all the sequences that decode are one batch.
    """
    round_after: dict[int | None, int] = {}  # the first round in which a slot that the step writes is ready
    members = defaultdict(list)
    for (start, stop), (source, target) in zip(pairwise(starts.tolist()), moves, strict=True):
        round_ = round_after.get(source, 0)
        round_after[target] = round_ + 1
        members[round_, stop - start].append((start, zero_slot if source is None else source, target))
    batches = []
    for (_, length), chunks in sorted(members.items()):
        firsts, sources, targets = np.array(chunks).T
        rows = firsts[:, None] + np.arange(length)
        batches.append(StateBatch(*(upload(values, device) for values in (rows, sources, targets))))
    return batches


class LayerState(NamedTuple):
    """One recurrent layer's part of a step."""

    slots: dict[str, Tensor]
    """Each of the layer's states, as (slots, ...)."""
    batches: list[StateBatch]

    def mix(self, forward: Callable[..., Any], hidden: Tensor) -> Tensor:
        """The layer's output for (1, T, hidden) packed tokens."""
        output = torch.empty_like(hidden)
        for rows, sources, targets in self.batches:
            cache = StateCache({name: slots.index_select(0, sources) for name, slots in self.slots.items()})
            output[0, rows] = forward(hidden[0, rows], cache)
            for name, slots in self.slots.items():
                slots.index_copy_(0, targets, cache.states[name])
        return output
