"""Loads a checkpoint's weights, and picks the back end that runs them."""

from __future__ import annotations

import logging
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

import mmproc.models  # noqa: F401 (first, since it names the extra if torch is missing)
from mmproc.checkpoint.files import ADAPTER_CONFIG, Checkpoint
from mmproc.errors import GenerationError
from mmproc.generation.backend import ModelBackend
from mmproc.generation.device.devices import is_out_of_memory, pick_device, pick_dtype
from mmproc.generation.device.quantization import free_float_weights, quantize, unpack_weights
from mmproc.generation.engine_options import EngineOptions
from mmproc.generation.peft_merge import attach_adapter, merge_adapter
from mmproc.generation.picture_adapter import ADAPTER_NAME, picture_adapter
from mmproc.models import CannotPageError, ModelAdapter, ModelRegistry
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.room import context_limit
from mmproc.registry import family_name

if TYPE_CHECKING:
    import torch

_CONTEXT_IF_UNKNOWN = 32_768
_loaded_here: WeakSet[Any] = WeakSet()  # no caller holds these models, so their weights need no watching
_log = logging.getLogger("mmproc")


def load_model(
    checkpoint: Checkpoint,
    device: str | torch.device | None,
    dtype: str | torch.dtype | None,
    quantization: str | None = None,
) -> Any:
    """transformers' model on the device. None picks the device, or the type, that suits this machine."""
    target = pick_device(device)
    model = _loader(checkpoint).load(checkpoint, pick_dtype(dtype, target))
    if checkpoint.adapter:
        model = merge_adapter(model, checkpoint.adapter)
    elif not quantization and find_spec("peft"):
        adapter = picture_adapter(checkpoint)
        if adapter and adapter.has(ADAPTER_CONFIG):  # if it is missing, the back end refuses pictures
            attach_adapter(model, adapter, ADAPTER_NAME)
    if quantization:
        quantize(model, ExitStack())
        free_float_weights(model)
    _loaded_here.add(model)
    try:
        return model.to(target)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise GenerationError(f"the weights of {checkpoint.name} do not fit on {target}") from None


def open_backend(model: Any, processor: MultiModalProcessor, options: EngineOptions) -> ModelBackend[Any]:
    """The paged back end if it can serve the loaded model, and else transformers' `generate`."""
    from mmproc.generation.delegated import DelegatingBackend  # these two import much of transformers
    from mmproc.generation.fallback import TransformersBackend

    context = context_limit(options.max_model_len, processor.context_length) or _CONTEXT_IF_UNKNOWN
    unpack_weights(model)
    if processor.is_native:  # otherwise the processor has already warned that this model is slower
        try:
            adapter = _adapter(processor.checkpoint, model)
            return DelegatingBackend(
                adapter, processor, options, context, may_change=model not in _loaded_here
            )
        except CannotPageError as reason:
            _log.warning("%s, so transformers' generate answers, one request at a time", reason)
    model = getattr(model, "thinker", model)  # a whole Qwen Omni would go on to speak its answer
    return TransformersBackend(model, processor, options, context)


def _adapter(checkpoint: Checkpoint, model: Any) -> ModelAdapter:
    family = family_name(checkpoint)
    if family not in ModelRegistry:
        raise CannotPageError(f"mmproc has no model adapter for {family}")
    return ModelRegistry.get(family)(model)


def _loader(checkpoint: Checkpoint) -> type[ModelAdapter]:
    """The class whose `load` reads the weights. The base class's reads any of transformers' models."""
    family = family_name(checkpoint)
    return ModelRegistry.get(family) if family in ModelRegistry else ModelAdapter
