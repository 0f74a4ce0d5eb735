"""Notices when the caller changes a model that an engine runs: its weights, its modules or its adapters."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mmproc.generation.device.internals import children_of, versions_of, weights_of

_SAMPLES = 61  # values read from each tensor


class WeightWatch:
    """A record of a model as it is now, to compare with later. Make a new one after a change."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = list(model.modules())
        self._children = [children_of(module) for module in self._modules]
        self._known_children = [dict(children) for children in self._children]
        self._weights = [entry for module in self._modules for entry in weights_of(module)]
        self._adapter_layers = [module for module in self._modules if is_adapter_layer(module)]
        self._known_layout = self._layout()

        tensors = [table[name] for table, name in self._weights]
        self._counted = [tensor for tensor in tensors if not tensor.is_inference()]
        self._known_versions = versions_of(self._counted)
        # Views, which also keep a replaced tensor's address from being used again.
        self._samples: dict[Any, list[Tensor]] = defaultdict(list)
        for tensor in tensors:
            if type(tensor) in (Tensor, nn.Parameter) and tensor.is_contiguous() and not tensor.is_meta:
                stride = tensor.numel() // _SAMPLES | 1
                self._samples[tensor.device, tensor.dtype].append(tensor.detach().view(-1)[::stride])
        self._known_values = self._values()

    def has_new_layout(self) -> bool:
        """Whether a module or a tensor was replaced, or an adapter was switched, scaled or merged."""
        return self._children != self._known_children or self._layout() != self._known_layout

    def has_changed(self, compare_values: bool) -> bool:
        """torch counts a tensor's in-entry changes, but not those made through `.data` or by a fused
        optimiser. `compare_values` finds these too, from a sample of each tensor, and waits for the device.
        """
        if self.has_new_layout() or versions_of(self._counted) != self._known_versions:
            return True
        return compare_values and not all(map(torch.equal, self._values(), self._known_values))

    @contextmanager
    def in_eval_mode(self) -> Iterator[None]:
        """A caller who trains between steps has turned dropout on, and gets it back."""
        training = [module for module in self._modules if module.training]
        for module in training:
            module.training = False
        try:
            yield
        finally:
            for module in training:
                module.training = True

    def _layout(self) -> list[Any]:
        tensors = [table.get(name) for table, name in self._weights]
        addresses = [None if tensor is None else tensor.data_ptr() for tensor in tensors]
        return [addresses, *map(_adapter_state, self._adapter_layers)]

    def _values(self) -> list[Tensor]:
        """As bytes, since a NaN differs from itself."""
        return [torch.cat(samples).view(torch.uint8) for samples in self._samples.values()]


def is_adapter_layer(module: nn.Module) -> bool:
    """Whether PEFT has put this module in the model."""
    return isinstance(getattr(type(module), "disable_adapters", None), property)  # in a model, it is a method


def _adapter_state(layer: Any) -> tuple[Any, ...]:
    merged, scaling = (vars(layer).get(name) for name in ("merged_adapters", "scaling"))
    return layer.disable_adapters, tuple(layer.active_adapters), repr(merged), repr(scaling)
