"""Reads how a checkpoint in sentence-transformers' layout is to embed or rerank.

`modules.json` lists the steps, and each step's folder has its config. A step or setting that mmproc would
not reproduce is refused, since the vectors would differ in silence.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import CheckpointError

_POOLINGS = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean"}
_OLD_POOLING_PREFIX = "pooling_mode_"
_STEPS = (["Pooling"], ["Pooling", "Normalize"], ["LogitScore"])
_MEDIA_GROUPS = {"image": "images_kwargs", "video": "videos_kwargs"}
# These shape a batch, or cut an input that is too long, which mmproc leaves to its overflow policy.
_BATCH_SETTINGS = {"padding", "padding_side", "truncation", "max_length", "return_tensors", "restore_suffix"}


@dataclass(frozen=True)
class SentenceLayout:
    """What the files say. An embedding model has a `pooling`, and a reranker has `verdict_ids`."""

    pooling: str | None = None
    verdict_ids: tuple[int, int] | None = None
    """The tokens by which the model says that a document is relevant, and that it is not."""
    dimensions: int | None = None
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    call_options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for the processor's call."""


def read_layout(checkpoint: Checkpoint) -> SentenceLayout | None:
    """None for a checkpoint with no modules.json, such as a chat model."""
    listing = checkpoint.text("modules.json")
    if listing is None:
        return None
    try:
        return _layout(checkpoint, json.loads(listing))
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        message = f"the sentence-transformers files of {checkpoint.name} are malformed: {error!r}"
        raise CheckpointError(message) from None


def _layout(checkpoint: Checkpoint, modules: list[dict[str, Any]]) -> SentenceLayout:
    types = [module["type"] for module in modules]
    names = [each.rpartition(".")[2] if each.startswith("sentence_transformers.") else each for each in types]
    if names[:1] != ["Transformer"] or modules[0]["path"] or names[1:] not in _STEPS:
        _refuse(checkpoint, f"the modules {', '.join(names)}")
    if checkpoint.model_setting("is_causal") is False:
        _refuse(checkpoint, "attention to later tokens (is_causal is false)")

    head = _module_config(checkpoint, modules[1]["path"], names[1])
    settings = checkpoint.json("config_sentence_transformers.json")
    prompts = {name: prompt for name, prompt in (settings.get("prompts") or {}).items() if prompt is not None}
    return SentenceLayout(
        pooling=_pooling(checkpoint, head) if names[1] == "Pooling" else None,
        verdict_ids=_verdict_ids(checkpoint, head) if names[1] == "LogitScore" else None,
        dimensions=settings.get("truncate_dim"),
        prompts=prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name")),
        call_options=_call_options(checkpoint),
    )


def _module_config(checkpoint: Checkpoint, folder: str, name: str) -> dict[str, Any]:
    """A published reranker lists a folder that it lacks, and ships one under the usual name."""
    config = checkpoint.json(f"{folder}/config.json") or checkpoint.json(f"1_{name}/config.json")
    if not config:
        raise CheckpointError(f"{checkpoint.name} lacks {folder}/config.json, which its modules.json names")
    return config


def _pooling(checkpoint: Checkpoint, config: Mapping[str, Any]) -> str:
    switched_on = [name for name, is_on in config.items() if name.startswith(_OLD_POOLING_PREFIX) and is_on]
    modes = config.get("pooling_mode") or [name.removeprefix(_OLD_POOLING_PREFIX) for name in switched_on]
    mode = modes if isinstance(modes, str) else " and ".join(modes) or "mean"
    if mode not in _POOLINGS:
        _refuse(checkpoint, f"pooling by {mode}")
    return _POOLINGS[mode]


def _verdict_ids(checkpoint: Checkpoint, config: Mapping[str, Any]) -> tuple[int, int]:
    if config.get("false_token_id") is None:
        _refuse(checkpoint, "a LogitScore with no false_token_id")
    return int(config["true_token_id"]), int(config["false_token_id"])


def _call_options(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.json("sentence_bert_config.json")
    if config.get("do_lower_case"):
        _refuse(checkpoint, "do_lower_case")
    if modalities := config.get("modality_config"):
        if "message" not in modalities:
            _refuse(checkpoint, "inputs that do not pass through a chat template")
        output = modalities["message"]["method_output_name"]
        if output not in ("last_hidden_state", "logits"):
            _refuse(checkpoint, f"the model's output {output}")

    groups = {
        group: {name: value for name, value in settings.items() if name not in _BATCH_SETTINGS}
        for group, settings in (config.get("processing_kwargs") or {}).items()
    }
    variables = groups.pop("chat_template", {})
    options = {"add_generation_prompt": variables.pop("add_generation_prompt", False)}
    if (template := variables.pop("chat_template", "default")) != "default":
        options["chat_template"] = _named_template(checkpoint, template)
    if variables:
        options["chat_template_kwargs"] = variables
    if media := {name: given for group, name in _MEDIA_GROUPS.items() if (given := groups.pop(group, None))}:
        options["mm_processor_kwargs"] = media
    for group, settings in groups.items():
        if settings:
            _refuse(checkpoint, f"the {group} setting {next(iter(settings))}")
    return options


def _named_template(checkpoint: Checkpoint, name: str) -> str:
    """The setting is a template's name, or its text."""
    if "{" in name:
        return name
    filename = f"additional_chat_templates/{name}.jinja"
    template = checkpoint.text(filename)
    if template is None:
        raise CheckpointError(f"{checkpoint.name} lacks {filename}, which its settings name")
    return template


def _refuse(checkpoint: Checkpoint, what: str) -> NoReturn:
    raise CheckpointError(f"{checkpoint.name} needs {what}, which mmproc cannot reproduce")
