"""Runs each decoder layer of a decode step in one call to C, where transformers makes some sixty to torch.

A layer is fused if it has the parts of `Layer` under names that are known here, and if the kernel then gives
the layer's own queries, keys, values and output. Any other layer runs as it is, on the smaller fast paths.

If all the layers are fused, the whole decoder is one call. Each layer's weights push the interpreter out of
the CPU's caches, so the Python between two layers takes several times as long as it would on its own.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from mmproc.generation.device.attention import Kernel, PagedBatch, portable_kernel
from mmproc.generation.device.cpu.forwards import FastForward, fast_forward_of, is_stock
from mmproc.generation.device.cpu.kernels import FLOAT_TYPES, Kernels, Layer, Pairing
from mmproc.generation.device.cpu.pointwise import recognise_activation, recognise_norm
from mmproc.generation.device.cpu.products import FEW_ROWS, Weights
from mmproc.generation.device.internals import children_of, hooks_of, tensors_of
from mmproc.generation.device.startup_checks import is_close, random_tensor
from mmproc.generation.device.step import LayerKv, Step
from mmproc.models import AttentionLayer, ModelAdapter

_TRIAL_TOKENS = 3
_FAR_POSITION = 1 << 20  # some layers scale their queries, but only late in a long context


def _trial_pool(adapter: ModelAdapter, spec: AttentionLayer, layers: int) -> Tensor:
    """Random keys and values: a page of four tokens for each sequence."""
    return random_tensor(adapter, layers, 2, _TRIAL_TOKENS, 4, spec.kv_heads, spec.head_size)


def _trial_batch(pool: Tensor, kernel: Kernel) -> PagedBatch:
    """A decode step over a copy of the pool, whose new tokens are the last of each page."""
    starts = torch.arange(_TRIAL_TOKENS + 1, dtype=torch.int32)
    slots, lengths, pages = starts[1:].long() * 4 - 1, torch.full_like(starts[1:], 4), starts[:-1, None]
    return PagedBatch(pool.clone(), kernel, slots, starts, lengths, pages, 1)


class _LayerTrial:
    """What a layer computed for three sequences of one new token each."""

    scale: float
    """Of the attention scores."""
    _queries: Tensor
    _output: Tensor

    @classmethod
    def run(cls, adapter: ModelAdapter, module: Any, spec: AttentionLayer) -> _LayerTrial | None:
        """None if the layer cannot be called in the usual way."""
        trial = cls(adapter, module, spec)
        try:
            trial._output = type(module).forward(
                module,
                trial._hidden.clone(),
                attention_mask=None,
                position_embeddings=trial._rotation,
                position_ids=torch.full((1, _TRIAL_TOKENS), _FAR_POSITION),
                step=Step({module.self_attn.layer_idx: LayerKv(spec, trial._theirs, 0)}),
            )
        except (TypeError, ValueError, IndexError, RuntimeError):  # other arguments, or in other shapes
            return None
        return trial if isinstance(trial._output, Tensor) else None

    def __init__(self, adapter: ModelAdapter, module: Any, spec: AttentionLayer) -> None:
        rope = getattr(adapter.decoder.config, "rope_parameters", None) or {}
        self.rotated_size = min(int(spec.head_size * rope.get("partial_rotary_factor", 1)), spec.head_size)
        """How much of a head RoPE turns."""
        # Small, so that the output shows what the layer adds to it.
        self._hidden = random_tensor(adapter, 1, _TRIAL_TOKENS, module.self_attn.q_proj.in_features) / 256
        angles = random_tensor(adapter, 1, _TRIAL_TOKENS, self.rotated_size) * 2
        self._rotation = angles.cos(), angles.sin()
        self._pool = _trial_pool(adapter, spec, 1)
        self._theirs = _trial_batch(self._pool, self._attend)

    def is_matched_by(self, kernels: Kernels, parts: Layer) -> bool:
        """Queries and keys are compared too, since a small model's attention hardly depends on them."""
        batch, queries = (
            _trial_batch(self._pool, self._attend),
            torch.empty(_TRIAL_TOKENS, parts.query.outputs),
        )
        output = kernels.decoder_layers((Layer * 1)(parts), self._hidden, self._rotation, batch, 0, queries)
        pairs = [
            (queries.to(output.dtype), self._queries.flatten(1)),
            (batch.kv.flatten(-2), self._theirs.kv.flatten(-2)),
            (output, self._output),
        ]
        return all(ours.shape == theirs.shape and is_close(ours, theirs) for ours, theirs in pairs)

    def _attend(self, query: Tensor, keys: Tensor, values: Tensor, step: PagedBatch, scale: float) -> Tensor:
        self._queries, self.scale = query, scale
        return portable_kernel(query, keys, values, step, scale)


# Each form names a layer's norms, and says which of `Layer`'s each one is.
_FORMS = (
    {"input_layernorm": "before_attention", "post_attention_layernorm": "before_mlp"},
    {
        "input_layernorm": "before_attention",
        "post_attention_layernorm": "after_attention",
        "pre_feedforward_layernorm": "before_mlp",
        "post_feedforward_layernorm": "after_mlp",
    },
    {
        "input_layernorm": "before_attention",
        "post_self_attn_layernorm": "after_attention",
        "post_attention_layernorm": "before_mlp",
        "post_mlp_layernorm": "after_mlp",
    },
)
_HEAD_NORMS = {"q_norm": "query_norm", "k_norm": "key_norm"}
_PROJECTIONS = {"q_proj": "query", "k_proj": "key", "v_proj": "value", "o_proj": "output"}


class FusedLayer:
    """The fast `forward` of one layer. It serves steps of a few tokens with plain causal attention."""

    def __init__(self, kernels: Kernels, module: Any, parts: Layer, rotated_size: int) -> None:
        self.parts = parts
        self._kernels, self._alone, self._rotated_size = kernels, (Layer * 1)(parts), rotated_size
        self._index: int = module.self_attn.layer_idx
        self._names = list(inspect.signature(type(module).forward).parameters)[2:]  # past self and the input
        query = Weights.of(module.self_attn.q_proj)
        assert query is not None
        self._dtype = query.dtype
        # `parts` points into these. If the caller adds an adapter or replaces a weight, it is out of date.
        self._children = [children_of(each) for each in (module, module.self_attn, module.mlp)]
        self._known_children = [dict(children) for children in self._children]
        self._tensors = [table for each in module.modules() for table in tensors_of(each) if table]
        self._known_addresses = self._addresses()
        self._hooks = [table for each in module.modules() for table in hooks_of(each)]

    def __call__(self, hidden: Tensor, *arguments: Any, **keywords: Any) -> Tensor | None:
        keywords.update(zip(self._names, arguments, strict=False))
        step: Any = keywords.get("step")
        rotation: Any = keywords.get("position_embeddings")
        if step is None or keywords.get("attention_mask") is not None:
            return None
        _, batch, kv_index = step.attention[self._index]
        if not (self.serves(hidden, batch) and self.serves_rotation(hidden, rotation) and self.is_current()):
            return None
        step.layers_run.add(self._index)
        return self._kernels.decoder_layers(self._alone, hidden, rotation, batch, kv_index)

    def serves(self, hidden: Tensor, batch: PagedBatch) -> bool:
        tokens = len(batch.slots)
        is_plain = batch.window is None and batch.reach is None and tokens <= FEW_ROWS
        has_type = hidden.dtype == self._dtype and batch.kv.dtype == self._dtype
        return is_plain and has_type and hidden.shape == (1, tokens, self.parts.query.inputs)

    def serves_rotation(self, hidden: Tensor, rotation: Any) -> bool:
        """Whether RoPE's tables are of the kind that the layer was checked with."""
        if not isinstance(rotation, tuple):
            return False
        cos, sin = rotation
        has_shape = cos.shape == sin.shape == (1, hidden.shape[1], self._rotated_size)
        return has_shape and cos.dtype == sin.dtype and cos.dtype in FLOAT_TYPES

    def is_current(self) -> bool:
        """Whether the layer is as it was when it was fused, and has no hook that the kernel would skip."""
        if any(self._hooks):
            return False
        return self._addresses() == self._known_addresses and self._children == self._known_children

    def _addresses(self) -> list[int]:
        return [each.data_ptr() for table in self._tensors for each in table.values() if each is not None]


def fused_layers(adapter: ModelAdapter, kernels: Kernels) -> dict[nn.Module, FastForward]:
    """For each of the decoder's layers that the kernel can stand in for."""
    forwards: dict[nn.Module, FastForward] = {}
    for module, spec in zip(getattr(adapter.decoder, "layers", ()), adapter.layer_specs, strict=False):
        if not isinstance(spec, AttentionLayer) or spec.shares_with is not None:
            continue
        parts = _parts(module, spec, kernels, adapter.dtype)
        trial = parts and _LayerTrial.run(adapter, module, spec)
        if not parts or not trial:
            continue
        parts.scale = trial.scale
        for pairing in Pairing:
            parts.pairing = pairing
            if trial.is_matched_by(kernels, parts):
                forwards[module] = FusedLayer(kernels, module, parts, trial.rotated_size)
                break
    return forwards


def _parts(module: Any, spec: AttentionLayer, kernels: Kernels, dtype: torch.dtype) -> Layer | None:
    """The layer's weights, if it is made of known parts whose sizes fit together."""
    names = {name for name, _ in module.named_children()}
    form = next((form for form in _FORMS if names == {"self_attn", "mlp", *form}), None)
    if form is None or not all(map(is_stock, module.modules())):
        return None
    attention, mlp = module.self_attn, module.mlp
    linears = {part: Weights.of(getattr(attention, name, None)) for name, part in _PROJECTIONS.items()}
    linears |= _mlp_weights(mlp)
    activation = recognise_activation(getattr(mlp, "act_fn", getattr(mlp, "activation_fn", None)), kernels)
    if activation is None:
        return None

    parts = Layer(activation=activation)
    for part, weights in linears.items():
        if weights is None or weights.dtype != dtype:
            return None
        setattr(parts, part, weights.pointers())
    norms = [(getattr(module, name), part, parts.query.inputs) for name, part in form.items()]
    norms += [
        (getattr(attention, name), part, spec.head_size)
        for name, part in _HEAD_NORMS.items()
        if hasattr(attention, name)
    ]
    for norm_module, part, size in norms:
        norm = recognise_norm(norm_module, kernels)
        if norm is None or len(norm_module.weight) != size:
            return None
        setattr(parts, part, norm.pointers())
    return parts if _sizes_fit(parts, spec) else None


def _mlp_weights(mlp: nn.Module) -> dict[str, Weights | None]:
    weights = {part: Weights.of(getattr(mlp, f"{part}_proj", None)) for part in ("gate", "up", "down")}
    if both := Weights.of(getattr(mlp, "gate_up_proj", None)):
        half = len(both.matrix) // 2
        weights |= {"gate": both.rows(0, half), "up": both.rows(half, 2 * half)}
    return weights


def _sizes_fit(parts: Layer, spec: AttentionLayer) -> bool:
    hidden, queries, inner = parts.query.inputs, parts.query.outputs, parts.up.outputs
    kv = spec.kv_heads * spec.head_size
    linears = parts.key, parts.value, parts.output, parts.gate, parts.up, parts.down
    expected = [
        (hidden, kv),
        (hidden, kv),
        (queries, hidden),
        (hidden, inner),
        (hidden, inner),
        (inner, hidden),
    ]
    return queries % kv == 0 and [(linear.inputs, linear.outputs) for linear in linears] == expected


_PLAIN_KEYWORDS = {"inputs_embeds", "position_ids", "use_cache", "step"}


class _FusedDecoder:
    """The fast `forward` of a decoder that is RoPE's tables, fused layers of one kind, and a norm."""

    def __init__(self, kernels: Kernels, decoder: Any, layers: list[FusedLayer]) -> None:
        from transformers.modeling_outputs import BaseModelOutputWithPast

        self._kernels, self._decoder, self._layers = kernels, decoder, layers
        self._parts = (Layer * len(layers))(*(layer.parts for layer in layers))
        self._modules = children_of(decoder.layers)
        self._known_modules = dict(self._modules)
        self._output_type = BaseModelOutputWithPast

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if arguments or keywords.keys() != _PLAIN_KEYWORDS or self._modules != self._known_modules:
            return None
        hidden, step = keywords["inputs_embeds"], keywords["step"]
        _, batch, kv_index = step.attention[0]
        if not self._layers[0].serves(hidden, batch) or not all(layer.is_current() for layer in self._layers):
            return None
        rotation = self._decoder.rotary_emb(hidden, keywords["position_ids"])
        if not self._layers[0].serves_rotation(hidden, rotation):
            return None
        step.layers_run.update(step.attention)
        hidden = self._kernels.decoder_layers(self._parts, hidden, rotation, batch, kv_index)
        return self._output_type(last_hidden_state=self._decoder.norm(hidden))


def fused_decoder(adapter: ModelAdapter, kernels: Kernels) -> dict[nn.Module, FastForward]:
    """For the decoder, if it gives the same bits as transformers' loop over the fused layers."""
    decoder, specs = adapter.decoder, set(adapter.layer_specs)
    forwards = [fast_forward_of(module) for module in getattr(decoder, "layers", ())]
    layers = [forward for forward in forwards if isinstance(forward, FusedLayer)]
    spec = specs.pop()
    if (
        specs
        or len(layers) != adapter.num_layers
        or not isinstance(spec, AttentionLayer)
        or not is_stock(decoder)
    ):
        return {}

    pool = _trial_pool(adapter, spec, len(layers))
    hidden = random_tensor(adapter, 1, _TRIAL_TOKENS, layers[0].parts.query.inputs)
    positions = adapter.position_ids(torch.arange(3 * _TRIAL_TOKENS).view(3, -1))

    def run(forward: Any) -> Tensor | None:
        batch = _trial_batch(pool, portable_kernel)
        step = Step({index: LayerKv(spec, batch, index) for index in range(len(layers))})
        output = forward(inputs_embeds=hidden.clone(), position_ids=positions, use_cache=False, step=step)
        return None if output is None else output.last_hidden_state

    fused = _FusedDecoder(kernels, decoder, layers)
    try:
        ours, theirs = run(fused), run(decoder.forward)
    except (AttributeError, TypeError):  # its RoPE or its last norm has another name, or other arguments
        return {}
    return {decoder: fused} if ours is not None and theirs is not None and torch.equal(ours, theirs) else {}
