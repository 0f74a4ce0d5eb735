"""Starts a request's sequences, each with the detokenizer, grammar, thought and generator that it needs."""

from __future__ import annotations

import numpy as np

from mmproc.errors import OptionError
from mmproc.generation.decoding.controls import control_tokens
from mmproc.generation.decoding.detokenizer import Detokenizer, Vocabulary
from mmproc.generation.decoding.grammar import Grammars, Matcher
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.sequence import Sequence
from mmproc.generation.decoding.thought import Thought, opens_thought
from mmproc.generation.parsers import ReasoningParser, ToolCallParser
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.settings import RequestSettings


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

    def start(self, prompt: PromptTable, settings: RequestSettings) -> list[Sequence]:
        """A sequence for each answer to return. A beam search starts from one, and forks it."""
        count = 1 if settings.strategy == "beam_search" else settings.config.num_return_sequences or 1
        matcher = self._grammars.start(settings)
        return [
            self._sequence(prompt, settings, matcher.fork() if matcher else None, index)
            for index in range(count)
        ]

    def _sequence(
        self, prompt: PromptTable, settings: RequestSettings, matcher: Matcher | None, index: int
    ) -> Sequence:
        config = settings.config
        skipped = self._vocabulary.skipped(settings)
        text = Detokenizer(self._vocabulary, config.stop or (), skipped, self._thought_end)
        thought = self._thought(prompt, settings)
        random = None
        if settings.strategy == "sampling":
            random = np.random.default_rng(None if config.seed is None else [config.seed % 2**64, index])
        return Sequence(prompt, settings, text, thought, matcher, random)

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
