"""Checks a raw prompt, and refuses all that can be refused before any picture is read."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import pairwise
from types import NoneType
from typing import Any

from mmproc import checks
from mmproc.errors import LimitError, OptionError, RequestError, located
from mmproc.inputs import Ints, Modality
from mmproc.limits import Limits
from mmproc.lru import ENTRY_OVERHEAD, Lru
from mmproc.media import is_remote, open_source
from mmproc.media.sources.base import Encoded, Source
from mmproc.processing.items.opening import Opener
from mmproc.processing.messages import REASONING_FIELDS, Message, media_parts, parse_messages
from mmproc.processing.parts import DocumentPart, MediaPart, valid_text
from mmproc.processing.prompt.chat import ChatRenderer, Renderers
from mmproc.processing.prompt.packer import Draft, Packer, Plans, draft_from_ids
from mmproc.processing.request import RawChat, RawPrompt, RawText
from mmproc.processing.spellings import plain_data
from mmproc.threads import in_threads

_Contents = Mapping[MediaPart, Sequence[MediaPart]]
"""For each document part, what its file holds: pages, or one video."""
_DOWNLOADS_AT_ONCE = 16
_RECENT_BYTES = 2**20
_KEYWORDS_OF_A_CHAT = ("add_generation_prompt", "continue_final_message", "chat_template")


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
    """As the template got them: see `rewrites`."""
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

    def of_messages(self, messages: Sequence[Message]) -> ChatPrompt:
        """The same text for other messages, which the template would take as they are."""
        parts, variables = media_parts(messages), self.variables
        return ChatPrompt(
            self.packer, self.text, parts, self.renderer, messages, messages, variables, self.continued
        )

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


PromptForm = IdsPrompt | TextPrompt | ChatPrompt


@dataclass(frozen=True)
class PromptParser:
    """Turns each form of raw prompt into a `PromptForm`, within the limits on text and items."""

    renderers: Renderers
    packer: Packer
    opener: Opener
    limits: Limits
    item_limits: Mapping[Modality, int]
    _recent: Lru[Hashable, ChatPrompt] = field(default_factory=lambda: Lru(_RECENT_BYTES), init=False)
    """Prompts that passed every check, by `_shape`. They are without their messages, which hold media."""

    def parse(self, raw: RawPrompt, stack: ExitStack) -> PromptForm:
        """The checked prompt. Documents are opened to count their pages, and stay so while `stack` lasts."""
        if isinstance(raw, RawChat):
            return self._parse_chat(raw, stack)
        if isinstance(raw, RawText):
            self._check_parts(raw.parts)
            self._check_text_length(raw.text)
            text = valid_text(raw.text, "prompt")
            self.packer.check_markers(text, raw.parts)
            return TextPrompt(self.packer, text, raw.parts)
        contents = self._contents_of_files(raw.parts, stack)
        parts = [new for part in raw.parts for new in contents.get(part, [part])]
        return IdsPrompt(self.packer, raw.ids, parts)

    def _parse_chat(self, raw: RawChat, stack: ExitStack) -> ChatPrompt:
        messages = parse_messages(raw.messages, self.limits)
        kwargs = plain_data(checks.mapping("chat_template_kwargs", raw.chat_template_kwargs))
        shape = _shape(raw, messages, kwargs)
        if kept := self._recent.get(shape):
            return kept.of_messages(messages)
        tools = plain_data(raw.tools)
        contents = [(message.parts, message.fields) for message in messages]
        characters = self._check_text_length([contents, kwargs, tools, raw.chat_template])

        # Clients that can only send `chat_template_kwargs` put these there.
        for name in _KEYWORDS_OF_A_CHAT:
            if (value := kwargs.pop(name, None)) is not None:
                raw = replace(raw, **{name: value})
        add_generation_prompt = checks.flag("add_generation_prompt", raw.add_generation_prompt)
        continued = _continued_field(raw.continue_final_message, add_generation_prompt)
        renderer = self.renderers.get(raw.chat_template)
        variables = renderer.variables(add_generation_prompt, kwargs, tools)
        if files := self._contents_of_files(media_parts(messages), stack):
            messages = [_with_contents(message, files) for message in messages]
        prompt = ChatPrompt.render(self.packer, renderer, messages, variables, continued)
        if shape and renderer.template.is_repeatable and prompt.messages is messages:
            cost = ENTRY_OVERHEAD * (1 + len(messages)) + 4 * (characters + len(prompt.text))
            self._recent.put(shape, prompt.of_messages([]), cost)
        return prompt

    def _contents_of_files(self, parts: Sequence[MediaPart], stack: ExitStack) -> _Contents:
        """Check the parts against the limits, with each document part counted as what its file holds."""
        files = [part for part in parts if isinstance(part, DocumentPart)]
        others = [part for part in parts if not isinstance(part, DocumentPart)]
        # So many files are too many whatever they hold, and none need be opened.
        self._check_parts(parts if len(parts) > sum(self.item_limits.values()) else others)
        if not files:
            return {}
        urls = {part.source: part for part in files if is_remote(part.source)}
        open_file = partial(self._open_file, stack=stack)
        local = {part: open_file(part) for part in files if not is_remote(part.source)}  # they fail sooner
        fetched = in_threads(open_file, urls.values(), min(len(urls), _DOWNLOADS_AT_ONCE))
        remote = dict(zip(urls, fetched, strict=True))
        opened = [_as_held(part, local[part] if part in local else remote[part.source]) for part in files]
        self._check_parts([*others, *opened])
        pages = self._pages_of_documents([*others, *opened], stack)
        return {file: pages.get(part, [part]) for file, part in zip(files, opened, strict=True)}

    def _open_file(self, part: DocumentPart, stack: ExitStack) -> Source:
        """Under a video's higher limit of bytes, if it may be one."""
        takes_video = "video" in self.packer.placeholder_ids and self.item_limits["video"] > 0
        largest = "video" if takes_video else "image"
        with located(part.where):
            return stack.enter_context(open_source(part.source, self.opener.policy, self.limits, largest))

    def _pages_of_documents(self, parts: Sequence[MediaPart], stack: ExitStack) -> _Contents:
        documents = [part for part in parts if isinstance(part, DocumentPart)]
        chosen = self.opener.choose_pages(documents, stack)
        pictures = [part for part in parts if part.modality == "image" and part not in documents]
        count, limit = len(pictures) + sum(len(each.pages) for each in chosen), self.item_limits["image"]
        if count > limit:
            raise LimitError(
                f"too many image items: got {count}, limit is {limit}; each page of a document is one, "
                "so choose fewer with pages, or raise limit_mm_per_prompt"
            )
        return {each.document: each.parts() for each in chosen}

    def _check_text_length(self, value: Any) -> int:
        """Returns the count of characters."""
        try:
            characters = _characters(value)
        except RecursionError:
            raise LimitError("the request is nested too deeply") from None
        self.limits.check("max_text_length", characters, "too many characters of text")
        return characters

    def _check_parts(self, parts: Sequence[MediaPart]) -> None:
        modalities = [part.modality for part in parts]
        for modality, limit in self.item_limits.items():
            count = modalities.count(modality)
            if count > limit:
                raise LimitError(f"too many {modality} items: got {count}, limit is {limit}")
        for part in parts:
            if part.modality not in self.packer.placeholder_ids:
                raise RequestError(f"{part.where}: this model does not take {part.modality}")


def _shape(raw: RawChat, messages: Sequence[Message], kwargs: Mapping[str, Any]) -> Hashable | None:
    """All that a chat's checks and text depend on: its words, its options, and the kind of each item.

    None where that takes a file's count of pages, or nested data such as tools.
    """
    if raw.tools is not None:
        return None
    shape: list[Any] = [*kwargs]
    for value in (raw.add_generation_prompt, raw.continue_final_message, raw.chat_template, *kwargs.values()):
        if type(value) not in (bool, int, str, NoneType):
            return None
        shape.append((type(value), value))  # True equals 1, but a template writes it otherwise
    for message in messages:
        if message.fields or DocumentPart in map(type, message.parts):
            return None
        content = tuple([part.kind if isinstance(part, MediaPart) else part for part in message.parts])
        shape.append((message.role, type(message.content), content))
    return tuple(shape)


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


def _as_held(part: DocumentPart, source: Source) -> MediaPart:
    """The part with its open source, and as a video part if that is what the file holds."""
    if not isinstance(source, Encoded):
        return part
    with located(part.where), source.reading():
        kind = source.kind()
    part = replace(part, source=source)
    return part.as_video() if kind == "a video" or (kind is None and part.is_named_as_video) else part


def _with_contents(message: Message, contents: _Contents) -> Message:
    """The message with what each file holds in its place."""
    if isinstance(message.content, str):
        return message
    content: list[str | MediaPart] = []
    for part in message.content:
        content += contents[part] if isinstance(part, DocumentPart) else [part]
    return replace(message, content=tuple(content))


def _continued_field(value: Any, add_generation_prompt: bool) -> str | None:
    """The field of the final message that `continue_final_message` names, or None if it is false."""
    if isinstance(value, str):
        checks.choice("continue_final_message, if not true or false,", value, ("content", *REASONING_FIELDS))
    elif value is None or not checks.flag("continue_final_message", value):
        return None
    if add_generation_prompt:
        raise OptionError("continue_final_message needs add_generation_prompt to be false")
    return value if isinstance(value, str) else "content"


def _characters(value: Any) -> int:
    """The total length of the strings in nested data."""
    if isinstance(value, str):
        return len(value)
    if isinstance(value, list | tuple):
        return sum(map(_characters, value))
    if isinstance(value, Mapping):
        return sum(map(_characters, value.items()))
    return 0
