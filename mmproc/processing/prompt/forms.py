"""The three forms of a checked prompt: token ids, text with markers, and messages."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from mmproc.errors import RequestError
from mmproc.inputs import Ints
from mmproc.processing.messages import Message, media_parts
from mmproc.processing.parts import MediaPart
from mmproc.processing.prompt.chat import ChatRenderer
from mmproc.processing.prompt.draft import Draft, Plans
from mmproc.processing.prompt.packer import Packer
from mmproc.processing.prompt.token_ids import draft_from_ids


@dataclass(frozen=True, eq=False)
class IdsPrompt:
    """Token ids. They fix how many tokens each item has."""

    packer: Packer
    ids: Ints
    parts: Sequence[MediaPart]

    def draft(self, plans: Plans) -> Draft:
        return draft_from_ids(self.packer, self.ids, self.parts, plans)


@dataclass(frozen=True, eq=False)
class TextPrompt:
    """Text with one marker for each part."""

    packer: Packer
    text: str
    parts: Sequence[MediaPart]

    def draft(self, plans: Plans) -> Draft:
        return self.packer.draft(self.text, self.parts, plans)


@dataclass(frozen=True, eq=False)
class ChatPrompt(TextPrompt):
    """Messages, and the text that the chat template made of them.

    An *exchange* is a user message, or several in a row, and all that answers it. System messages belong to
    none. `overflow="drop_turns"` drops whole exchanges.
    """

    renderer: ChatRenderer
    given: Sequence[Message]
    """In the request's order and roles."""
    messages: Sequence[Message]
    """As the template got them: see `turn_order`."""
    variables: Mapping[str, Any]
    continued: str | None = None
    """The field of the final message that the model is to go on writing. The text stops at its end."""

    @classmethod
    def render(
        cls,
        packer: Packer,
        renderer: ChatRenderer,
        given: Sequence[Message],
        variables: Mapping[str, Any],
        continued: str | None = None,
    ) -> ChatPrompt:
        """Run the template, and refuse the result unless it has a marker for each item."""
        messages, text = renderer.arrange_and_render(given, variables)
        if continued is not None:
            text = _text_to_continue(renderer, messages, variables, continued)
        prompt = cls(packer, text, media_parts(messages), renderer, given, messages, variables, continued)
        prompt._check_every_part_is_shown()
        packer.check_markers(text, prompt.parts)
        return prompt

    def parts_of_old_exchanges(self) -> list[list[MediaPart]]:
        """The media parts of each exchange but the last, oldest first."""
        return [
            media_parts([message for message in self.given[start:end] if message.role != "system"])
            for start, end in pairwise(self._exchange_starts)
        ]

    def without_exchanges(self, count: int) -> ChatPrompt:
        """The prompt without its `count` oldest exchanges."""
        start = self._exchange_starts[count]
        system = [message for message in self.given[:start] if message.role == "system"]
        messages = [*system, *self.given[start:]]
        return self.render(self.packer, self.renderer, messages, self.variables, self.continued)

    @cached_property
    def _exchange_starts(self) -> list[int]:
        starts = [0]
        previous_role = None
        for index, message in enumerate(self.given):
            if message.role == "user" and previous_role not in (None, "user"):
                starts.append(index)
            if message.role != "system":
                previous_role = message.role
        return starts

    def _check_every_part_is_shown(self) -> None:
        """If markers are missing, name a part that the template ignores: one that can go with no effect."""
        markers = len(self.packer.marked(self.text))
        if markers >= len(self.parts):
            return
        for part in self.parts:
            without_part = [
                replace(message, content=tuple(other for other in message.parts if other is not part))
                for message in self.messages
            ]
            if len(self.packer.marked(self.renderer.render(without_part, self.variables))) == markers:
                raise RequestError(
                    f"{part.where}: the chat template has no place for {part.modality} in such a message"
                )


def _text_to_continue(
    renderer: ChatRenderer, messages: Sequence[Message], variables: Mapping[str, Any], field: str
) -> str:
    final = messages[-1]
    if field == "content" and final.parts and isinstance(final.parts[-1], MediaPart):
        raise RequestError(f"{final.where}: continue_final_message needs a message that ends in text")
    text = renderer.render_through(messages, variables, -1, field)
    if text is None:
        raise RequestError(f"{final.where}: the chat template writes no {field} of this message to continue")
    return text


PromptForm = IdsPrompt | TextPrompt | ChatPrompt
