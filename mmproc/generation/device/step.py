"""Patches transformers' decoder, so that its layers find their state in the engine's memory in each step."""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from mmproc.generation.device.attention import PagedBatch
from mmproc.generation.device.internals import replace_attention
from mmproc.generation.device.recurrent import LayerState
from mmproc.models import AttentionLayer, CannotPageError, ModelAdapter, RecurrentLayer
from mmproc.models.specs import stateless_tail

# What a decoder hands on to its attention function, though it has no bearing on the result.
_HARMLESS_KEYWORDS = {
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
}
_NEUTRAL_VALUES = {"dropout": 0.0, "is_causal": True}


class LayerKv(NamedTuple):
    """One attention layer's part of a step."""

    spec: AttentionLayer
    batch: PagedBatch
    kv_index: int
    """Where its keys and values are in `batch.kv`."""


@dataclass
class Step:
    """Where each layer finds its state in one pass of the decoder. It reaches them as the keyword `step`."""

    attention: dict[int, LayerKv]
    recurrent: dict[int, LayerState] = field(default_factory=dict)
    token_extras: Collection[str] = ()
    """Keywords that are meant for other parts of a layer."""
    last_rows: Tensor | None = None
    """Each chunk's last token, if the final layers compute only those."""
    layers_run: set[int] = field(default_factory=set)


def paged_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float,
    step: Step,
    **keywords: Any,
) -> tuple[Tensor, None]:
    """transformers' attention interface: rotated (1, heads, T, size) in, (1, T, heads, size) out."""
    spec, batch, kv_index = step.attention[module.layer_idx]
    _refuse_unimplemented({"attention_mask": attention_mask, **keywords}, spec, step.token_extras)
    step.layers_run.add(module.layer_idx)
    keys, values = batch.kv[kv_index]
    if spec.shares_with is None:
        keys.flatten(0, 1).index_copy_(0, batch.slots, key[0].transpose(0, 1))
        values.flatten(0, 1).index_copy_(0, batch.slots, value[0].transpose(0, 1))
    return batch.kernel(query[0].transpose(0, 1), keys, values, batch, scaling)[None], None


def paged_mixer(forward: Callable[..., Any], index: int, hidden_states: Tensor, **keywords: Any) -> Any:
    """Stands in for the `forward` of layer `index`'s recurrent mixer."""
    step: Step = keywords["step"]
    step.layers_run.add(index)
    return step.recurrent[index].mix(forward, hidden_states)


def last_tokens_only(forward: Callable[..., Any], hidden: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Stands in for the `forward` of one of the decoder's final layers that keep no KV of their own.

    Nothing that such a layer computes for a token is read again, except for the next token's logits.
    """
    rows = keywords["step"].last_rows
    if rows is None:
        return forward(hidden, *arguments, **keywords)

    def picked(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(picked, value))
        is_by_token = isinstance(value, Tensor) and value.shape[:2] == hidden.shape[:2]
        return value[:, rows] if is_by_token else value

    keywords = {name: picked(value) for name, value in keywords.items()}
    hidden[:, rows] = forward(picked(hidden), *picked(arguments), **keywords)
    return hidden


def _refuse_unimplemented(keywords: dict[str, Any], spec: AttentionLayer, extras: Collection[str]) -> None:
    """A keyword that was passed over would give wrong answers in silence."""
    for name, value in keywords.items():
        if name in _HARMLESS_KEYWORDS or name in extras:
            continue
        if name == "sliding_window":
            is_served = value == spec.window
        elif name in _NEUTRAL_VALUES:
            is_served = value in (None, _NEUTRAL_VALUES[name])
        else:
            is_served = value is None or value is False
        if not is_served:
            shown = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise CannotPageError(
                f"the model gives its attention {name}={shown}, which paged attention lacks"
            )


PATCH_ATTRIBUTE = "mmproc_patch"


class _DecoderPatch:
    """The changes to one decoder. It is kept on the decoder, since several engines may share that."""

    def __init__(self, adapter: ModelAdapter) -> None:
        self.engines = 0
        self._undo = ExitStack()
        for module in adapter.modules_in_training:
            self._undo.callback(setattr, module, "training", True)
        for index, spec in enumerate(adapter.layer_specs):
            if isinstance(spec, RecurrentLayer):
                self._set(spec.mixer, "forward", partial(paged_mixer, spec.mixer.forward, index))
        for index in stateless_tail(adapter.layer_specs):
            layer = adapter.decoder.layers[index]
            self._set(layer, "forward", partial(last_tokens_only, layer.forward))
        replace_attention(adapter.decoder.config, "mmproc_paged", paged_attention, self._undo)
        self._set(adapter.decoder, PATCH_ATTRIBUTE, self)

    def release(self) -> None:
        self.engines -= 1
        if not self.engines:
            self._undo.close()

    def _set(self, module: object, name: str, value: object) -> None:
        if name in vars(module):
            self._undo.callback(setattr, module, name, vars(module)[name])
        else:
            self._undo.callback(delattr, module, name)
        setattr(module, name, value)


def patch_decoder(adapter: ModelAdapter, undo: ExitStack) -> None:
    """Have the decoder's layers take their state from the keyword `step`, until `undo` is closed."""
    patch = getattr(adapter.decoder, PATCH_ATTRIBUTE, None) or _DecoderPatch(adapter)
    patch.engines += 1
    undo.callback(patch.release)


def is_shared(adapter: ModelAdapter) -> bool:
    """Whether more than one open engine runs this model."""
    patch: _DecoderPatch = getattr(adapter.decoder, PATCH_ATTRIBUTE)
    return patch.engines > 1
