"""One growing answer: its tokens, its pages, its thought, and the rules on what may come next."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmproc.generation.decoding.detokenizer import Detokenizer, Vocabulary
from mmproc.generation.decoding.grammar import Matcher
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.parsers import ReasoningParser
from mmproc.protocols.config.settings import RequestSettings
from mmproc.protocols.loops import CHECK_EVERY, ending_loop
from mmproc.protocols.results import FinishReason

_TAG_TOKENS = 32  # more than a start tag and the blanks after it take


def opens_thought(prompt: PromptTable, tags: ReasoningParser, vocabulary: Vocabulary) -> bool:
    """Whether the prompt ends with the start tag, so that the answer begins inside a thought."""
    ending = vocabulary.decode(prompt.token_ids[-_TAG_TOKENS:].tolist())
    return ending.rstrip().endswith(tags.start)


@dataclass(frozen=True)
class Thought:
    """Where one sequence stands: before its thought, in it, or past it. A tag may be one token or several."""

    tags: ReasoningParser
    vocabulary: Vocabulary
    budget: int
    closing_ids: tuple[int, ...]
    """What is written for the model once the thought has `budget` tokens."""
    is_open: bool
    is_over: bool = False
    length: int = 0
    """Tokens since the thought opened."""
    tail: str = ""
    """The latest text, which may hold the first part of a tag."""

    def after(self, token_id: int) -> Thought:
        """The state after one more token."""
        text = self.tail + self.vocabulary.decode([token_id])
        tag = self.tags.end if self.is_open else self.tags.start
        if tag in text:
            return replace(self, is_open=not self.is_open, is_over=self.is_open, tail="")
        length = self.length + 1 if self.is_open else self.length
        return replace(self, length=length, tail=text[-len(tag) :])

    def forced(self) -> tuple[int, ...]:
        """The closing's next token once the budget is spent, and until then none."""
        if not self.is_open or self.length < self.budget:
            return ()
        written = self.length - self.budget
        return self.closing_ids[written : written + 1]


class Choice(NamedTuple):
    """A possible next token."""

    token_id: int
    score: float
    """After penalties and constraints. For beam search, a log-probability."""
    logprob: float = 0.0
    """The model's own, if the request asks for it."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest tokens at this position, as ids with their log-probabilities."""


class TokenSequence:
    """A prompt and the answer so far. `forced`, `banned` and `allowed` say which token may come next."""

    def __init__(
        self,
        prompt: PromptTable,
        settings: RequestSettings,
        text: Detokenizer,
        thought: Thought | None = None,
        matcher: Matcher | None = None,
        random: np.random.Generator | None = None,
    ) -> None:
        self.prompt = prompt
        self.settings = settings
        self.text = text
        self.token_ids: list[int] = []
        self.counts: dict[int, int] = {}  # how often the answer has each token
        self.choices: list[Choice] = []  # kept only for logprobs
        self.score = 0.0
        self.finish_reason: FinishReason | None = None
        self.length = prompt.length

        self.pages: list[int] = []
        self.window_pages: list[int] = []
        self.state: int | None = None  # its slot of recurrent state
        self.page_keys: list[bytes] = []
        self.computed = 0  # tokens whose KV is in `pages`

        self._thought = thought
        self._matcher = matcher
        self.random = random
        self._noise: dict[int, NDArray[np.float32]] = {}  # by the length that it is drawn at

    def fork(self) -> TokenSequence:
        """A beam that goes its own way from here. The scheduler counts its claim on the pages."""
        twin = copy.copy(self)
        twin.token_ids = self.token_ids.copy()
        twin.counts = self.counts.copy()
        twin.choices = self.choices.copy()
        twin.pages = self.pages.copy()
        twin.window_pages = self.window_pages.copy()
        twin.page_keys = self.page_keys.copy()
        twin.text = self.text.fork()
        twin._matcher = self._matcher.fork() if self._matcher else None
        return twin

    def if_accepted(self, draft: list[int]) -> list[TokenSequence]:
        """For each token of a draft, the sequence as it would be after it: something to choose for ahead.

        From a token that the format rules out or that ends the answer, they are stand-ins of no meaning.
        """
        futures = [self]
        for token_id in draft:
            bits = futures[-1].allowed()
            if bits is not None and not bits[token_id // 8] >> token_id % 8 & 1:
                break
            twin = futures[-1].fork()
            twin._noise = {}  # for `append` to spend
            twin.append(Choice(token_id, 0.0))
            twin._noise = self._noise  # so each length gets the same draws, whoever asks first
            if twin.finish_reason:
                break
            futures.append(twin)
        return futures[1:] + futures[-1:] * (len(draft) + 1 - len(futures))

    def append(self, choice: Choice) -> None:
        """Take the next token, and set `finish_reason` if it ends the answer."""
        settings, token_id = self.settings, choice.token_id
        self._noise.pop(self.length, None)
        self.token_ids.append(token_id)
        self.length += 1
        self.counts[token_id] = self.counts.get(token_id, 0) + 1
        if settings.config.logprobs is not None:
            self.choices.append(choice)
        at_limit = len(self.token_ids) >= settings.max_new_tokens
        if self._matcher and not self._thinking and not (at_limit and settings.forced_last):
            self._matcher.push(token_id)
        if self._thought and not self._thought.is_over:
            self._thought = self._thought.after(token_id)

        may_stop = len(self.token_ids) > settings.min_new_tokens
        self.text.push(token_id, may_stop)
        ended_run = may_stop and any(self.token_ids[-len(run) :] == run for run in settings.stop_runs)
        if self.text.stopped or ended_run or token_id in settings.stop_ids:
            self.finish_reason = "stop"
        if at_limit and (not self.finish_reason or token_id in settings.forced_last):
            self.finish_reason = "length"
        if settings.config.stop_loops and may_stop and not self.finish_reason and self._is_looping():
            self.finish_reason = "repetition"
        if self.finish_reason:
            self.text.finish()

    def _is_looping(self) -> bool:
        return len(self.token_ids) % CHECK_EVERY == 0 and ending_loop("".join(self.text.pieces)) is not None

    @property
    def _thinking(self) -> bool:
        """Whether the prompt opened a thought that goes on. A format holds for what follows it."""
        return self._thought is not None and self._thought.is_open

    def forced(self) -> tuple[int, ...]:
        """The only tokens that may come next, whatever else applies; empty if there is no such rule."""
        settings, count = self.settings, len(self.token_ids)
        if settings.forced_last and count == settings.max_new_tokens - 1:
            return settings.forced_last
        if settings.forced_first and not count:
            return settings.forced_first
        return self._thought.forced() if self._thought else ()

    def banned(self) -> list[int]:
        """Tokens that may not come next. As in transformers, the prompt counts as their context."""
        settings = self.settings
        banned: list[int] = []
        too_soon = len(self.token_ids) < settings.min_new_tokens
        if self._matcher:  # a format wins over the least length
            too_soon = self._thinking or (too_soon and not self._matcher.is_over)
        if too_soon:
            banned += settings.stop_ids
        for length, endings in settings.bad_endings.items():
            banned += endings.get(self._last(length), ())
        size = settings.config.no_repeat_ngram_size
        if size and size <= self.length:
            banned += self._ngram_endings(size)
        return banned

    def allowed(self) -> NDArray[np.uint8] | None:
        """The format's bit mask over the vocabulary, if one holds now."""
        return self._matcher.allowed() if self._matcher and not self._thinking else None

    def forced_text(self) -> tuple[list[int], list[int]]:
        """The text that the format leaves no choice in: see `Matcher.forced_text`."""
        return self._matcher.forced_text() if self._matcher and not self._thinking else ([], [])

    def noise(self, size: int) -> NDArray[np.float32]:
        """Exponential draws for the next token. A step that is tried again gets the same ones."""
        if self.length not in self._noise:
            assert self.random is not None
            self._noise[self.length] = self.random.standard_exponential(size, np.float32)
        return self._noise[self.length]

    def _ngram_endings(self, size: int) -> list[int]:
        """The tokens that would complete an n-gram of this size for a second time."""
        ids = np.concatenate([self.prompt.token_ids, np.array(self.token_ids, np.int64)])
        ngrams = np.lib.stride_tricks.sliding_window_view(ids, size)
        starts_alike = (ngrams[:, :-1] == ids[self.length - size + 1 :]).all(axis=1)
        endings: list[int] = ngrams[starts_alike, -1].tolist()
        return endings

    def _last(self, count: int) -> tuple[int, ...]:
        """The last `count` tokens, reaching back into the prompt if need be."""
        start = self.length - count
        generated = self.token_ids[max(start - self.prompt.length, 0) :]
        return (*self.prompt.token_ids[max(start, 0) :].tolist(), *generated)
