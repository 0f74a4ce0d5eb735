"""How a thought is marked in an answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class ReasoningParser:
    """A thought between two tags. The engine also follows the tags to enforce `reasoning_max_tokens`."""

    start: str = "<think>"
    end: str = "</think>"
    answer_tags: ClassVar[tuple[str, ...]] = ()
    """Tags that the model puts around the rest of its answer. The engine leaves them out of the content."""

    @property
    def markers(self) -> tuple[str, ...]:
        """All the tags. Those that are special tokens reach the parser even when such tokens are skipped."""
        return self.start, self.end, *self.answer_tags

    def split(self, text: str) -> tuple[str | None, str]:
        """The thought, if any, and the rest. A thought that the prompt opened comes with its start tag."""
        before, tag, after = text.partition(self.start)
        if not tag:
            return None, text
        thought, _, answer = after.partition(self.end)
        return thought.strip(), (before + answer).lstrip()
