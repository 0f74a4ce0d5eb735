"""Prepared rows as safetensors: the shard format, which docs/batch.md describes.

Version 2 is written, or version 3 for a shard that needs it: one with audio, whose features are float32, or
with positions that have fractions. Version 1 is read too: it lacks an item's views, source box and facts,
some fields of a patch layout, and the arrays of a row that transformers preprocessed.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from mmproc.backends.base import Packed, Prepared
from mmproc.cache import seal
from mmproc.errors import BatchError
from mmproc.inputs import DelegatedInputs, ModelInputs, Turn
from mmproc.kernel.layout import PatchLayout
from mmproc.media_item import MediaItem, Span, ViewPlan, non_default_fields, plain_facts
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.readouts import readout_from_json, readout_to_json
from mmproc.registry import ENCODINGS

_FORMAT = "mmproc.inputs"
_VERSIONS = ("1", "2", "3")
_ITEM_FIELDS = (
    "modality",
    "key",
    "spans",
    "grid_thw",
    "token_grid",
    "source_size",
    "resized_size",
    "timestamps",
    "fps",
    "coordinate_range",
)
_POSITION_AXES = 3

Description = dict[str, Any]
"""Part of a row's JSON."""


def encode(rows: Sequence[Prepared], with_provenance: bool = False) -> bytes:
    """A safetensors file that holds the rows, and each distinct image or video once."""
    tensors: dict[str, NDArray[Any]] = {}
    version = "2"
    for number, row in enumerate(rows):
        inputs = row.inputs
        assert inputs is not None
        arrays = [inputs.input_ids, inputs.token_type_ids, inputs.position_ids, *inputs.token_extras.values()]
        tensors[f"tokens/{number}"] = np.vstack(arrays).astype(np.int32, order="C")
        tensors |= {f"pixels/{item.key}": np.ascontiguousarray(item.pixels) for item in inputs.items}
        description = _describe_row(inputs, row.config)
        if inputs.position_ids.dtype.kind == "f":
            tensors[f"positions/{number}"] = np.ascontiguousarray(inputs.position_ids)
            description["has_fractions"] = True
        if "has_fractions" in description or not all(item.is_picture for item in inputs.items):
            version = "3"
        if row.as_function_call:
            description["as_function_call"] = True
        if row.readout is not None:  # only between Ray's stages
            description["readout"] = readout_to_json(row.readout)
        if with_provenance:  # in a folder of shards, the index has it
            description["provenance"] = row.provenance
        if isinstance(inputs, DelegatedInputs):
            tensors |= {f"arrays/{number}/{name}": each.copy("C") for name, each in inputs.arrays.items()}
            description |= {"arrays": list(inputs.arrays), "lists": inputs.lists}
        text = json.dumps(description, separators=(",", ":"), default=np.generic.item)
        tensors[f"row/{number}"] = np.frombuffer(text.encode(), np.uint8)
    return safetensors.numpy.save(tensors, {"format": _FORMAT, "version": version})


def dumps(row: Prepared) -> bytes:
    """One row, on its way between Ray's stages: a shard of its own, unless it is packed."""
    if row.packed is None:
        return encode([row], with_provenance=True)
    description = {
        "num_tokens": row.num_tokens,
        "config": row.config.to_dict(diff=True),
        "changes": row.changes,
        "as_function_call": row.as_function_call,
        "provenance": row.provenance,
        "noticeable_tokens": row.packed.noticeable_tokens,
    }
    parts = {"packed": row.packed.data, "row": json.dumps(description).encode()}
    tensors = {name: np.frombuffer(data, np.uint8) for name, data in parts.items()}
    return safetensors.numpy.save(tensors, {"format": "mmproc.packed", "version": "1"})


def loads(data: bytes) -> Prepared:
    """The row that `dumps` wrote."""
    tensors = safetensors.numpy.load(data)
    if "packed" not in tensors:
        return decode(tensors.__getitem__, 0)
    description = json.loads(tensors["row"].tobytes())
    packed = Packed(
        tensors["packed"].tobytes(), tuple(description["changes"]), description["noticeable_tokens"]
    )
    config = GenerationConfig.from_dict(description["config"])
    return Prepared(
        description["num_tokens"],
        config,
        None,
        packed,
        description["as_function_call"],
        description["provenance"],
    )


def check_version(metadata: dict[str, str] | None) -> None:
    """Refuse a safetensors file that is not a shard of a version that `decode` reads."""
    if metadata not in [{"format": _FORMAT, "version": version} for version in _VERSIONS]:
        versions = f"{_VERSIONS[0]} to {_VERSIONS[-1]}"
        raise BatchError(f"this mmproc reads versions {versions} of {_FORMAT}, but the shard is {metadata}")


def decode(tensor: Callable[[str], NDArray[Any]], number: int) -> Prepared:
    """One row, given a way to read a tensor by name."""
    description = json.loads(tensor(f"row/{number}").tobytes())
    input_ids, token_type_ids, *others = tensor(f"tokens/{number}").astype(np.int64)
    positions, extras = others[:_POSITION_AXES], others[_POSITION_AXES:]
    turns = description.get("turns")
    inputs = ModelInputs(
        model_type=description["model_type"],
        input_ids=input_ids,
        token_type_ids=token_type_ids,
        position_ids=tensor(f"positions/{number}") if "has_fractions" in description else np.stack(positions),
        token_extras=dict(zip(description["token_extras"], extras, strict=True)),
        items=tuple(
            _restore_item(item, tensor(f"pixels/{item['key']}"), description["model_type"])
            for item in description["items"]
        ),
        changes=tuple(description["changes"]),
        # A shard has no field for it: the sentence's first words are part of the format.
        is_truncated=any(change.startswith("truncated the prompt") for change in description["changes"]),
        turns=None if turns is None else tuple(Turn(*turn) for turn in turns),
    )
    if "arrays" in description:
        arrays = {name: tensor(f"arrays/{number}/{name}") for name in description["arrays"]}
        inputs = DelegatedInputs(**vars(inputs), arrays=arrays, lists=tuple(description["lists"]))
    config = GenerationConfig.from_dict(description["config"])
    as_function_call, provenance = (
        description.get("as_function_call", False),
        description.get("provenance", {}),
    )
    readout = readout_from_json(description["readout"]) if "readout" in description else None
    return Prepared(len(inputs), config, inputs, None, as_function_call, provenance, readout=readout)


def _describe_row(inputs: ModelInputs, config: GenerationConfig) -> Description:
    description: Description = {
        "model_type": inputs.model_type,
        "token_extras": list(inputs.token_extras),
        "changes": inputs.changes,
        "items": [_describe_item(item) for item in inputs.items],
        "config": config.to_dict(diff=True),
    }
    if inputs.turns is not None:
        description["turns"] = inputs.turns
    return description


def _describe_item(item: MediaItem) -> Description:
    description = {name: getattr(item, name) for name in _ITEM_FIELDS}
    description["layout"] = non_default_fields(item.layout)
    if item.view_plans:
        description["view_plans"] = [_describe_view(view) for view in item.view_plans]
    if item.source_box is not None:
        description["source_box"] = item.source_box
    if item.facts:
        description["facts"] = dict(item.facts)
    if item.text_layer:
        description["text_layer"] = item.text_layer
    return description


def _describe_view(view: ViewPlan) -> Description:
    description = non_default_fields(view)
    if view.layout is not None:
        description["layout"] = non_default_fields(view.layout)
    return description


def _restore_item(description: Description, pixels: NDArray[np.uint8], family: str) -> MediaItem:
    values = _with_tuples(description)
    values["spans"] = tuple(Span(*span) for span in description["spans"])
    values["layout"] = PatchLayout(**_with_tuples(description["layout"]))
    values["view_plans"] = tuple(_restore_view(view) for view in description.get("view_plans", ()))
    values["facts"] = plain_facts(description.get("facts", {}))
    if ENCODINGS.holds(family):  # a row still opens without its plug-in
        values["box_formats"] = ENCODINGS.get(family).box_formats
    return MediaItem(pixels=seal(pixels), **values)


def _restore_view(description: Description) -> ViewPlan:
    values = _with_tuples(description)
    if "layout" in description:
        values["layout"] = PatchLayout(**_with_tuples(description["layout"]))
    return ViewPlan(**values)


def _with_tuples(description: Description) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in description.items()}
