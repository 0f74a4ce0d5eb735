"""From the decoder's output to the numbers that requests for labels and vectors need, in one download."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mmproc.generation.decoding.reading import LabelRequest, VectorRequest
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.scheduling.plan import Chunk
from mmproc.inputs import Ints
from mmproc.models import ModelAdapter
from mmproc.models.tensors import upload

Readings = dict[EngineRequest, list[list[float]]]
"""For each request that reads and is ready: the numbers of each of its live sequences."""


def read(adapter: ModelAdapter, hidden: Tensor, chunks: Sequence[Chunk], starts: Ints) -> Readings:
    """`hidden` is (T, width), and chunk i has its rows from `starts[i]` to `starts[i + 1]`."""
    found: list[tuple[EngineRequest, Tensor]] = []
    scored: list[tuple[LabelRequest, list[int], int]] = []
    for index, (request, sequence, start, stop) in enumerate(chunks):
        is_last = stop == sequence.length
        if isinstance(request, VectorRequest):
            rows = hidden[starts[index] : starts[index + 1]]
            if request.sums_all_tokens:  # a request that was set aside starts from 0 again
                request.total = rows.sum(0, dtype=torch.float32) + (request.total if start else 0)
            if is_last:  # a sum has the direction of the mean
                found.append((request, request.total if request.sums_all_tokens else rows[-1].float()))
        elif isinstance(request, LabelRequest) and is_last:
            scored.append((request, request.wanted(sequence), starts[index + 1] - 1))
    if scored:
        last_rows = upload([row for *_, row in scored], adapter.device)
        logprobs = adapter.logits(hidden[last_rows]).log_softmax(1)
        for (request, token_ids, _), row in zip(scored, logprobs, strict=True):
            found.append((request, row[upload(token_ids, adapter.device)]))
    return _download(found) if found else {}


def _download(found: Sequence[tuple[EngineRequest, Tensor]]) -> Readings:
    joined = torch.cat([values for _, values in found]).cpu().numpy()
    ends = np.cumsum([len(values) for _, values in found])
    readings: Readings = {}
    for (request, _), values in zip(found, np.split(joined, ends[:-1]), strict=True):
        readings.setdefault(request, []).append(values.tolist() if np.isfinite(values).all() else [])
    return readings
