"""Joins labelled examples into a model's arguments: a padded row for each, or one packed row for all."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from mmproc.encodings import Arrays, Encoding
from mmproc.inputs import Ints, ModelInputs
from mmproc.interop.shared_memory import ready_to_send
from mmproc.interop.training.labels import IGNORED


class Example(NamedTuple):
    inputs: ModelInputs
    labels: Ints


def padded(encoding: Encoding, examples: Sequence[Example], pad_token_id: int) -> dict[str, Any]:
    """Padding goes on the right, where no causal layer sees it, not even one that ignores the mask."""
    rows = [_token_arrays(encoding, example) for example in examples]
    fillers = {"input_ids": pad_token_id, "labels": IGNORED}
    shape = len(rows), max(len(example.inputs) for example in examples)
    arrays = {name: np.full(shape, fillers.get(name, 0), values.dtype) for name, values in rows[0].items()}
    for index, row in enumerate(rows):
        for name, values in row.items():
            arrays[name][index, : len(values)] = values
    if encoding.needs_positions:
        positions = [encoding.padded_positions(example.inputs) for example in examples]
        padded_rows = [np.pad(each, [(0, 0), (0, shape[1] - each.shape[1])]) for each in positions]
        arrays["position_ids"] = np.stack(padded_rows, axis=1)
    return _tensors(encoding, arrays | _media_arrays(encoding, examples, rows[0]))


def packed(encoding: Encoding, examples: Sequence[Example]) -> dict[str, Any]:
    """transformers keeps the examples apart wherever the text positions start again from 0.

    It looks for that only if it gets neither an attention mask nor a cache.
    """
    rows = [_token_arrays(encoding, example) for example in examples]
    arrays = {name: np.concatenate([row[name] for row in rows])[None] for name in rows[0]}
    del arrays["attention_mask"]
    positions = [encoding.packed_positions(example.inputs) for example in examples]
    arrays["position_ids"] = np.concatenate(positions, axis=-1)
    batch = _tensors(encoding, arrays | _media_arrays(encoding, examples, rows[0])) | {"use_cache": False}
    if not encoding.takes_packed_bounds:
        return batch

    lengths = [len(example.inputs) for example in examples]
    bounds = torch.tensor(np.cumsum([0, *lengths]), dtype=torch.int32)
    batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds}
    return batch | {"max_length_q": max(lengths), "max_length_k": max(lengths)}


def _token_arrays(encoding: Encoding, example: Example) -> Arrays:
    """Each (N,) array of the example. They are what the family returns for a prompt with no items."""
    arrays = encoding.to_transformers(replace(example.inputs, items=()))
    return {name: values[0] for name, values in arrays.items()} | {"labels": example.labels}


def _media_arrays(encoding: Encoding, examples: Sequence[Example], token_arrays: Arrays) -> Arrays:
    arrays = encoding.batch_media_arrays([example.inputs for example in examples])
    return {name: values for name, values in arrays.items() if name not in token_arrays}


def _tensors(encoding: Encoding, arrays: Arrays) -> dict[str, Any]:
    lists = {name: arrays.pop(name).tolist() for name in encoding.list_arguments if name in arrays}
    tensors = {name: ready_to_send(torch.from_numpy(values)) for name, values in arrays.items()}
    return lists | {
        name: tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor  # see `pixel_values`
        for name, tensor in tensors.items()
    }
