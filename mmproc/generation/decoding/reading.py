"""Requests that read something off their prompt, and write no answer: labels' probabilities, or a vector."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mmproc.errors import ContextLengthError, GenerationError, OptionError
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.decoding.sequence import Choice, TokenSequence
from mmproc.generation.decoding.transcript import CompletionBuilder
from mmproc.generation.events import StepOutput
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.readouts import Classification, LabelTokens, Pooling, Readout, ReadoutResult, Tokens
from mmproc.protocols.results import Usage

NO_DECODING = GenerationConfig(do_sample=False)
"""The config of these requests' sequences, which choose no token."""

_Tree = dict[Tokens, list[int]]
"""For each start of a label, the tokens that may follow it."""


class ReadingRequest(EngineRequest):
    """In place of choices, a step gives each of its live sequences numbers: none if any is not finite."""

    chooses_tokens = False

    def _usage(self) -> Usage:
        return Usage(prompt_tokens=self.prompt.length, cached_tokens=self.cached_tokens or 0)

    def _output(self, **value: Any) -> StepOutput:
        result = ReadoutResult("", [], "stop", request_id=self.id, usage=self._usage(), **value)
        return StepOutput(self.id, "", result)


class LabelRequest(ReadingRequest):
    """Walks the tree of the labels' tokens, one level a step, on sequences that fork as beams do.

    For "red car", "red bus" and "cat", the prompt's own step gives P(red) and P(cat). One more, of the single
    sequence "red", gives P(car) and P(bus). A tree wider than `max_width` is walked in several parts. Each
    starts from the prompt again, which the prefix cache has by then.
    """

    def __init__(
        self,
        request_id: Hashable,
        root: TokenSequence,
        completions: CompletionBuilder,
        labels: LabelTokens,
        max_width: int,
        *,
        reuses_pages: bool,
    ) -> None:
        self._root = root
        super().__init__(request_id, [root.fork()], completions, reuses_pages=reuses_pages)
        self._labels = labels
        self._trees = list(_trees(sorted(_all_spellings(labels)), max_width))
        self._logprobs: dict[Tokens, float] = {(): 0.0}
        self.width = max(map(_width, self._trees))

    def wanted(self, sequence: TokenSequence) -> list[int]:
        """The tokens whose log-probabilities the sequence needs from this step."""
        return self._trees[-1][tuple(sequence.token_ids)]

    def advance(self, choices: list[list[Any]]) -> StepOutput | None:
        _require_finite(choices)
        children = []
        for sequence, logprobs in zip(self.live, choices, strict=True):
            start = tuple(sequence.token_ids)
            for token_id, logprob in zip(self.wanted(sequence), logprobs, strict=True):
                self._logprobs[*start, token_id] = self._logprobs[start] + logprob
                if (*start, token_id) in self._trees[-1]:
                    children.append(sequence.fork())
                    children[-1].append(Choice(token_id, logprob))
        if not children:
            self._trees.pop()
            children = [self._root.fork()] if self._trees else []
        self.live = children
        if children:
            return None
        by_label = {
            label: float(np.logaddexp.reduce([self._logprobs[tokens] for tokens in spellings]))
            for label, spellings in self._labels.spellings.items()
        }
        return self._output(classification=Classification.of(by_label, self._usage()))


class VectorRequest(ReadingRequest):
    """Ends with its prompt. A mean needs every token's output, so it takes nothing from the prefix cache."""

    def __init__(
        self,
        request_id: Hashable,
        root: TokenSequence,
        completions: CompletionBuilder,
        pooling: Pooling,
        *,
        reuses_pages: bool,
    ) -> None:
        self.sums_all_tokens = pooling.mode == "mean"
        self.total: Any = None  # on the device: the sum of the outputs so far
        self._dimensions = pooling.dimensions
        reuses_pages = reuses_pages and not self.sums_all_tokens
        super().__init__(request_id, [root], completions, reuses_pages=reuses_pages)

    def advance(self, choices: list[list[Any]]) -> StepOutput:
        _require_finite(choices)
        vector = np.array(choices[0][: self._dimensions], np.float64)
        if len(vector) < (self._dimensions or 0):
            raise OptionError(f"dimensions={self._dimensions} is more than the model's {len(vector)}")
        if not vector.any():
            raise GenerationError("the model's output is zero, so it has no direction")
        return self._output(vector=(vector / np.linalg.norm(vector)).astype(np.float32))


def checked_depth(readout: Readout, prompt: PromptTable, vocab_size: int, max_model_len: int) -> int:
    """The most tokens that are read after the prompt. Refuses what the model or its context cannot hold."""
    spellings = _all_spellings(readout) if isinstance(readout, LabelTokens) else [(0,)]
    if (largest := max(map(max, spellings))) >= vocab_size:
        raise OptionError(f"a label has token id {largest}, outside the model's {vocab_size} tokens")
    depth = max(map(len, spellings))
    if prompt.length + depth > max_model_len:
        raise ContextLengthError(f"the prompt's {prompt.length} tokens leave no room in {max_model_len}")
    return depth


def _all_spellings(labels: LabelTokens) -> list[Tokens]:
    return [tokens for spellings in labels.spellings.values() for tokens in spellings]


def _trees(spellings: Sequence[Tokens], max_width: int) -> Iterator[_Tree]:
    """The spellings in as few trees as it takes, in order, with at most `max_width` starts of one length."""
    group: list[Tokens] = []
    starts: dict[int, set[Tokens]] = defaultdict(set)
    for tokens in spellings:
        own = [tokens[:length] for length in range(len(tokens))]
        if any(start not in starts[len(start)] and len(starts[len(start)]) == max_width for start in own):
            yield _tree(group)
            group, starts = [], defaultdict(set)
        group.append(tokens)
        for start in own:
            starts[len(start)].add(start)
    yield _tree(group)


def _tree(spellings: Iterable[Tokens]) -> _Tree:
    following: dict[Tokens, set[int]] = defaultdict(set)
    for tokens in spellings:
        for length, token_id in enumerate(tokens):
            following[tokens[:length]].add(token_id)
    return {start: sorted(token_ids) for start, token_ids in following.items()}


def _width(tree: _Tree) -> int:
    return int(np.bincount([len(start) for start in tree]).max())


def _require_finite(values: list[list[Any]]) -> None:
    if not all(values):
        raise GenerationError("the model's output is not finite")
