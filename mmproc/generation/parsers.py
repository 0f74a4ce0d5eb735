"""Parses an answer into its thought, its tool calls and its content, as the text comes.

A `ReasoningParser` and a `ToolCallParser` say how a model writes these. Subclass either, and pass it to the
engine. The families subclass them too, so the two are defined below both, in `protocols/formats/`.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Literal, NamedTuple

from mmproc.protocols.formats.calls import ToolCallParser
from mmproc.protocols.formats.functions import Functions, ToolCall
from mmproc.protocols.formats.thoughts import ReasoningParser

__all__ = ["ReasoningParser", "ToolCall", "ToolCallParser"]

Kind = Literal["content", "reasoning"]


class Stretch(NamedTuple):
    """Text of one kind."""

    kind: Kind
    text: str
    start: int | None
    """Its offset in the answer. None where a parser's own `split` made it."""


Part = Stretch | ToolCall


class AnswerReader:
    """Gives each part of one answer once it is certain. However the text is cut up, the parts join alike.

    Blanks around the thought are dropped, as are those that a thought or a call leaves at the content's
    start, and those at the end of a content that has calls.
    """

    def __init__(
        self,
        thoughts: ReasoningParser | None,
        calls: ToolCallParser | None,
        functions: Functions,
        in_thought: bool = False,
    ) -> None:
        self.has_thought = in_thought
        self._thoughts = thoughts
        self._calls = calls
        self._functions = functions
        self._kind: Kind = "reasoning" if in_thought else "content"
        self._text = ""  # what is not sorted yet
        self._offset = 0  # of `_text` in the answer
        self._tried = 0  # the length of `_text` when the call at its start last proved unfinished
        self._has_calls = False
        self._begun: set[Kind] = set()
        self._blanks: dict[Kind, list[Stretch]] = {"content": [], "reasoning": []}
        self._parts: list[Part] = []

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        """The parts that this text settles."""
        self._text += text
        while self._advance(last):
            pass
        if last and not self._has_calls and ("content" in self._begun or not self.has_thought):
            self._parts += self._blanks["content"]
        parts, self._parts = self._parts, []
        return parts

    def _advance(self, last: bool) -> bool:
        """Sort the text up to and through the next tag. False when more text is needed."""
        tags = self._expected_tags()
        found = [(self._text.find(tag), tag) for tag in tags if tag in self._text]
        if not found:
            self._release(len(self._text) if last else possible_start(tags, self._text))
            return False
        position, tag = min(found)
        self._release(position)
        if self._kind == "content" and self._calls and tag == self._calls.start:
            return self._take_calls(self._calls, last)
        assert self._thoughts
        self._consume(len(tag))
        if self._kind == "reasoning":
            self._kind = "content"
        elif tag == self._thoughts.start:
            self._kind, self.has_thought = "reasoning", True
        return True

    def _expected_tags(self) -> list[str]:
        if self._thoughts and self._kind == "reasoning":
            return [self._thoughts.end]
        tags = [self._calls.start] if self._calls else []
        if self._thoughts:
            tags += self._thoughts.answer_tags if self.has_thought else [self._thoughts.start]
        return tags

    def _take_calls(self, parser: ToolCallParser, last: bool) -> bool:
        may_be_whole = last or parser.end in self._text[max(self._tried - len(parser.end), 0) :]
        found = parser.read_at(self._text, 0, self._functions) if may_be_whole else None
        if found:
            calls, length = found
            self._parts += calls
            self._has_calls = True
            self._consume(length)
        elif last:  # a malformed call stays in the content
            self._release(len(parser.start))
        else:
            self._tried = len(self._text)
            return False
        self._tried = 0
        return True

    def _release(self, length: int) -> None:
        """Give the next characters, but hold back blanks until it is known that text follows them."""
        kind, start, text = self._kind, self._offset, self._text[:length]
        self._consume(length)
        if kind not in self._begun and (self.has_thought or self._has_calls):
            self._blanks[kind].clear()
            start += len(text) - len(text.lstrip())
            text = text.lstrip()
        if solid := text.rstrip():
            self._parts += [*self._blanks[kind], Stretch(kind, solid, start)]
            self._blanks[kind].clear()
            self._begun.add(kind)
        if blanks := text[len(solid) :]:
            self._blanks[kind].append(Stretch(kind, blanks, start + len(solid)))

    def _consume(self, length: int) -> None:
        self._text = self._text[length:]
        self._offset += length


class WholeAnswerReader(AnswerReader):
    """For parsers with a `split` of their own, which needs all the text."""

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        self._text += text
        if not last:
            return []
        thought, rest = None, self._text
        if self._thoughts:
            thought, rest = self._thoughts.split(self._thoughts.start + rest if self.has_thought else rest)
        calls, rest = self._calls.split(rest) if self._calls else ([], rest)
        self.has_thought = thought is not None
        if thought is None and not calls:
            return [Stretch("content", self._text, 0)]
        return [Stretch("reasoning", thought or "", None), Stretch("content", rest, None), *calls]


def reader_class(thoughts: ReasoningParser | None, calls: ToolCallParser | None) -> type[AnswerReader]:
    """The reader that honours these parsers."""
    has_own_split = (thoughts is not None and type(thoughts).split is not ReasoningParser.split) or (
        calls is not None and type(calls).split is not ToolCallParser.split
    )
    return WholeAnswerReader if has_own_split else AnswerReader


def possible_start(tags: Iterable[str], text: str) -> int:
    """Where the longest end of `text` that could grow into one of the tags begins; else the text's length."""
    earliest = len(text)
    for tag in tags:
        start = text.find(tag[0], max(len(text) - len(tag) + 1, 0))
        while start >= 0 and not tag.startswith(text[start:]):
            start = text.find(tag[0], start + 1)
        if start >= 0:
            earliest = min(earliest, start)
    return earliest
