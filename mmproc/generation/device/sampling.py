"""From logits to each sequence's next token: all rows at once, with one wait for the device."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmproc.generation.decoding.beams import num_choices
from mmproc.generation.decoding.sequence import Choice, TokenSequence
from mmproc.models.tensors import upload
from mmproc.protocols.config.settings import RequestSettings


def choose(logits: Tensor, sequences: list[TokenSequence]) -> list[list[Choice]]:
    """For each row of float32 logits, which it overwrites: one token, or a beam's best few.

    A row that has no possible token, or logits that are not finite, gets no choice.
    """
    device, vocab_size = logits.device, logits.shape[1]
    settings = [sequence.settings for sequence in sequences]
    beam_rows = [row for row, each in enumerate(settings) if each.strategy == "beam_search"]
    sampled_rows = [row for row, each in enumerate(settings) if each.strategy == "sampling"]
    top_counts = [each.config.logprobs for each in settings if each.config.logprobs is not None]

    logprobs = logits.log_softmax(1) if top_counts else None
    if beam_rows:  # as in transformers, a beam's penalties act on log-probabilities
        rows = upload(beam_rows, device)
        logits[rows] = logits[rows].log_softmax(1)
    _penalise(logits, sequences)
    _constrain(logits, sequences)

    scores, token_ids = logits.max(1, keepdim=True)  # of equals it takes the first, which `topk` may not
    if sampled_rows:
        rows = upload(sampled_rows, device)
        token_ids[rows, 0] = _sample(logits[rows] - scores[rows], [sequences[row] for row in sampled_rows])
    if beam_rows:
        count = min(vocab_size, max(num_choices(settings[row]) for row in beam_rows))
        rows = upload(beam_rows, device)
        scores, token_ids = scores.repeat(1, count), token_ids.repeat(1, count)
        scores[rows], token_ids[rows] = logits[rows].topk(count)

    results = [token_ids, scores]
    if logprobs is not None:
        best = logprobs.topk(min(max(top_counts), vocab_size))
        results += [logprobs.gather(1, token_ids), best.indices, best.values]
    candidates = [_Candidates(*row) for row in zip(*_download(results), strict=True)]
    return [_choices(row, each) for row, each in zip(candidates, settings, strict=True)]


class _Candidates(NamedTuple):
    """One sequence's results on the host. The last three are there only if the step reports logprobs."""

    token_ids: list[int]
    scores: list[float]
    logprobs: Any = None
    top_ids: Any = None
    top_logprobs: Any = None


def _choices(row: _Candidates, settings: RequestSettings) -> list[Choice]:
    """As many candidates as the request takes, less those that are ruled out."""
    count = num_choices(settings) if settings.strategy == "beam_search" else 1
    possible = [index for index, score in enumerate(row.scores[:count]) if math.isfinite(score)]
    num_top = settings.config.logprobs
    if num_top is None:
        return [Choice(row.token_ids[index], row.scores[index]) for index in possible]
    top = tuple(zip(row.top_ids[:num_top], row.top_logprobs[:num_top], strict=True))
    return [Choice(row.token_ids[index], row.scores[index], row.logprobs[index], top) for index in possible]


def _download(tensors: list[Tensor]) -> list[Any]:
    device = tensors[0].device
    copies = [tensor.to("cpu", non_blocking=device.type == "cuda") for tensor in tensors]
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return [copy.tolist() for copy in copies]


class _Edits:
    """Values for scattered indices in the logits, gathered on the host so that one operation applies all."""

    def __init__(self, logits: Tensor) -> None:
        self._logits = logits
        self._rows: list[int] = []
        self._ids: list[Any] = []
        self._values: list[Any] = []

    def __bool__(self) -> bool:
        return bool(self._rows)

    def add(self, row: int, token_ids: Any, values: Any) -> None:
        """One value for all the tokens, or one for each."""
        self._rows.append(row)
        self._ids.append(token_ids)
        self._values.append(values)

    def tensors(self) -> tuple[Tensor, Tensor]:
        """Places in the flattened logits, and their values."""
        sizes, device = [len(ids) for ids in self._ids], self._logits.device
        indices = np.concatenate(self._ids) + np.repeat(self._rows, sizes) * self._logits.shape[1]
        values = np.empty(len(indices), np.float32)
        start = 0
        for size, value in zip(sizes, self._values, strict=True):
            values[start : start + size] = value
            start += size
        return upload(indices, device), upload(values, device)


def _penalise(logits: Tensor, sequences: list[TokenSequence]) -> None:
    """Apply the penalties, the biases and the bans, in place."""
    factors, terms, flat = _Edits(logits), _Edits(logits), logits.view(-1)
    for row, sequence in enumerate(sequences):
        config, counts = sequence.settings.config, sequence.counts
        if config.repetition_penalty not in (None, 1):
            factors.add(row, sequence.prompt.distinct_ids, config.repetition_penalty)
            factors.add(row, np.fromiter(counts, np.int64, len(counts)), config.repetition_penalty)
        if counts and (config.presence_penalty or config.frequency_penalty):
            times = np.fromiter(counts.values(), np.float32, len(counts))
            penalty = (config.presence_penalty or 0) + (config.frequency_penalty or 0) * times
            terms.add(row, list(counts), -penalty)
        if bias := sequence.settings.logit_bias:
            terms.add(row, list(bias), list(bias.values()))
        if banned := sequence.banned():
            terms.add(row, banned, -math.inf)
    if factors:
        indices, factor = factors.tensors()
        old = flat[indices]  # an index that is listed twice is written twice with one value
        flat[indices] = torch.where(old < 0, old * factor, old / factor)
    if terms:
        flat.index_add_(0, *terms.tensors())


def _constrain(logits: Tensor, sequences: list[TokenSequence]) -> None:
    """Leave a row only its forced tokens, or else those that its format allows, in place."""
    device, forced = logits.device, _Edits(logits)
    forced_rows = []
    masks = {}
    for row, sequence in enumerate(sequences):
        if token_ids := sequence.forced():
            forced.add(row, token_ids, 0.0)
            forced_rows.append(row)
        elif (bits := sequence.allowed()) is not None:
            masks[row] = bits
    if masks:
        rows, packed = upload(list(masks), device), upload(np.stack(list(masks.values())), device)
        allowed = (packed[..., None] >> torch.arange(8, dtype=torch.uint8, device=device)) & 1
        logits[rows] = logits[rows].masked_fill_(allowed.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)
    if forced:
        logits.index_fill_(0, upload(forced_rows, device), -math.inf)
        logits.view(-1).index_copy_(0, *forced.tensors())


class _Filters(NamedTuple):
    """A request's sampling options, with a value that does nothing for each that is unset."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float

    @classmethod
    def of(cls, settings: RequestSettings, vocab_size: int) -> _Filters:
        config = settings.config
        top_k = config.top_k or 0
        return cls(
            temperature=min(max(config.temperature or 1, 1e-30), 1e30),  # within float32
            top_k=min(top_k, vocab_size) if top_k > 0 else vocab_size,
            top_p=config.top_p or 1,
            min_p=config.min_p or 0,
        )


def _sample(logits: Tensor, sequences: list[TokenSequence]) -> Tensor:
    """Draw a token for each row of logits whose largest is 0."""
    device, vocab_size = logits.device, logits.shape[1]
    filters = [_Filters.of(sequence.settings, vocab_size) for sequence in sequences]
    table = [(each.temperature, each.top_p, each.min_p) for each in filters]
    temperature, top_p, min_p = upload(table, device, "float32").T[..., None]
    weights = logits.div_(temperature).exp_()  # the likeliest token has weight 1

    threshold = min_p.clone()
    with_top_k = [row for row, each in enumerate(filters) if each.top_k < vocab_size]
    top_p_alone = [row for row, each in enumerate(filters) if each.top_k == vocab_size and each.top_p < 1]
    if device.type == "cpu":  # where sorting the whole vocabulary takes longer than the model does
        for row in top_p_alone:
            threshold[row] = max(
                filters[row].min_p, _least_in_nucleus(weights[row].numpy(), filters[row].top_p)
            )
        top_p_alone = []
    for group in (with_top_k, top_p_alone):  # apart, since only the second needs a full sort
        if not group:
            continue
        rows, top_ks = upload(group, device), [filters[row].top_k for row in group]
        cut = _least_kept(weights[rows], upload(top_ks, device)[:, None], max(top_ks), top_p[rows])
        threshold[rows] = torch.maximum(threshold[rows], cut)
    return _draw(weights.masked_fill_(weights < threshold, 0), sequences)


def _draw(weights: Tensor, sequences: list[TokenSequence]) -> Tensor:
    """A token for each row, with a probability in proportion to its weight."""
    device, vocab_size = weights.device, weights.shape[1]
    # The largest weight over exponential noise is an exact draw that rounding in the logits hardly moves.
    # Drawing a block of tokens and then a token in it takes 2·√V numbers from the request's generator, not V.
    side = math.isqrt(vocab_size - 1) + 1
    noise = upload(np.stack([sequence.noise(2 * side) for sequence in sequences]), device).clamp_(min=1e-20)
    blocks = torch.nn.functional.pad(weights, (0, side * side - vocab_size)).view(-1, side, side)
    block = (blocks.sum(2) / noise[:, :side]).argmax(1)
    within = (blocks[torch.arange(len(block), device=device), block] / noise[:, side:]).argmax(1)
    return block * side + within


def _least_kept(weights: Tensor, top_k: Tensor, largest_k: int, top_p: Tensor) -> Tensor:
    """(rows, 1): the smallest weight that top-k and then top-p keep."""
    best = weights.topk(largest_k).values
    within_k = torch.arange(largest_k, device=weights.device) < top_k
    mass = (best * within_k).cumsum(1)
    kept = within_k & ((mass - best < top_p * mass[:, -1:]) | (top_p == 1))
    return best.masked_fill_(~kept, 1).amin(1, keepdim=True)


def _least_in_nucleus(weights: NDArray[np.float32], top_p: float) -> float:
    """The smallest of one row's weights that top-p keeps. The largest is 1."""
    total = float(weights.sum())
    if not math.isfinite(total):  # the row gets no choice anyway
        return 1
    # All the weights below this make up less than what top-p drops, so they need no sorting.
    floor = min((1 - top_p) * total / len(weights), 1)
    best = np.sort(weights[weights >= floor])[::-1]
    last = int(np.searchsorted(best.cumsum(dtype=np.float64), top_p * total))
    return float(best[min(last, len(best) - 1)])
