"""A request in flight: how it takes a step's choices, and what it returns."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from mmproc.errors import GenerationError
from mmproc.generation.decoding.beams import BeamSearch
from mmproc.generation.decoding.completions import CompletionBuilder
from mmproc.generation.decoding.sequence import Choice, Sequence
from mmproc.generation.decoding.transcript import Transcript
from mmproc.generation.events import ChoiceEvent, StepOutput
from mmproc.protocols.config.settings import num_sequences
from mmproc.protocols.results import GenerationResult, Usage


class EngineRequest:
    """One prompt and its sequences. The `live` ones are scheduled together, and gain a token together."""

    def __init__(
        self,
        request_id: Hashable,
        sequences: list[Sequence],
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
        return StepOutput(self.id, piece, events=events) if piece or events else None

    def _read(self, sequences: list[Sequence]) -> tuple[ChoiceEvent, ...]:
        """What is new in the sequences that are to be returned."""
        if not self._transcripts:
            self._transcripts = [self._completions.transcript(each, i) for i, each in enumerate(sequences)]
        return tuple(event for transcript in self._transcripts for event in transcript.update())

    def _take_new_text(self, sequence: Sequence) -> str:
        new_pieces = sequence.text.pieces[self._pieces_sent :]
        self._pieces_sent += len(new_pieces)
        return "".join(new_pieces)

    def _finish(self, sequences: list[Sequence]) -> StepOutput:
        if not sequences:
            raise _no_token()
        events = self._read(sequences)
        outputs = tuple(transcript.completion for transcript in self._transcripts if transcript.completion)
        usage = Usage(
            prompt_tokens=self.prompt.length,
            completion_tokens=sum(len(output.token_ids) for output in outputs),
            cached_tokens=self.cached_tokens or 0,
        )
        result = GenerationResult(**vars(outputs[0]), request_id=self.id, outputs=outputs, usage=usage)
        return StepOutput(
            self.id, self._take_new_text(sequences[0]), result, events if self.wants_events else ()
        )


def _no_token() -> GenerationError:
    return GenerationError("no token can come next: the options rule out all, or the logits are not finite")
