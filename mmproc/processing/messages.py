"""Parses every accepted spelling of chat messages into one typed form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from mmproc import checks
from mmproc.errors import RequestError, located
from mmproc.limits import Limits
from mmproc.processing.kinds import all_spellings
from mmproc.processing.parts import HINTS, MediaPart, parse_part, valid_text
from mmproc.processing.spellings import as_fields, as_list, described, plain_data

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "bot": "assistant",
    "tool": "tool",
    "function": "tool",
}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
"""The names that an answer's thought goes by. Where a message has several, the first counts."""
UNLEARNT_ROLE = "unlearnt"
"""The role of a `Turn` that is an assistant's, but is only context and gets no labels."""
FILLER = -1
"""The index of a message that is in no request: an empty one, put where a template needs its role."""
_FIELDS_OF_AN_EMPTY_MESSAGE = {"name", "tool_call_id", *HINTS, *REASONING_FIELDS}


@dataclass(frozen=True)
class Message:
    """One checked chat message, under its role's main name."""

    role: str
    content: str | tuple[str | MediaPart, ...]
    index: int
    """Its place in the request's messages."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """The rest, such as `tool_calls` and `reasoning_content`, which is the template's to read."""

    @property
    def where(self) -> str:
        return f"messages[{self.index}]"

    @property
    def parts(self) -> tuple[str | MediaPart, ...]:
        return (self.content,) if isinstance(self.content, str) else self.content


def media_parts(messages: Sequence[Message]) -> list[MediaPart]:
    return [part for message in messages for part in message.parts if isinstance(part, MediaPart)]


def parse_messages(messages: Any, limits: Limits) -> list[Message]:
    """Check a request's messages. Nothing is opened, and `messages` is not changed."""
    listed = as_list(messages)
    if not listed:
        raise RequestError(f"messages must be a non-empty list of messages, got {described(messages)}")
    limits.check("max_messages", len(listed), "too many messages")
    return [_message(message, index) for index, message in enumerate(listed)]


def has_answer(messages: Any) -> bool:
    """Whether a request's messages include an assistant's. They need not be valid."""
    return bool(answer_indices(messages))


def answer_indices(messages: Any) -> list[int]:
    """Where a request's assistant messages are. The messages need not be valid."""
    roles = [(as_fields(message) or {}).get("role") for message in as_list(messages) or ()]
    return [at for at, role in enumerate(roles) if isinstance(role, str) and _ROLES.get(role) == "assistant"]


def joined(messages: Sequence[Message]) -> Message:
    """One message in the first one's place, with the content of all and a blank line between their texts."""
    parts: list[str | MediaPart] = []
    for message in messages:
        own = [part for part in message.parts if part != ""]
        if parts and own and isinstance(parts[-1], str) and isinstance(own[0], str):
            own[0] = f"{parts.pop()}\n\n{own[0]}"  # as one part, since some templates trim each
        parts += own
    texts = [part for part in parts if isinstance(part, str)]
    return replace(messages[0], content="".join(texts) if len(texts) == len(parts) else tuple(parts))


def _message(message: Any, index: int) -> Message:
    where = f"messages[{index}]"
    with located(where):
        fields = as_fields(message)
        if fields is None:
            raise RequestError(f"a message must be a dict with a role and content, got {described(message)}")
        spelling, content = fields.pop("role", None), fields.pop("content", None)
        if not isinstance(spelling, str) or spelling not in _ROLES:
            raise RequestError(checks.unknown("role", spelling, _ROLES))
        role = _ROLES[spelling]
        refusal = valid_text(fields.pop("refusal", ""), "refusal")
        fields = _template_fields(fields, index)
        if content is None:
            _check_may_be_empty(role, fields)
            content = ""
        if isinstance(content, str):
            return Message(role, valid_text(content, "content") + refusal, index, fields)
        listed = as_list(content)
        if listed is None:
            raise RequestError(f"content must be a string or a list of parts, got {described(content)}")
    parts = tuple(parse_part(part, f"{where}.content[{at}]") for at, part in enumerate(listed))
    return Message(role, (*parts, refusal) if refusal else parts, index, fields)


def _check_may_be_empty(role: str, fields: Mapping[str, Any]) -> None:
    """Refuse null content in a user message, or beside an unknown field that may be the content misnamed."""
    unknown = [] if "tool_calls" in fields else sorted(fields.keys() - _FIELDS_OF_AN_EMPTY_MESSAGE)
    if unknown:
        raise RequestError(f"the message has no content, and has {unknown[0]!r}")
    if role == "user":
        raise RequestError("the message has no content")


def _template_fields(fields: dict[str, Any], index: int) -> dict[str, Any]:
    """A message's other fields, under the names that templates read."""
    if not fields:
        return fields
    if isinstance(fields.get("audio"), Mapping) and "id" in fields["audio"]:
        raise RequestError("audio is not supported by its id at OpenAI; give its transcript as the content")
    if misplaced := [name for each in all_spellings() for name in each.fields if name in fields]:
        raise RequestError(f"{misplaced[0]!r} is not a field of a message; put media in its content")
    fields = plain_data(fields)
    calls = fields.pop("tool_calls", [])
    if not isinstance(calls, list):
        raise RequestError(f"tool_calls must be a list, got {described(calls)}")
    if "function_call" in fields:
        calls.append({"id": f"call{index:05}", "type": "function", "function": fields.pop("function_call")})
    if calls:
        fields["tool_calls"] = [_tool_call(call) for call in calls]
    thought = next((fields[name] for name in REASONING_FIELDS if name in fields), None)
    if thought is not None:  # as transformers does
        fields = {"thinking": thought, **fields, "reasoning_content": thought}
    return fields


def _tool_call(call: Any) -> dict[str, Any]:
    """A checked call, with or without `function` around it. A custom tool's input becomes one argument."""
    fields = as_fields(call) or {}
    if custom := as_fields(fields.pop("custom", None)):
        function = {"name": custom.get("name"), "arguments": {"input": custom.get("input", "")}}
        fields |= {"type": "function", "function": function}
    function = as_fields(fields.get("function", fields)) or {}
    if not isinstance(function.get("name"), str):
        raise RequestError("each of tool_calls needs a function with a name and arguments")
    function.setdefault("arguments", {})
    return {**fields, "function": function} if "function" in fields else function
