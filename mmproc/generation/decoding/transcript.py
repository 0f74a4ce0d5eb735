"""Reads one sequence as it grows, into events and at last a `Completion`."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection

from mmproc.generation.decoding.detokenizer import Vocabulary
from mmproc.generation.decoding.logprobs import ContentLogprobs
from mmproc.generation.decoding.sequence import Choice, Sequence
from mmproc.generation.events import (
    ChoiceEnd,
    ChoiceEvent,
    LogprobsDelta,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from mmproc.generation.parsers import AnswerReader, Part
from mmproc.protocols.results import Completion, TokenLogprob, ToolCall


class Transcript:
    """Turns a sequence's new tokens into events, and the finished sequence into a `Completion`.

    The events add up to the completion, whether `update` is called after each token or once at the end.

    The sequence's text lacks the special tokens that it skips. Those that are the parsers' tags are put
    back for the reader alone.
    """

    def __init__(
        self,
        sequence: Sequence,
        index: int,
        reader: AnswerReader,
        vocabulary: Vocabulary,
        tag_ids: Collection[int],
    ) -> None:
        self.completion: Completion | None = None
        """Set by the update that finds the sequence finished."""
        self._sequence = sequence
        self._index = index
        self._reader = reader
        self._vocabulary = vocabulary
        self._tag_ids = tag_ids
        self._num_tokens = self._num_pieces = 0  # how many of the sequence's tokens and pieces are read
        self._text = ""
        self._tags: deque[tuple[int, str]] = deque()  # (offset in `_text`, tag) to put back
        # Maps the reader's text, which has the tags, to `_text`. For "a<t>b" it is [0, 1, 1, 1, 1].
        self._offsets: list[int] = []
        self._logprobs: list[TokenLogprob] = []
        self._content_logprobs = ContentLogprobs()
        self._events: list[ChoiceEvent] = []
        self._num_calls = 0

    def update(self) -> list[ChoiceEvent]:
        """The events for what the sequence has gained."""
        if self.completion:
            return []
        sequence, num_events = self._sequence, len(self._events)
        is_last = sequence.finish_reason is not None
        self._read_tokens()
        for part in self._reader.feed(self._read_text(), last=is_last):
            self._add(part)

        tokens = self._content_logprobs.take(self._text)
        if is_last:
            tokens += self._content_logprobs.take_rest(self._text, sequence.text.stopped)
        if tokens:
            self._events.append(LogprobsDelta(self._index, tuple(tokens)))
        if is_last:
            self.completion = self._completed()
            self._events.append(ChoiceEnd(self._index, self.completion))
        return self._events[num_events:]

    def _read_tokens(self) -> None:
        sequence = self._sequence
        for step in range(self._num_tokens, len(sequence.token_ids)):
            token_id, end = sequence.token_ids[step], sequence.text.ends[step]
            is_skipped = token_id in sequence.text.skipped
            if is_skipped and token_id in self._tag_ids:
                self._tags.append((end, self._vocabulary.decode([token_id])))
            if sequence.choices:
                self._logprobs.append(self._logprob(sequence.choices[step]))
                if not is_skipped:
                    self._content_logprobs.add_token(self._logprobs[-1], end)
        self._num_tokens = len(sequence.token_ids)

    def _read_text(self) -> str:
        """The text that the sequence has gained, with the skipped tags put back in."""
        pieces, start = self._sequence.text.pieces, len(self._text)
        self._text += "".join(pieces[self._num_pieces :])
        self._num_pieces = len(pieces)
        tagged = ""
        while self._tags and self._tags[0][0] <= len(self._text):
            offset, tag = self._tags.popleft()
            offset = max(offset, start)
            tagged += self._text[start:offset] + tag
            self._offsets += [*range(start, offset), *[offset] * len(tag)]
            start = offset
        self._offsets += range(start, len(self._text))
        return tagged + self._text[start:]

    def _add(self, part: Part) -> None:
        if isinstance(part, ToolCall):
            self._events.append(ToolCallDelta(self._index, self._num_calls, part))
            self._num_calls += 1
            return
        if part.start is None:
            text, start = part.text, self._text.rfind(part.text)
        else:  # taken from the text itself, so without any tag that turned out to mark nothing
            start = self._offset(part.start)
            text = self._text[start : self._offset(part.start + len(part.text))]
        if text and part.kind == "reasoning":
            self._events.append(ReasoningDelta(self._index, text))
        elif text:
            self._events.append(TextDelta(self._index, text))
            if start >= 0:
                self._content_logprobs.add_content(start, start + len(text))

    def _offset(self, tagged_offset: int) -> int:
        return self._offsets[tagged_offset] if tagged_offset < len(self._offsets) else len(self._text)

    def _logprob(self, choice: Choice) -> TokenLogprob:
        top = tuple(self._token(token_id, logprob) for token_id, logprob in choice.top)
        return self._token(choice.token_id, choice.logprob, top)

    def _token(self, token_id: int, logprob: float, top: tuple[TokenLogprob, ...] = ()) -> TokenLogprob:
        raw = self._vocabulary.token_bytes(token_id)
        return TokenLogprob(token_id, raw.decode(errors="replace"), logprob, top, raw)

    def _completed(self) -> Completion:
        sequence, events = self._sequence, self._events
        assert sequence.finish_reason
        wants_logprobs = sequence.settings.config.logprobs is not None
        reasoning = "".join(event.text for event in events if isinstance(event, ReasoningDelta))
        of_content = [
            token for event in events if isinstance(event, LogprobsDelta) for token in event.logprobs
        ]
        return Completion(
            text=self._text,
            token_ids=sequence.token_ids,
            finish_reason=sequence.finish_reason,
            content="".join(event.text for event in events if isinstance(event, TextDelta)),
            reasoning=reasoning if self._reader.has_thought else None,
            tool_calls=tuple(event.call for event in events if isinstance(event, ToolCallDelta)),
            logprobs=self._logprobs if wants_logprobs else None,
            score=sequence.score if sequence.settings.strategy == "beam_search" else None,
            content_logprobs=of_content if wants_logprobs else None,
        )
