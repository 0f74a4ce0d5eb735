"""Picks out the log-probabilities of an answer's content, from those of all its tokens."""

from __future__ import annotations

import codecs
from collections import deque
from dataclasses import replace
from typing import NamedTuple

from mmproc.protocols.results import TokenLogprob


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
