"""Messages to prompt text, in which only the template and the media parts can produce control tokens."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from mmproc import checks
from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.template import ChatTemplate, Position, read_template
from mmproc.checkpoint.tokenizer import Escaper
from mmproc.encodings import Encoding
from mmproc.errors import CheckpointError, OptionError, RequestError, located
from mmproc.inputs import Modality
from mmproc.lru import Lru
from mmproc.processing.messages import REASONING_FIELDS, Message
from mmproc.processing.parts import MediaPart, valid_text
from mmproc.processing.prompt.message_text import MessageLocator
from mmproc.processing.prompt.rewrites import (
    alternating,
    call_as_text,
    is_broken,
    with_one_system_message,
    with_parsed_arguments,
    with_results_after_calls,
    with_system_in_question,
)

_END = "\ud803"  # a lone surrogate, which no valid text holds
_TEMPLATES_KEPT = 16


class Renderers:
    """The processor's `ChatRenderer`, and those of the templates that recent calls brought."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        encoding: Encoding,
        modalities: Sequence[Modality],
        chat_template: Any,
        *,
        trusting: bool,
    ) -> None:
        self._name = checkpoint.name
        self._encoding = encoding
        self._modalities = modalities
        self._trusting = trusting
        self._saved = read_template(checkpoint)
        self._recent = Lru[str, ChatRenderer](max_items=_TEMPLATES_KEPT)
        self.default: ChatRenderer | None = None
        """None if neither the checkpoint nor the processor has a template."""
        if chat_template is not None:
            self.default = self.get(chat_template)
        elif self._saved is not None:
            self.default = self._renderer(self._saved)

    def get(self, chat_template: Any) -> ChatRenderer:
        """The renderer for a template's text, or for None the default one."""
        if chat_template is None:
            if self.default is None:
                raise CheckpointError(f"{self._name} has no chat template; give one as chat_template")
            return self.default
        if not isinstance(chat_template, str) or "{" not in chat_template:
            raise checks.refusal(
                "chat_template", "a Jinja template's text, not a name or path", chat_template
            )
        renderer = self._recent.get(chat_template)
        if renderer is None:
            try:
                renderer = self._renderer(valid_text(chat_template, "chat_template"))
            except CheckpointError as error:
                raise OptionError(str(error)) from None
            self._recent.put(chat_template, renderer)
        return renderer

    def _renderer(self, source: str) -> ChatRenderer:
        """A renderer that escapes the tags of this template, and those of the checkpoint's own as well."""
        template = ChatTemplate(source, self._encoding.tokenizer.named_tokens)
        escapers = Escapers.none()
        if not self._trusting:
            escapers = Escapers.of(self._encoding, self._modalities, source + (self._saved or ""))
        return ChatRenderer(template, self._encoding, escapers)


class Escapers(NamedTuple):
    """What keeps typed text from becoming control tokens, for each kind of author."""

    users: Escaper
    """For user and tool text."""
    operators: Escaper
    """For the operator's and the model's own text, which may hold control tokens but never make an item."""

    @classmethod
    def of(cls, encoding: Encoding, modalities: Sequence[Modality], template: str) -> Escapers:
        media = [
            text for kind in modalities for text in (*encoding.markers(kind), encoding.placeholders[kind])
        ]
        controls = set(encoding.tokenizer.control_tokens(template)) - set(encoding.grounding_tokens)
        innermost = [marker for marker in media if not _wraps_another(marker, media)]
        return cls(Escaper([*controls, *media]), Escaper(innermost))

    @classmethod
    def none(cls) -> Escapers:
        return cls(Escaper([]), Escaper([]))


@dataclass(frozen=True)
class ChatRenderer:
    """Runs a chat template on escaped messages, and refuses what the template would drop in silence."""

    template: ChatTemplate
    encoding: Encoding
    escapers: Escapers

    @cached_property
    def locator(self) -> MessageLocator:
        return MessageLocator(self.template, self.encoding.tokenizer.named_tokens)

    def variables(self, add_generation_prompt: bool, kwargs: Mapping[str, Any], tools: Any) -> dict[str, Any]:
        """The template's variables, checked and escaped. One that it would never read is refused."""
        given = {name: value for name, value in kwargs.items() if value is not None}
        known = self.template.variables - {"messages"}
        if tools is not None:
            self._check_tools(tools, given.get("tools"))
            if tools:
                given["tools"] = tools
        if "enable_thinking" in given:
            self._check_thinking(checks.flag("enable_thinking", given["enable_thinking"]))
            if "enable_thinking" not in known:
                del given["enable_thinking"]
        with located("chat_template_kwargs"):
            checks.known_names(given, known, "template variable")
        with located("tools or chat_template_kwargs"):
            escaped = _escaped(given, self.escapers.operators)
        return {**escaped, "add_generation_prompt": add_generation_prompt}

    def arrange_and_render(
        self, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> tuple[Sequence[Message], str]:
        """The messages in an order that the template takes, and their text. If it takes them, they stay."""
        if any(message.role == "system" for message in messages[1:]) and not self._shows("system", "later"):
            messages = with_one_system_message(messages)
        first, *rest = messages
        texts = [part for part in first.parts if isinstance(part, str)]
        if first.role == "system" and len(texts) == len(first.parts) > 1 and self._drops_system_parts:
            messages = [replace(first, content="".join(texts)), *rest]
        self._check_final_calls(messages[-1])
        messages, text = self._render_first_accepted(messages, variables)
        if self._drops_system_message(messages, variables):
            messages = with_system_in_question(messages)
            text = self.render(messages, variables)
        return messages, text

    def rewrites_calls(self, message: Message) -> bool:
        """Whether the message has a broken call, which this template cannot write as the model did."""
        calls = message.fields.get("tool_calls", ())
        return any(map(is_broken, calls)) and self.template.needs_parsed_arguments

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt's text, with a marker for each item."""
        return self.template.render(self.template_messages(messages), variables)

    def render_through(
        self, messages: Sequence[Message], variables: Mapping[str, Any], index: int, field: str = "content"
    ) -> str | None:
        """The prompt's text as far as the last text in a field of `messages[index]`. None if it has none."""
        converted = self.template_messages(messages)
        converted[index] = _with_end_mark(converted[index], field)
        text, mark, rest = self.template.render(converted, variables).rpartition(_END)
        if not mark:
            return None
        template_trims = not rest.startswith(" ")
        return (text.rstrip() if template_trims else text).replace(_END, "")

    def template_messages(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        """The messages as the template gets them: escaped, and in the form that it reads."""
        converted: list[dict[str, Any]] = []
        is_call_open = False
        for message in messages:
            position: Position = "later" if converted else "first"
            if message.role == "tool" and is_call_open:
                position = "after_call"
            else:
                is_call_open = "tool_calls" in message.fields
            with located(message.where):
                converted.append(self._template_message(message, position))
        return converted

    def _check_tools(self, tools: Any, tools_in_kwargs: Any) -> None:
        if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
            raise checks.refusal("tools", "a list of dicts", tools)
        if tools and "tools" not in self.template.variables:
            raise RequestError("this model's chat template has no place for tools")
        if tools and tools_in_kwargs is not None and tools_in_kwargs != tools:
            raise OptionError("tools is also given in chat_template_kwargs")

    def _check_final_calls(self, final: Message) -> None:
        """A broken call is let through only as history."""
        if self.rewrites_calls(final):
            call = next(filter(is_broken, final.fields["tool_calls"]))
            name = call.get("function", call)["name"]
            raise RequestError(f"{final.where}: the arguments of the call to {name!r} must be a JSON object")

    def _check_thinking(self, wanted: bool) -> None:
        """A template with no switch for thinking obeys only a request for what it does anyway."""
        if "enable_thinking" not in self.template.variables and wanted != self.template.opens_thought:
            raise OptionError(f"this model's chat template cannot turn thinking {'on' if wanted else 'off'}")

    def _template_message(self, message: Message, position: Position) -> dict[str, Any]:
        escape = self.escapers.users if message.role in ("user", "tool") else self.escapers.operators
        if message.role == "tool" and not self._shows("tool", position):
            message = self._result_as_user_turn(message)
        if "tool_calls" in message.fields:
            message = self._with_writable_calls(message)
        if not self._shows(message.role, position):
            raise RequestError(f"this model's chat template has no place for {self._unshown(message.role)}")

        content: str | list[dict[str, Any]]
        if isinstance(message.content, str) and self.template.shows(message.role, position, as_string=True):
            content = escape(message.content)
        elif self.template.shows(message.role, position, as_string=False):
            content = [
                {"type": "text", "text": escape(part)}
                if isinstance(part, str)
                else self.encoding.template_part(part.modality)
                for part in message.parts or ("",)
            ]
        else:  # it reads only a string here; an item that goes missing this way is reported later
            content = escape("".join(part for part in message.parts if not isinstance(part, MediaPart)))
        return {**_escaped(message.fields, escape), "role": message.role, "content": content}

    @cached_property
    def _drops_system_parts(self) -> bool:
        """Whether the template writes only the first part of a system message."""
        parts = [{"type": "text", "text": text} for text in ("a", _END)]
        messages = [{"role": "system", "content": parts}, {"role": "user", "content": parts[:1]}]
        with suppress(RequestError):
            is_dropped = _END not in self.template.render(messages, {})
            return is_dropped and self.template.shows("system", "first", as_string=False)
        return False

    def _render_first_accepted(
        self, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> tuple[Sequence[Message], str]:
        """Each time that the template refuses the messages, they are rearranged a step further."""
        for rearrange in (with_results_after_calls, alternating):
            with suppress(RequestError):
                return messages, self.render(messages, variables)
            messages = rearrange(messages)
        return messages, self.render(messages, variables)

    def _drops_system_message(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> bool:
        """Some templates write it inside the first or the final question, and lose it where there is none."""
        first = messages[0]
        if first.role != "system" or messages[-1].role == "user":
            return False
        has_text = any(isinstance(part, str) and part.strip() for part in first.parts)
        return has_text and self.render_through(messages, variables, 0) is None

    def _shows(self, role: str, position: Position) -> bool:
        return any(self.template.shows(role, position, as_string=form) for form in (False, True))

    def _unshown(self, role: str) -> str:
        """Names the kind of message that the template drops."""
        if role == "tool" and self._shows(role, "after_call"):
            return "a tool message that follows no tool_calls"
        return f"a {role} message"

    def _result_as_user_turn(self, message: Message) -> Message:
        if self.encoding.tool_result_frame is None:
            return message
        opening, closing = self.encoding.tool_result_frame
        return replace(message, role="user", content=(opening, *message.parts, closing))

    def _with_writable_calls(self, message: Message) -> Message:
        calls = message.fields["tool_calls"]
        if "tool_calls" not in self.template.source:
            if self.encoding.tool_result_frame is None:
                raise RequestError("this model's chat template has no place for tool_calls")
            return replace(message, content=(*message.parts, *(valid_text(call_as_text(c)) for c in calls)))
        if self.template.needs_parsed_arguments:
            calls = [with_parsed_arguments(call) for call in calls]
        return replace(message, fields={**message.fields, "tool_calls": calls})


def _with_end_mark(message: dict[str, Any], field: str) -> dict[str, Any]:
    """A template's message with `_END` and a space after its text. The space shows if the template trims."""
    value = message.get(field)
    if isinstance(value, str):
        names = REASONING_FIELDS if field in REASONING_FIELDS else (field,)
        return message | {name: f"{value}{_END} " for name in names if message.get(name) == value}
    parts = [dict(part) for part in message["content"]] if field == "content" else []
    texts = [part for part in parts if "text" in part]
    if not texts:
        return message
    texts[-1]["text"] += f"{_END} "
    return {**message, "content": parts}


def _wraps_another(marker: str, markers: Sequence[str]) -> bool:
    return any(other != marker and other in marker for other in markers)


def _escaped(value: Any, escape: Escaper) -> Any:
    """A copy of nested data with every string escaped."""
    if isinstance(value, str):
        return escape(valid_text(value))
    if isinstance(value, Mapping):
        return {_escaped(key, escape): _escaped(entry, escape) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(entry, escape) for entry in value]
    return value
