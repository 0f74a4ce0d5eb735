"""Lets a paged engine answer `DelegatedInputs`, which shards hold if they are older than the model's family.

Their media are transformers' arrays, and not items, so its `generate` answers them, as it did then.
"""

from __future__ import annotations

from collections.abc import Hashable
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

from mmproc.generation.device.cpu.forwards import fast_forward_of
from mmproc.generation.device.internals import restore_attention
from mmproc.generation.device.step import PATCH_ATTRIBUTE, last_tokens_only, paged_mixer
from mmproc.generation.engine_options import EngineOptions
from mmproc.generation.events import StepOutput
from mmproc.generation.fallback import TransformersBackend
from mmproc.generation.paged import PagedBackend
from mmproc.inputs import DelegatedInputs, ModelInputs
from mmproc.models import ModelAdapter
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig


@dataclass(eq=False)
class _DelegatedRequest:
    """Each has a back end of its own, over the weights that the model has when it is prepared."""

    id: Hashable
    backend: TransformersBackend
    call: Any
    wants_events: bool = False


class DelegatingBackend(PagedBackend):
    """Delegated requests run one at a time, and the paged ones wait for them."""

    def __init__(
        self,
        adapter: ModelAdapter,
        processor: MultiModalProcessor,
        options: EngineOptions,
        context_length: int,
        may_change: bool,
    ) -> None:
        super().__init__(adapter, processor, options, context_length, may_change)
        self._processor = processor
        # The runner has quantised the weights already.
        self._options = replace(options, max_step_tokens=None, vision_cache_bytes=None, quantization=None)
        self._delegated: list[_DelegatedRequest] = []

    def prepare(
        self, request_id: Hashable, inputs: ModelInputs, config: GenerationConfig, max_new_tokens: int
    ) -> Any:
        if not isinstance(inputs, DelegatedInputs):
            return super().prepare(request_id, inputs, config, max_new_tokens)
        model = _unpatched_copy(self.adapter)
        backend = TransformersBackend(model, self._processor, self._options, self.max_model_len)
        call = backend.prepare(request_id, inputs, config, max_new_tokens)
        return _DelegatedRequest(request_id, backend, call)

    def add(self, request: Any) -> None:
        if isinstance(request, _DelegatedRequest):
            request.call.wants_events = request.wants_events
            request.backend.add(request.call)
            self._delegated.append(request)
        else:
            super().add(request)

    def abort(self, request: Any) -> None:
        if isinstance(request, _DelegatedRequest):
            request.backend.close()
            self._delegated.remove(request)
        else:
            super().abort(request)

    def step(self) -> list[StepOutput]:
        if not self._delegated:
            return super().step()
        outputs = self._delegated[0].backend.step()
        if any(output.result for output in outputs):
            self.abort(self._delegated[0])
        return outputs

    def clear_caches(self) -> None:
        """Delegated requests have none, and must outlive the `reset` by which the others lose theirs."""
        delegated, self._delegated = self._delegated, []
        try:
            super().clear_caches()
        finally:
            self._delegated = delegated

    def reset(self) -> None:
        while self._delegated:
            self.abort(self._delegated[-1])
        super().reset()

    @property
    def wants_requests(self) -> bool:
        return not self._delegated[1:] and super().wants_requests


def _unpatched_copy(adapter: ModelAdapter) -> Any:
    """A model with the same tensors and none of the engine's changes, so that its own `generate` works."""
    model = adapter.model
    patched = {name: module for name, module in model.named_modules() if _has_our_forward(module)}
    left_out = [getattr(adapter.decoder, PATCH_ATTRIBUTE), *(module.forward for module in patched.values())]
    copies: dict[int, Any] = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    copies |= dict.fromkeys(map(id, left_out))
    copy = deepcopy(model, copies)
    for name in patched:
        del copy.get_submodule(name).forward
    restore_attention(copies)
    return copy


def _has_our_forward(module: Any) -> bool:
    function = getattr(vars(module).get("forward"), "func", None)
    return function in (paged_mixer, last_tokens_only) or fast_forward_of(module) is not None
