"""Puts a model on the fast paths that its device offers."""

from __future__ import annotations

from contextlib import ExitStack

from mmproc.errors import OptionError
from mmproc.generation.device import accelerate
from mmproc.generation.device.accelerate import AttentionPath
from mmproc.generation.device.cpu.install import install_cpu_paths
from mmproc.generation.device.layers import SWAPS, SWAPS_THAT_COPY, swap_layers
from mmproc.generation.device.quantization import is_quantized, quantize
from mmproc.generation.device.takeover import is_shared
from mmproc.generation.engine_options import EngineOptions
from mmproc.models import ModelAdapter


def install_fast_paths(
    adapter: ModelAdapter, options: EngineOptions, undo: ExitStack, may_change: bool
) -> tuple[AttentionPath, list[str]]:
    """The kernel for paged attention, and the names of the paths in use. `undo` puts the model back.

    `may_change` says that the caller holds the model, and may change its weights.
    """
    if is_shared(adapter) and (options.quantization or is_quantized(adapter.model)):
        raise OptionError("an engine with quantization='int8' cannot share its model; close the other engine")
    if options.quantization:
        quantize(adapter.model, undo)
    attention, names = accelerate.PORTABLE, list[str]()
    if options.accelerate and adapter.device.type == "cpu":
        attention, names = install_cpu_paths(adapter, undo)
    elif options.accelerate and adapter.device.type == "cuda":
        attention, names = _install_gpu_paths(adapter, undo, may_change)
    if attention is not accelerate.PORTABLE:
        names.append(f"{attention.name}_attention")
    return attention, names


def _install_gpu_paths(
    adapter: ModelAdapter, undo: ExitStack, may_change: bool
) -> tuple[AttentionPath, list[str]]:
    attention = accelerate.choose_attention(adapter)
    names = ["packed_vision"] if accelerate.pack_vision_attention(adapter, undo) else []
    kinds = [kind for kind in SWAPS if not (may_change and kind in SWAPS_THAT_COPY)]
    return attention, names + [kind for kind in kinds if swap_layers(adapter, kind, undo)]
