"""Merges a PEFT adapter into a model's weights, so that it runs on every fast path at no cost."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from mmproc.checkpoint.files import Location
from mmproc.checkpoint.hub import fetch_snapshot
from mmproc.errors import CheckpointError, MissingDependencyError

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def merge_adapter(model: Any, adapter: Location) -> Any:
    """The model, changed in place. An adapter that does not fit it in every weight is refused."""
    with _loading(adapter):
        wrapped = _wrapped(model, adapter, "default")
        trained = wrapped.get_base_model()
        _untie_if_adapted(trained)
        wrapped.merge_and_unload(safe_merge=True)
        if trained is not model:  # the adapter may have brought a whole head
            model.set_output_embeddings(trained.get_output_embeddings())
    return model


def attach_adapter(model: Any, adapter: Location, name: str) -> None:
    """Put the adapter's layers in the model without merging them, so that they can be switched off."""
    with _loading(adapter):
        _wrapped(model, adapter, name)


@contextmanager
def _loading(adapter: Location) -> Iterator[None]:
    """Fetch the adapter's weights, and turn any failure inside into a refusal."""
    try:
        import peft  # noqa: F401
    except ImportError as error:
        raise MissingDependencyError("an adapter needs mmproc's 'peft' extra") from error

    if adapter.commit is not None:
        fetch_snapshot(adapter.name, replace(adapter.hub, revision=adapter.commit), _WEIGHT_FILES)
    if not adapter.has(*_WEIGHT_FILES):
        raise CheckpointError(f"the adapter {adapter} has no {_WEIGHT_FILES[0]}")
    try:
        yield
    except Exception as error:  # peft, torch and safetensors each raise their own
        cause = " ".join(str(error).split())[:400]  # it may list every weight
        raise CheckpointError(f"cannot merge the adapter {adapter} into its base: {cause}") from error


def _wrapped(model: Any, adapter: Location, name: str) -> Any:
    """The `PeftModel` around the model, or around the part of it that the adapter was trained on."""
    import peft

    folder = str(adapter.folder)
    config = peft.PeftConfig.from_pretrained(folder)
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise ValueError(f"{config.peft_type.value} learns a prompt, and changes no weights")
    weights = peft.load_peft_weights(folder, device="cpu")
    trained = _as_trained(model, weights)
    if length := _vocabulary_length(trained, weights):
        model.resize_token_embeddings(length, mean_resizing=False)
        trained = _as_trained(model, weights)
    return peft.PeftModel.from_pretrained(
        trained,
        folder,
        name,
        config=config,
        key_mapping=_renamings(model, weights) if trained is model else None,
        torch_device="cpu",
        strict_adapter_check="error",
    )


def _as_trained(model: Any, weights: dict[str, torch.Tensor]) -> Any:
    """The model; or, for an adapter of `AutoModelForCausalLM`'s text model, that one with the same modules.

    The adapter's names and patterns then match as they did in training, and none reaches the vision tower.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

    config, decoder = model.config.get_text_config(), model.get_decoder()
    keys = [key.removeprefix("base_model.model.") for key in weights]
    in_decoder = tuple(f"model.{name}." for name, _ in decoder.named_children())
    is_text_only = all(key.startswith((*in_decoder, "lm_head.")) for key in keys)
    has_own_names = getattr(model, "model", None) is decoder or all(
        key.startswith("lm_head.") for key in keys
    )
    if has_own_names or not is_text_only or type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return model
    with torch.device("meta"):
        text_model = AutoModelForCausalLM.from_config(copy.deepcopy(config))
    text_model.model, text_model.lm_head = decoder, model.get_output_embeddings()
    return text_model


def _renamings(model: Any, weights: dict[str, torch.Tensor]) -> dict[str, str] | None:
    """For an adapter from before transformers moved this model's modules, the patterns that find them now."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    targets = {key.removeprefix("base_model.model.").partition(".lora_")[0] for key in weights}
    if any(name in targets for name, _ in model.named_modules()):
        return None
    rules = get_checkpoint_conversion_mapping(type(model).__name__) or []
    return {rule.source_patterns[0]: rule.target_patterns[0] for rule in rules}


def _vocabulary_length(model: Any, weights: dict[str, torch.Tensor]) -> int | None:
    """An adapter that was trained with added tokens brings embeddings of another length."""
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in layers]
    endings = tuple(f"{name}{wrapper}.weight" for name in names for wrapper in ("", ".base_layer"))
    return next((len(weight) for key, weight in weights.items() if key.endswith(endings)), None)


def _untie_if_adapted(model: Any) -> None:
    """Merging into a weight that the embeddings and the output layer share would change them both."""
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    is_adapted = any(hasattr(layer, "get_base_layer") for layer in (embeddings, head))
    if is_adapted and embeddings.weight is head.weight:
        linear = getattr(head, "base_layer", head)
        linear.weight = torch.nn.Parameter(linear.weight.detach().clone(), requires_grad=False)
