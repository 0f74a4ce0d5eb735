"""A request in flight: how its sequences start, how it takes a step's choices, and what it returns."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from mmproc.errors import GenerationError, OptionError
from mmproc.generation.decoding.beams import BeamSearch
from mmproc.generation.decoding.detokenizer import Detokenizer, Vocabulary, control_tokens
from mmproc.generation.decoding.drafts import Drafter
from mmproc.generation.decoding.grammar import Grammars, Matcher
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.sequence import Choice, Thought, TokenSequence, opens_thought
from mmproc.generation.decoding.transcript import CompletionBuilder, Transcript
from mmproc.generation.events import ChoiceEvent, StepOutput
from mmproc.generation.parsers import ReasoningParser, ToolCallParser
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.settings import RequestSettings, num_sequences
from mmproc.protocols.results import GenerationResult, Usage


class EngineRequest:
    """One prompt and its sequences. The `live` ones are scheduled together, and gain a token together."""

    chooses_tokens = True
    """False for a request that only reads the model's output: see `reading.py`."""
    sums_all_tokens = False
    """Whether it needs the decoder's output for every token, and not only for the last."""

    def __init__(
        self,
        request_id: Hashable,
        sequences: list[TokenSequence],
        completions: CompletionBuilder,
        *,
        reuses_pages: bool,
    ) -> None:
        first = sequences[0]
        self.id = request_id
        self.wants_events = False
        self.prompt = first.prompt
        self.live = sequences
        self.width = num_sequences(first.settings.config)  # the most that are live at once
        self.reuses_pages = reuses_pages
        self.drafter: Drafter | None = None
        self.cached_tokens: int | None = None  # set when it is first admitted
        self.memory_failures = 0  # times that it ran out of memory alone, in a step of the least size
        self.features: dict[str, Any] = {}  # keeps its items' features alive while its prompt is computed
        self._completions = completions
        self._sequences = sequences
        self._num_returned = first.settings.config.num_return_sequences or 1
        self._beams = BeamSearch(first) if first.settings.strategy == "beam_search" else None
        self._pieces_sent = 0
        self._transcripts: list[Transcript] = []

    def advance(self, choices: list[list[Choice]]) -> StepOutput | None:
        """Take the choices of each live sequence. Replaces `live` if, and only if, its members change."""
        if self._beams:
            self.live = self._beams.advance(dict(zip(self.live, choices, strict=True)))
            return None if self.live else self._finish(self._beams.best()[: self._num_returned])
        for sequence, candidates in zip(self.live, choices, strict=True):
            if not candidates:
                raise _no_token()
            sequence.append(candidates[0])
        if any(sequence.finish_reason for sequence in self.live):
            self.live = [sequence for sequence in self.live if not sequence.finish_reason]
        if not self.live:
            return self._finish(self._sequences)
        piece = self._take_new_text(self.live[0]) if self.width == 1 else ""
        events = self._read(self._sequences) if self.wants_events else ()
        num_tokens = len(self.live[0].token_ids)
        return StepOutput(self.id, piece, None, events, num_tokens) if piece or events else None

    def _read(self, sequences: list[TokenSequence]) -> tuple[ChoiceEvent, ...]:
        """What is new in the sequences that are to be returned."""
        if not self._transcripts:
            self._transcripts = [self._completions.transcript(each, i) for i, each in enumerate(sequences)]
        return tuple(event for transcript in self._transcripts for event in transcript.update())

    def _take_new_text(self, sequence: TokenSequence) -> str:
        new_pieces = sequence.text.pieces[self._pieces_sent :]
        self._pieces_sent += len(new_pieces)
        return "".join(new_pieces)

    def _finish(self, sequences: list[TokenSequence]) -> StepOutput:
        if not sequences:
            raise _no_token()
        events = self._read(sequences)
        outputs = tuple(transcript.completion for transcript in self._transcripts if transcript.completion)
        accepted, rejected = self.drafter.prediction_counts() if self.drafter else (0, 0)
        usage = Usage(
            prompt_tokens=self.prompt.length,
            completion_tokens=sum(len(output.token_ids) for output in outputs),
            cached_tokens=self.cached_tokens or 0,
            accepted_prediction_tokens=accepted,
            rejected_prediction_tokens=rejected,
        )
        result = GenerationResult(**vars(outputs[0]), request_id=self.id, outputs=outputs, usage=usage)
        return StepOutput(
            self.id, self._take_new_text(sequences[0]), result, events if self.wants_events else ()
        )


def _no_token() -> GenerationError:
    return GenerationError("no token can come next: the options rule out all, or the logits are not finite")


class SequenceFactory:
    """Holds what the sequences of one engine share, such as the tokenizer's index for grammars."""

    def __init__(
        self,
        processor: MultiModalProcessor,
        vocab_size: int,
        reasoning: ReasoningParser | None,
        tools: ToolCallParser | None,
    ) -> None:
        self._tokenizer = tokenizer = processor.tokenizer
        self._vocabulary = Vocabulary(tokenizer.backend, control_tokens(processor))
        self._grammars = Grammars(tokenizer, vocab_size, tools)
        self._reasoning = reasoning
        self._thought_end = tokenizer.encode(reasoning.end) if reasoning else []

    def start(self, prompt: PromptTable, settings: RequestSettings) -> list[TokenSequence]:
        """A sequence for each answer to return. A beam search starts from one, and forks it."""
        count = 1 if settings.strategy == "beam_search" else settings.config.num_return_sequences or 1
        matcher = self._grammars.start(settings)
        return [
            self._sequence(prompt, settings, matcher.fork() if matcher else None, index)
            for index in range(count)
        ]

    def _sequence(
        self, prompt: PromptTable, settings: RequestSettings, matcher: Matcher | None, index: int
    ) -> TokenSequence:
        config = settings.config
        skipped = self._vocabulary.skipped(settings)
        text = Detokenizer(self._vocabulary, config.stop or (), skipped, self._thought_end)
        thought = self._thought(prompt, settings)
        random = None
        if settings.strategy == "sampling":
            random = np.random.default_rng(None if config.seed is None else [config.seed % 2**64, index])
        return TokenSequence(prompt, settings, text, thought, matcher, random)

    def _thought(self, prompt: PromptTable, settings: RequestSettings) -> Thought | None:
        """A tracker of the thought, if there is a budget to enforce or a grammar that does not hold in it."""
        config, tags = settings.config, self._reasoning
        budget = config.reasoning_max_tokens
        if budget is None and not settings.has_format and not settings.tool_use.enforced:
            return None
        if tags is None:
            if budget is not None:
                raise OptionError("reasoning_max_tokens needs a reasoning_parser, and this engine has none")
            return None
        is_open = opens_thought(prompt, tags, self._vocabulary)
        if settings.has_format and not is_open:  # under a format, the model cannot open a thought itself
            return None
        if budget is None:  # a thought must leave room for an answer that has a format
            budget = settings.max_new_tokens // 2 if settings.has_format else settings.max_new_tokens
        closing_ids = self._tokenizer.encode((config.reasoning_closing or "") + tags.end)
        return Thought(tags, self._vocabulary, budget, tuple(closing_ids), is_open)
