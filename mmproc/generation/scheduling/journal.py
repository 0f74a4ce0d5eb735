"""A request with a record of its steps, from which it can be made again after an interrupt."""

from __future__ import annotations

from collections.abc import Callable

from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.decoding.sequence import Choice
from mmproc.generation.events import StepOutput


class JournalledRequest:
    """Taking a token changes a sequence's text, grammar and counts, and Ctrl-C can fall between any two.

    So a step's choices are written down before they are taken, and marked as taken afterwards.
    """

    def __init__(self, start: Callable[[], EngineRequest]) -> None:
        self.request = start()
        self.id = self.request.id
        self._start = start
        self._generators = [sequence.random for sequence in self.request.live]
        self._steps: list[list[list[Choice]]] = []
        self._num_taken = 0

    @property
    def wants_events(self) -> bool:
        return self.request.wants_events

    @wants_events.setter
    def wants_events(self, wanted: bool) -> None:
        self.request.wants_events = wanted

    @property
    def has_open_step(self) -> bool:
        """Whether the last step that was written down may be taken only in part."""
        return self._num_taken < len(self._steps)

    def open_step(self, choices: list[list[Choice]]) -> None:
        self._steps.append(choices)

    def take_step(self) -> StepOutput | None:
        return self.request.advance(self._steps[-1])

    def close_step(self) -> None:
        self._num_taken = len(self._steps)

    def rewind(self) -> None:
        """Replace `request` with a new one that has taken every step but the open one."""
        request = self._start()
        request.wants_events = self.request.wants_events
        request.cached_tokens = self.request.cached_tokens
        request.reuses_pages = self.request.reuses_pages
        for sequence, generator in zip(request.live, self._generators, strict=True):
            sequence.random = generator  # it has made the draws for these steps
        for choices in self._steps[:-1]:
            request.advance(choices)
        self.request = request
