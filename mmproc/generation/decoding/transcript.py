"""Reads one sequence as it grows, into events and at last a `Completion`."""

from __future__ import annotations

import codecs
from bisect import bisect_left
from collections import deque
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.generation.decoding.detokenizer import Vocabulary
from mmproc.generation.decoding.sequence import Choice, TokenSequence, opens_thought
from mmproc.generation.events import (
    ChoiceEnd,
    ChoiceEvent,
    LogprobsDelta,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)
from mmproc.generation.parsers import AnswerReader, Part, ReasoningParser, ToolCallParser, reader_class
from mmproc.protocols.results import Completion, TokenLogprob, ToolCall


class _Group(NamedTuple):
    """The fewest tokens that spell whole characters: those from `start` to `end` of the answer's text."""

    tokens: list[TokenLogprob]
    start: int
    end: int


class ContentLogprobs:
    """Gives the tokens whose bytes join to the content. One that is partly in it is cut to that part.

    In "<think>a</think>" + "\\n\\nYes" + "!!" with the stop string "!!", that is one token with b"Yes".
    """

    def __init__(self) -> None:
        self._groups: deque[_Group] = deque()
        self._loose: list[TokenLogprob] = []
        self._grouped = 0  # characters
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._content: list[range] = []

    def add_token(self, token: TokenLogprob, end: int) -> None:
        """The next token. With it, the answer's text has `end` settled characters."""
        self._loose.append(token)
        self._utf8.decode(token.bytes)
        unfinished_character, _ = self._utf8.getstate()
        if end > self._grouped and not unfinished_character:
            self._close_group(end)

    def add_content(self, start: int, end: int) -> None:
        """The next characters of the text that are content."""
        if self._content and self._content[-1].stop == start:
            start = self._content.pop().start
        self._content.append(range(start, end))

    def take(self, text: str) -> list[TokenLogprob]:
        """The new tokens that end within the content so far."""
        tokens = []
        while self._groups and self._content and self._groups[0].end <= self._content[-1].stop:
            tokens += self._in_content(self._groups.popleft(), text)
        return tokens

    def take_rest(self, text: str, was_cut: bool) -> list[TokenLogprob]:
        """At the answer's end. `was_cut` says that the last tokens go past the text, into a stop string."""
        self._close_group(len(text) + 1 if was_cut else len(text))
        return [token for group in self._groups for token in self._in_content(group, text)]

    def _close_group(self, end: int) -> None:
        self._groups.append(_Group(self._loose, self._grouped, end))
        self._loose, self._grouped = [], end

    def _in_content(self, group: _Group, text: str) -> list[TokenLogprob]:
        spans = [span for span in self._content if span.start < group.end and span.stop > group.start]
        if not spans:
            return []
        start, end = max(group.start, spans[0].start), min(group.end, spans[-1].stop)
        raw = b"".join(token.bytes for token in group.tokens)
        first = len(text[group.start : start].encode())
        if group.start == 0 and _leading_spaces(raw) > _leading_spaces(text[: group.end].encode()):
            first += 1  # some tokenizers drop the space that starts a text
        last = len(raw) if end == group.end else first + len(text[start:end].encode())

        kept, offset = [], 0
        for token in group.tokens:
            if part := token.bytes[max(first - offset, 0) : max(last - offset, 0)]:
                kept.append(replace(token, token=part.decode(errors="replace"), bytes=part))
            offset += len(token.bytes)
        return kept


def _leading_spaces(data: bytes) -> int:
    return len(data) - len(data.lstrip(b" "))


class Transcript:
    """Turns a sequence's new tokens into events, and the finished sequence into a `Completion`.

    The events add up to the completion, whether `update` is called after each token or once at the end.

    The sequence's text lacks the special tokens that it skips. Those that are the parsers' tags are put
    back for the reader alone.
    """

    def __init__(
        self,
        sequence: TokenSequence,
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
        self._reasoning_tokens = 0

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
            earlier_tokens = bisect_left(self._sequence.text.ends, start + len(text))
            self._reasoning_tokens = min(earlier_tokens + 1, self._num_tokens)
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
            reasoning_tokens=self._reasoning_tokens,
        )


class CompletionBuilder:
    """Applies one engine's parsers to its answers."""

    def __init__(
        self, tokenizer: Tokenizer, reasoning: ReasoningParser | None, tools: ToolCallParser | None
    ) -> None:
        self._vocabulary = Vocabulary(tokenizer.backend)
        self._reasoning = reasoning
        self._tools = tools
        markers = [marker for parser in (reasoning, tools) if parser for marker in parser.markers]
        self._tag_ids = {token_id for marker in markers for token_id in tokenizer.encode(marker)}

    def transcript(self, sequence: TokenSequence, index: int) -> Transcript:
        """For the sequence that becomes the result's `outputs[index]`.

        In a JSON answer, and in a call that the model was made to write, a tag is only text in a string.
        """
        settings, use = sequence.settings, sequence.settings.tool_use
        thoughts, calls = self._reasoning, self._tools
        in_thought = thoughts is not None and opens_thought(sequence.prompt, thoughts, self._vocabulary)
        if settings.has_format and not in_thought:
            thoughts = None
        if calls and not use.functions and (use.mode == "none" or settings.has_format or calls.needs_tools):
            calls = None
        reader = reader_class(thoughts, calls)(thoughts, calls, use.functions, in_thought)
        return Transcript(sequence, index, reader, self._vocabulary, self._tag_ids)
