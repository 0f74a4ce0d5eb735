"""Drafts: guesses at an answer's next few tokens, which one step checks together. No tensors.

A draft is the text that a grammar forces, or else what follows the answer's last tokens in a *source*: the
request's `prediction`, the text layer of its pages, or the prompt and the answer themselves. Each token comes
with its chance of being accepted, and a step takes those that are likely enough to pay for their rows.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.generation.decoding.sequence import TokenSequence
from mmproc.inputs import Ints

# The chance that a source has the next token too, after 1, 2, ... tokens have matched. Each answer starts
# from these, and learns its own.
_COPY_CHANCES = (0.3, 0.6, 0.8, 0.85, 0.9, 0.9, 0.9, 0.95)
_REPEAT_CHANCES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
_FIRST_TRIALS = 6  # what those chances count for
_MOST_TRIALS = 64  # beyond these, the earliest fade
_USUAL_TRIALS = 2  # what the chance for a match's length counts for, beside the record after one token
_LOOKUP_TOKENS = 4
_IN_PLACE_TOKENS = 3  # a match of this length shows where the answer is in a text that it copies
_LEAST_TOKENS = 0.35  # that a step's drafts must promise: on a CPU the first extra row costs up to a fifth
_OPEN_END_CHANCE = 0.7  # of the last token of forced text, which the model may join to what follows


class Guess(NamedTuple):
    """One token of a draft."""

    token_id: int
    chance: float
    """That it is accepted, and so all those before it."""


def _as_string(token_ids: Sequence[int] | Ints) -> str:
    """A character for each token, so that `str.find` looks up n-grams with no index to build or keep."""
    return np.asarray(token_ids, "<u4").tobytes().decode("utf-32-le", "surrogatepass")


class _Source:
    """Tokens that the answer may copy in order, and where in them it seems to be."""

    def __init__(self, tokens: str, chances: Sequence[float] = _COPY_CHANCES) -> None:
        self.tokens = tokens
        self.cursor = 0
        self.matched = 0
        """How many of the answer's last tokens stand before the cursor. With none, there is no guess."""
        self.foreseen: set[int] = set()
        """The offsets of the tokens that it guessed right."""
        self._last_in_place = 0
        self._after: dict[str, tuple[int, int]] = {}  # by token: the right guesses after it, and all
        self._chances = list(chances)
        self._trials = [_FIRST_TRIALS] * len(chances)

    def follow(self, history: str) -> None:
        """Take the last token of the prompt and the answer. Every guess is scored, drafted or not."""
        is_right = self.matched > 0 and self.tokens.startswith(history[-1], self.cursor)
        if self.matched:
            self._score(is_right)
        if is_right:
            self.foreseen.add(self.cursor)
            self.cursor += 1
            self.matched += 1
        else:
            self._look_up(history)
        if self.matched >= _IN_PLACE_TOKENS:
            self._last_in_place = self.cursor

    def chance(self, ahead: int = 0) -> float:
        """Of the token that is so far past the cursor, if those before it are right.

        It depends on the token before, too. In `<loc_12><loc_34>`, what follows `_` is never known.
        """
        if not self.matched or self.cursor == len(self.tokens):
            return 0.0
        usual = self._chances[min(self.matched + ahead, len(self._chances)) - 1]
        right, trials = self._after.get(self.tokens[self.cursor + ahead - 1 : self.cursor + ahead], (0, 0))
        return (right + usual * _USUAL_TRIALS) / (trials + _USUAL_TRIALS)

    def continuation(self, count: int) -> str:
        return self.tokens[self.cursor : self.cursor + count]

    def _score(self, is_right: bool) -> None:
        index = min(self.matched, len(self._chances)) - 1
        self._trials[index] = min(self._trials[index] + 1, _MOST_TRIALS)
        self._chances[index] += (is_right - self._chances[index]) / self._trials[index]
        before = self.tokens[self.cursor - 1 : self.cursor]
        right, trials = self._after.get(before, (0, 0))
        self._after[before] = right + is_right, trials + 1

    def _look_up(self, history: str) -> None:
        """Move to the end of the longest match of the history's last tokens."""
        self.matched = 0
        for length in range(1, min(_LOOKUP_TOKENS, len(history)) + 1):
            start = self._find(history[-length:])
            if start < 0:
                break
            self.cursor, self.matched = start + length, length

    def _find(self, ngram: str) -> int:
        start = self.tokens.find(ngram, self._last_in_place)
        return start if start >= 0 else self.tokens.rfind(ngram)


class _History(_Source):
    """The prompt and the answer so far, in which the latest match counts."""

    def follow(self, history: str) -> None:
        self.tokens = history
        super().follow(history)

    def continuation(self, count: int) -> str:
        """What has repeated up to the present goes on repeating."""
        return (super().continuation(count) * count)[:count]

    def _find(self, ngram: str) -> int:
        return self.tokens.rfind(ngram, 0, -1)


class Drafter:
    """Guesses how one sequence goes on."""

    def __init__(self, sequence: TokenSequence, tokenizer: Tokenizer, vocab_size: int) -> None:
        def source(text: str) -> _Source:
            return _Source(_as_string([each for each in tokenizer.encode(text) if each < vocab_size]))

        self._sequence, self._vocab_size = sequence, vocab_size
        self._history = _History(_as_string(sequence.prompt.token_ids), _REPEAT_CHANCES)
        self._prediction = source(sequence.settings.config.prediction or "")
        self._prediction.matched = _IN_PLACE_TOKENS  # the answer is expected to start as it does
        pages = source(" ".join(item.text_layer for item in sequence.prompt.items if item.text_layer))
        self._sources = [each for each in (self._prediction, pages, self._history) if each.tokens]

    def guess(self, most: int, least_chance: float) -> list[Guess]:
        """Up to `most` tokens, each likelier than `least_chance`."""
        sequence = self._sequence
        most = min(most, sequence.settings.max_new_tokens - len(sequence.token_ids) - 1)
        certain, open_end = sequence.forced_text()
        guesses = [Guess(each, 1.0) for each in certain]
        guesses += [Guess(each, _OPEN_END_CHANCE) for each in open_end if least_chance < _OPEN_END_CHANCE]
        if guesses and all(each.token_id < self._vocab_size for each in guesses):
            return guesses[:most]

        self._catch_up()
        source = max(self._sources, key=_Source.chance)
        guesses, chance = [], 1.0
        for ahead, token in enumerate(source.continuation(most)):
            chance *= source.chance(ahead)
            if chance <= least_chance:
                break
            guesses.append(Guess(ord(token), chance))
        return guesses

    def prediction_counts(self) -> tuple[int, int]:
        """How many of the prediction's tokens the answer has followed, and how many it has not."""
        if self._prediction.tokens:
            self._catch_up()
        accepted = len(self._prediction.foreseen)
        return accepted, len(self._prediction.tokens) - accepted

    def _catch_up(self) -> None:
        history = self._history.tokens
        for token_id in self._sequence.token_ids[len(history) - self._sequence.prompt.length :]:
            history += chr(token_id)
            for source in self._sources:
                source.follow(history)


KeyT = TypeVar("KeyT", bound=Hashable)


def share_rows(
    drafters: Mapping[KeyT, Drafter], num_rows: int, most_rows: int, fixed_cost: float, least_gain: float = 0
) -> dict[KeyT, list[int]]:
    """The drafts with which a step of `num_rows` tokens is expected to write the most tokens for its time.

    A step takes as long as its rows and `fixed_cost` more, and a guess pays if its chance is above the step's
    tokens for each such row. With a fixed cost of 8, that is 1 / 9 for one sequence, and 24 / 32 for 24.
    There are none unless they promise a share of `least_gain` more tokens.
    """
    room, tokens, cost = most_rows - num_rows, float(num_rows), fixed_cost + num_rows
    if room <= 0:
        return {}
    guesses = [
        (key, each) for key, drafter in drafters.items() for each in drafter.guess(room, tokens / cost)
    ]
    guesses.sort(key=lambda pair: -pair[1].chance)  # it is stable, so each draft stays in order
    drafts: dict[KeyT, list[int]] = {}
    for key, (token_id, chance) in guesses[:room]:
        if chance <= tokens / cost:
            break
        drafts.setdefault(key, []).append(token_id)
        tokens += chance
        cost += 1
    return drafts if tokens - num_rows > max(num_rows * least_gain, _LEAST_TOKENS) else {}
