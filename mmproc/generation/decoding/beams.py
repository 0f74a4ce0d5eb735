"""Beam search, and its diverse form in which groups of beams avoid each other's tokens."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from mmproc.generation.decoding.sequence import Choice, TokenSequence
from mmproc.protocols.config.settings import RequestSettings


def num_choices(settings: RequestSettings) -> int:
    """How many of its best next tokens each beam must offer.

    Each kind of stop can end one candidate for every beam, and as many again must be left to go on.
    """
    return max(2, 1 + len(settings.stop_ids) + len(settings.stop_runs)) * (settings.config.num_beams or 1)


@dataclass
class _Group:
    live: list[TokenSequence]
    """Best first. A live beam's score is its summed log-probability."""
    finished: list[TokenSequence] = field(default_factory=list)
    """Best first. A finished beam's score is divided by its length to the power of the length penalty."""


class BeamSearch:
    """Each group is an ordinary beam search that pays for tokens which earlier groups took in this step."""

    def __init__(self, root: TokenSequence) -> None:
        self._settings = root.settings
        config = root.settings.config
        self._groups = [_Group([root]) for _ in range(config.num_beam_groups or 1)]
        self._size = (config.num_beams or 1) // len(self._groups)
        self._length_penalty = 1.0 if config.length_penalty is None else config.length_penalty

    def advance(self, choices: Mapping[TokenSequence, list[Choice]]) -> list[TokenSequence]:
        """Extend the beams by a token, and return those that go on."""
        taken = Counter[int]()
        for group in self._groups:
            self._extend(group, choices, taken)
            taken.update(beam.token_ids[-1] for beam in group.live)
            if self._is_done(group):
                group.live = []
        return [beam for group in self._groups for beam in group.live]

    def best(self) -> list[TokenSequence]:
        """The finished beams of all groups, best first."""
        return _best_first([beam for group in self._groups for beam in group.finished])

    def _extend(
        self, group: _Group, choices: Mapping[TokenSequence, list[Choice]], taken: Counter[int]
    ) -> None:
        rate = self._settings.config.diversity_rate or 0.0
        candidates = [
            (beam.score + choice.score - rate * taken[choice.token_id], beam, choice)
            for beam in group.live
            for choice in choices[beam]
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        group.live = []
        for rank, (score, parent, choice) in enumerate(candidates):
            at_limit = len(parent.token_ids) + 1 == self._settings.max_new_tokens
            if len(group.live) == self._size or (at_limit and rank == self._size):
                break
            beam = parent.fork()
            beam.append(choice)
            if not beam.finish_reason:
                beam.score = score
                group.live.append(beam)
            elif rank < self._size:
                beam.score = score / len(beam.token_ids) ** self._length_penalty
                group.finished = _best_first([*group.finished, beam])[: self._size]

    def _is_done(self, group: _Group) -> bool:
        """Whether the group has all its finished beams, and `early_stopping` expects none better."""
        if not group.live or len(group.finished) < self._size:
            return False
        early_stopping, best = self._settings.config.early_stopping, group.live[0]
        if early_stopping is True:
            return True
        can_gain = early_stopping == "never" and self._length_penalty > 0
        length = self._settings.max_new_tokens if can_gain else len(best.token_ids)
        return bool(best.score / length**self._length_penalty <= group.finished[-1].score)


def _best_first(beams: list[TokenSequence]) -> list[TokenSequence]:
    return sorted(beams, key=lambda beam: -beam.score)
