"""The seam between the engine and a model: embed items, and run the decoder over packed tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from mmproc import registry
from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import CheckpointError
from mmproc.media_item import MediaItem, View
from mmproc.models.specs import AttentionLayer, CannotPageError, LayerSpec, RecurrentLayer
from mmproc.models.tensors import patchify, upload

_HEADLESS = "mmproc_headless"


class Media(NamedTuple):
    """The placeholder tokens of one step."""

    rows: Tensor
    """(M,) ascending indices among the step's tokens."""
    features: Tensor
    """(M, width) rows of what `ModelAdapter.encode` returned."""


class ModelAdapter:
    """How the engine calls one family's vision tower and decoder.

    As it is, it fits a model that reads rows of patches with a `grid_thw`, and positions on three axes. A
    family overrides what differs: most often `patches`, `encode`, `position_ids` or `layer_spec`.
    """

    token_extras: ClassVar[tuple[str, ...]] = ()
    """The `ModelInputs.token_extras` that the decoder takes."""
    packed_vision: ClassVar[bool] = True
    """Whether the vision tower can hand its attention function packed sequences with their bounds."""
    recurrent_mixer: ClassVar[str | None] = None
    """The attribute under which a decoder layer has its linear attention or short convolution."""

    def __init__(self, model: Any) -> None:
        self.modules_in_training = [module for module in model.modules() if module.training]
        self.model = model.eval()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = model.dtype
        self.decoder = model.get_decoder()
        self.vocab_size: int = model.get_output_embeddings().weight.shape[0]
        config = model.config.get_text_config()
        self._text_config = config
        self.num_layers: int = config.num_hidden_layers
        self.num_heads: int = config.num_attention_heads
        self.num_kv_heads, self.head_dim = self.kv_shape(self.num_layers - 1)
        """The shape of every layer, unless a family's `layer_spec` says otherwise."""

    @classmethod
    def load(cls, checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
        """transformers' model on the CPU, with every weight from the checkpoint."""
        import transformers

        class_name = registry.other_type(checkpoint.model_type).model_class or "AutoModelForMultimodalLM"
        source, hub = checkpoint.pretrained_arguments()
        try:
            model, report = getattr(transformers, class_name).from_pretrained(
                source, **hub, dtype=dtype, trust_remote_code=False, output_loading_info=True
            )
        except Exception as error:  # transformers, safetensors and the hub client each raise their own
            raise CheckpointError(f"cannot load the weights of {checkpoint.name}: {error}") from error
        missing = sorted(report["missing_keys"])  # transformers would fill them with random numbers
        if missing and _is_only_the_head(model, missing):
            model.get_output_embeddings().weight = model.get_input_embeddings().weight  # frees its memory
            setattr(model, _HEADLESS, True)
        elif missing:
            raise CheckpointError(f"{checkpoint.name} lacks {len(missing)} weights, such as {missing[0]}")
        return model

    def kv_shape(self, index: int) -> tuple[int, int]:
        """A layer's number of KV heads, and their size."""
        config = self._text_config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        return config.num_key_value_heads, head_size

    @cached_property
    def layer_specs(self) -> tuple[LayerSpec, ...]:
        return tuple(self.layer_spec(index) for index in range(self.num_layers))

    def layer_spec(self, index: int) -> LayerSpec:
        """What a decoder layer remembers of a sequence, as the config's `layer_types` say."""
        window = getattr(self._text_config, "sliding_window", None)
        kinds = getattr(self._text_config, "layer_types", None)
        kind = kinds[index] if kinds else ("sliding_attention" if window else "full_attention")
        if kind == "full_attention":
            return AttentionLayer(self.num_kv_heads, self.head_dim)
        if kind == "sliding_attention":
            return AttentionLayer(self.num_kv_heads, self.head_dim, window)
        if kind in ("linear_attention", "conv") and self.recurrent_mixer:
            return RecurrentLayer(getattr(self.decoder.layers[index], self.recurrent_mixer))
        raise CannotPageError(f"the engine has no pages for this model's {kind} layers")

    @property
    def rope_limit(self) -> int | None:
        """The length beyond which RoPE would change with the longest sequence in a step, if it ever does."""
        config = self._text_config
        rope = getattr(config, "rope_parameters", None) or {}
        by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
        limits = []
        for parameters in by_layer_type or [rope]:
            kind = parameters.get("rope_type", "default")
            if "dynamic" in kind:
                limits.append(config.max_position_embeddings)
            elif kind == "longrope":
                limits.append(parameters["original_max_position_embeddings"])
        return min(limits, default=None)

    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        """(tokens, width): the features of items of one modality, one item after another."""
        return joined(self.run_tower(items).pooler_output)

    def run_tower(self, items: Sequence[MediaItem]) -> Any:
        """transformers' output of the vision tower, for items of one modality."""
        tower = getattr(self.model.model, f"get_{items[0].modality}_features")
        grids = upload([item.grid_thw for item in items], self.device)
        return tower(torch.cat([self.patches(item) for item in items]), grids, return_dict=True)

    def patches(self, item: MediaItem) -> Tensor:
        """The item's normalised rows, view after view. Override it if the views' rows differ in shape."""
        rows = [self.view_patches(view) for view in item.views]
        return rows[0] if len(rows) == 1 else torch.cat(rows)

    def view_patches(self, view: View) -> Tensor:
        """One view's normalised rows, in the model's type. Its pixels cross to the device as uint8."""
        return patchify(upload(view.pixels, self.device), view.layout).to(self.dtype)

    def decode(
        self, input_ids: Tensor, positions: Tensor, media: Media | None, arguments: Mapping[str, Any]
    ) -> Tensor:
        """(T, hidden) from (T,) ids and (3, T) positions. `arguments` go to the decoder by name."""
        embeddings = self.model.get_input_embeddings()(input_ids)
        if media is not None:
            embeddings.index_copy_(0, media.rows, media.features[:, : embeddings.shape[1]])
        output = self.decoder(
            inputs_embeds=embeddings[None],
            position_ids=self.position_ids(positions),
            use_cache=False,
            **arguments,
        )
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def position_ids(self, positions: Tensor) -> Tensor:
        """(3, T) positions in the shape that the decoder takes for a batch of one."""
        return positions[:, None]

    def logits(self, hidden: Tensor) -> Tensor:
        """(rows, vocabulary) float32."""
        logits: Tensor = self.model.get_output_embeddings()(hidden)
        return logits.float()


def has_head(model: Any) -> bool:
    """False for an embedding model that was saved without its language head."""
    return not getattr(model, _HEADLESS, False)


def _is_only_the_head(model: Any, names: Sequence[str]) -> bool:
    head = model.get_output_embeddings()
    parameters = dict(model.named_parameters(remove_duplicate=False))
    is_own = head is not None and head.weight is not model.get_input_embeddings().weight
    return is_own and all(parameters.get(name) is head.weight for name in names)


def joined(features: Tensor | Sequence[Tensor]) -> Tensor:
    """A tower's features as one (tokens, width) tensor, whether or not transformers split them by item."""
    whole = features if isinstance(features, Tensor) else torch.cat(list(features))
    return whole.flatten(0, -2)


ModelRegistry: registry.Registry[type[ModelAdapter]] = registry.MODELS


class PictureAdapter(ModelAdapter):
    """For a tower that takes one item at a time. A family writes `encode_item`."""

    packed_vision = False

    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        return torch.cat([joined(self.encode_item(item)) for item in items])

    def encode_item(self, item: MediaItem) -> Tensor | Sequence[Tensor]:
        """An item's features, in any shape that ends in their width."""
        raise NotImplementedError

    def position_ids(self, positions: Tensor) -> Tensor:
        return positions[:1]


class TileAdapter(PictureAdapter):
    """For a tower that reads tiles of one size, each on its own, whichever items they come from."""

    def encode(self, items: Sequence[MediaItem]) -> Tensor:
        tiles = torch.cat([self.patches(item) for item in items])
        at_once = 1 if self.device.type == "cpu" else 32  # one tile's activations fit a CPU's cache
        return torch.cat([joined(self.encode_tiles(part)) for part in tiles.split(at_once)])

    def encode_tiles(self, tiles: Tensor) -> Tensor | Sequence[Tensor]:
        """The features of (tiles, 3, height, width) pixels."""
        features: Tensor = self.model.model.get_image_features(tiles, return_dict=True).pooler_output
        return features
