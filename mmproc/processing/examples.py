"""Reads a dataset's record as a conversation, with the media of its fields in their places.

Jobs and `Collator` both read through here. Nothing is opened, and the record is not changed.
"""

from __future__ import annotations

import ast
import json
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import time, timedelta
from typing import Any

from mmproc import checks
from mmproc.errors import RequestError, located
from mmproc.inputs import ModelInputs
from mmproc.processing.kinds import MEDIA_KINDS, Spelling, all_spellings
from mmproc.processing.messages import UNLEARNT_ROLE
from mmproc.processing.spellings import (
    as_fields,
    as_list,
    described,
    file_source,
    holds_objects,
    is_one_item,
)

Message = dict[str, Any]
Part = dict[str, Any]

MEDIA_FIELDS = {field: spelling.name for spelling in all_spellings() for field in spelling.fields}
OPTION_FIELDS = {
    option: [each.name for each in all_spellings() if option in each.options]
    for spelling in all_spellings()
    for option in spelling.options
}
"""Each field that says which piece of media to read, and the kinds that it applies to."""
CONVERSATION_FIELDS = ("messages", "prompt", "conversations")
"""Where a record has several, the first counts."""
CALL_FIELDS = ("tools", "chat_template_kwargs", "mm_processor_kwargs")
ALLOW_TEXT_ONLY = "if text alone is meant, give --allow-text-only (allow_text_only=True)"

_KINDS_BY_TYPE = {name: spelling.name for spelling in all_spellings() for name in spelling.types}
_SOURCE_FIELDS = (*_KINDS_BY_TYPE, "url", "path", "base64", "bytes", "uuid")
_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"}
_ANSWERING_ROLES = ("assistant", "bot")
_STARTS_AS_MESSAGES = re.compile(r"""\s*\[\s*\{\s*(["'])(role|content|from)\1\s*:""")
_LIST_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|None|null"""
# NumPy writes no commas, so Python would read its list as one joined string.
_LIST_AS_TEXT = re.compile(rf"\s*+[\[(](?:\s*+(?:{_LIST_ITEM})\s*+,?)*+\s*[\])]\s*")
_CLOCK_TIME = re.compile(r"(?:(?:(\d+):)?(\d+):)?(\d+\.?\d*|\.\d+)")


@dataclass(frozen=True)
class Conversation:
    """What a record says to the model."""

    messages: list[Message]
    options: dict[str, Any]
    """Keywords for the processor's call."""
    unlearnt: frozenset[int]
    """The indices of the answers that are only context: those marked so, and those inside a `prompt`."""

    @property
    def media_kinds(self) -> set[str]:
        return {kind for part in _parts(self.messages) if (kind := _kind_of(part))}


def read_example(example: Any, *, allow_text_only: bool = False) -> Conversation:
    """Read a record or a list of messages. Fields that say nothing of the conversation are ignored.

    A `prompt` whose media fields are all empty has probably lost its picture, and needs `allow_text_only`.
    """
    record = {"messages": example} if as_fields(example) is None else dict(example)
    if allow_text_only:
        record = without_empty_media(record)
    messages, completion = _messages_and_completion(record)
    is_context = [_pop_marks(message) for message in messages + completion]
    if completion:
        is_context[: len(messages)] = [True] * len(messages)
    messages += completion
    unlearnt = frozenset(
        index for index, message in enumerate(messages) if is_context[index] and _is_answer(message)
    )
    options = {name: decoded(name, record[name]) for name in CALL_FIELDS if not is_empty(record.get(name))}
    conversation = Conversation(messages, options, unlearnt)

    with_sound = record.pop("audio") if isinstance(record.get("audio"), bool) else None
    if isinstance(record.get("audio"), Mapping) and "voice" in record["audio"]:
        raise RequestError("'audio' is not supported as a voice to answer in: the model writes only text")
    _place_media(messages, record)
    for part in _parts(messages) if with_sound is not None else ():
        if _kind_of(part) == "video":
            part.setdefault("audio", with_sound)
    _apply_options(messages, record)
    empty = [name for name in MEDIA_FIELDS if name in record]
    if empty and _conversation_field(record) == "prompt" and not conversation.media_kinds:
        raise RequestError(f"{empty[0]!r} is empty, so the model would see no media; {ALLOW_TEXT_ONLY}")
    return conversation


def with_unlearnt_turns(inputs: ModelInputs, unlearnt: Collection[int]) -> ModelInputs:
    """The inputs, with `UNLEARNT_ROLE` on these messages' turns, so that the mark is stored with them."""
    if not unlearnt or inputs.turns is None:
        return inputs
    turns = [turn._replace(role=UNLEARNT_ROLE) if turn.message in unlearnt else turn for turn in inputs.turns]
    return replace(inputs, turns=tuple(turns))


def without_empty_media(record: Mapping[str, Any]) -> dict[str, Any]:
    empty = [name for name in MEDIA_FIELDS if is_empty(listed_sources(record.get(name)))]
    return {name: value for name, value in record.items() if name not in empty}


def has_system_message(record: Mapping[str, Any]) -> bool:
    """Whether the record's conversation has one of its own. One that cannot be read has none."""
    with suppress(RequestError):
        return any(map(_is_system, _messages_and_completion(record)[0]))
    return False


# Cells


def is_empty(cell: Any) -> bool:
    """Whether this is one of the ways in which tables say that there is nothing."""
    cell = file_source(cell)
    if isinstance(cell, str):
        return not cell.strip()
    if holds_objects(cell):
        return all(not holds_objects(item) and is_empty(item) for item in cell)
    if isinstance(cell, float):
        return math.isnan(cell)
    return cell is None or (isinstance(cell, bytes | Mapping) and not cell)


def decoded(name: str, cell: Any) -> Any:
    """Nested data that a table holds as text: JSON, or Python's own spelling, which pandas writes to CSV."""
    if not isinstance(cell, str):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError) as error:
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
        raise RequestError(f"{name} is text, but not JSON: {error}") from None


def spells_messages(cell: Any) -> bool:
    return isinstance(cell, str) and bool(_STARTS_AS_MESSAGES.match(cell)) and cell.rstrip().endswith("]")


def text_or_messages(name: str, cell: Any) -> Any:
    """A `prompt` or `completion`. Its text stays text, unless it spells a list of messages."""
    return decoded(name, cell) if spells_messages(cell) else cell


def listed_sources(cell: Any) -> Any:
    """The list in a cell, if it is an array of objects, or text as JSON, pandas or NumPy writes a list."""
    if not isinstance(cell, str):
        return list(cell) if holds_objects(cell) else cell
    if not _LIST_AS_TEXT.fullmatch(cell):
        return cell
    return [decoded("a media cell", item) for item in re.findall(_LIST_ITEM, cell)]


def seconds(name: str, cell: Any) -> Any:
    """A time as a number, if it is a duration, or text such as "65.5", "1:05.5" or "00:01:05.5"."""
    if isinstance(cell, timedelta):
        return cell.total_seconds()
    if not isinstance(cell, str | time):
        return cell
    clock = _CLOCK_TIME.fullmatch(str(cell).strip())
    if clock is None:
        raise checks.refusal(name, "seconds, or a time such as 00:01:05.5", cell)
    return 3600 * float(clock[1] or 0) + 60 * float(clock[2] or 0) + float(clock[3])


# Messages


def _conversation_field(record: Mapping[str, Any]) -> str:
    for name in CONVERSATION_FIELDS:
        if record.get(name) is not None:
            return name
    has = ", ".join(str(name) for name, value in record.items() if value is not None)
    advice = f"it has {has}" if record else "give Trainer remove_unused_columns=False"
    raise RequestError(f"a record needs 'messages' or a 'prompt'; {advice}")


def _messages_and_completion(record: Mapping[str, Any]) -> tuple[list[Message], list[Message]]:
    """Copies, down to the parts. The first list starts with the record's `system`."""
    name, completion = _conversation_field(record), []
    if name != "prompt":
        messages = _messages(name, decoded(name, record[name]))
    else:
        prompt = text_or_messages(name, record[name])
        if isinstance(prompt, str):
            prompt = [{"role": "user", "content": [{"type": "text", "text": prompt}]}]
        messages = _messages(name, prompt)
        if (answer := text_or_messages("completion", record.get("completion"))) is not None:
            as_messages = [{"role": "assistant", "content": answer}] if isinstance(answer, str) else answer
            completion = _messages("completion", as_messages)

    system = record.get("system")
    if is_empty(system) and not (name == "prompt" and isinstance(system, str)):
        return messages, completion
    if not isinstance(system, str):
        raise RequestError(f"system must be a string, got {described(system)}")
    own = next(filter(_is_system, messages), None)
    if own is None:
        messages.insert(0, {"role": "system", "content": system})
    elif system and own.get("content") not in (system, [{"type": "text", "text": system}]):
        raise RequestError(f"'system' differs from the system message in {name!r}; keep one of them")
    return messages, completion


def _messages(name: str, messages: Any) -> list[Message]:
    listed = as_list(messages)
    if not listed:
        text = "" if name in ("messages", "conversations") else "a string or "
        raise RequestError(f"{name} must be {text}a non-empty list of messages, got {described(messages)}")
    copies = []
    for index, message in enumerate(listed):
        with located(f"{name}[{index}]"):
            copies.append(_message(message))
    return copies


def _message(message: Any) -> Message:
    """A copy without the nulls that a table fills absent fields with, and with ShareGPT's names changed."""
    fields = as_fields(message)
    if fields is None:
        raise RequestError(f"a message must be a dict with a role and content, got {described(message)}")
    if "from" in fields and "role" not in fields:
        speaker = str(fields.pop("from"))
        fields["role"] = _SPEAKERS.get(speaker, speaker)
        if speaker == "function_call":
            fields |= {"role": "assistant", "tool_calls": _calls(fields.pop("value", None))}
        elif "value" in fields:
            fields["content"] = fields.pop("value")
    if (parts := as_list(fields.get("content"))) is not None:
        fields["content"] = [as_fields(part) or part for part in parts]
    return fields


def _calls(value: Any) -> list[Any]:
    calls = decoded("the call", value)
    return [{"type": "function", "function": call} for call in as_list(calls) or [calls]]


def _pop_marks(message: Message) -> bool:
    """Take out ms-swift's `loss` and OpenAI's `weight`. Returns whether one says not to learn the message."""
    marks = {name: message.pop(name) for name in ("loss", "weight") if name in message}
    for name, mark in marks.items():
        if holds_objects(mark) or mark not in (0, 1):
            raise RequestError(f"a message's {name} must be 0 or 1, false or true, got {mark!r:.40}")
    return not all(marks.values())


def _is_system(message: Message) -> bool:
    return message.get("role") in ("system", "developer")


def _is_answer(message: Message) -> bool:
    return message.get("role") in _ANSWERING_ROLES


def _parts(messages: list[Message]) -> list[Part]:
    contents = [message["content"] for message in messages if isinstance(message.get("content"), list)]
    return [part for content in contents for part in content if isinstance(part, dict)]


def _kind_of(part: Part) -> str | None:
    spelling = part.get("type", next((name for name in _KINDS_BY_TYPE if name in part), None))
    return _KINDS_BY_TYPE.get(str(spelling))


# Media


def _place_media(messages: list[Message], record: Mapping[str, Any]) -> None:
    """Put the record's media at their bare parts, else at their tags, else before the first question."""
    unplaced = []
    for placeholder, kind in MEDIA_KINDS.items():
        fields = [name for spelling in kind.spellings for name in spelling.fields if name in record]
        items = [
            {"type": spelling.name, spelling.name: source}
            for spelling in kind.spellings
            for source in _sources(record, spelling)
        ]
        named = " with ".join(map(repr, fields or kind.spellings[0].fields[-1:]))

        own = [part for part in _parts(messages) if _kind_of(part) == placeholder]
        bare = [part for part in own if part.keys().isdisjoint(_SOURCE_FIELDS)]
        found = f"{placeholder} part(s) with no source"
        if not bare and (fields or _has_one_tag_for_all_media(record, placeholder)):
            bare = _parts_for_tags(messages, placeholder)
            found = f"<{placeholder}> tag(s)" if bare else found
        if not own and not bare:
            unplaced += items
        elif len(bare) == len(items):
            _fill(bare, items)
        else:
            raise RequestError(f"the messages have {len(bare)} {found}, but {named} has {len(items)}")
    if unplaced:
        _prepend_to_question(messages, unplaced)


def _has_one_tag_for_all_media(record: Mapping[str, Any], placeholder: str) -> bool:
    """LLaVA's records have `<image>` for a video too. Beside any media there, that is never plain text."""
    has_media = any(name in record for name in MEDIA_FIELDS)
    return has_media and placeholder == "image" and _conversation_field(record) == "conversations"


def _sources(record: Mapping[str, Any], spelling: Spelling) -> list[Any]:
    cells = {name: listed_sources(record[name]) for name in spelling.fields if name in record}
    filled = [name for name, cell in cells.items() if not is_empty(cell)]
    if len(filled) > 1 and not isinstance(record.get("prompt"), str):
        raise RequestError(f"beside messages, a record has {filled[1]!r} or {filled[0]!r}, not both")
    sources = []
    for name in filled:
        value = cells[name]
        is_one = (spelling.list_is_one and name == spelling.fields[0]) or is_one_item(value)
        listed = list(value) if holds_objects(value) and not is_one else [value]
        if gaps := [index for index, source in enumerate(listed) if is_empty(source)]:
            raise RequestError(f"{name}[{gaps[0]}] is empty")
        sources += listed
    return sources


def _parts_for_tags(messages: list[Message], placeholder: str) -> list[Part]:
    """Turn each tag such as `<image>` into a bare part, and return those. In an answer, a tag is text."""
    tag, made = f"<{placeholder}>", []
    for message in messages:
        content = message.get("content")
        parts = content if isinstance(content, list) else [content]
        if _is_answer(message) or not any(tag in _text_of(part) for part in parts):
            continue
        message["content"] = []
        for part in parts:
            if tag not in _text_of(part):
                message["content"].append(part)
                continue
            for index, text in enumerate(_text_of(part).split(tag)):
                if index:
                    made.append({"type": placeholder})
                    message["content"].append(made[-1])
                if text:
                    message["content"].append({"type": "text", "text": text})
    return made


def _text_of(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) and _kind_of(part) is None else part
    return text if isinstance(text, str) else ""


def _fill(bare: list[Part], items: list[Part]) -> None:
    """Give each part the next item, or the one at its `index`."""
    indices = [
        checks.integer("a part's index", part.pop("index", number), most=len(items) - 1)
        for number, part in enumerate(bare)
    ]
    if unused := set(range(len(items))).difference(indices):
        raise RequestError(f"no {bare[0]['type']} part has the index {min(unused)}")
    for part, index in zip(bare, indices, strict=True):
        part |= items[index]


def _prepend_to_question(messages: list[Message], parts: list[Part]) -> None:
    question = next((message for message in messages if message.get("role") == "user"), None)
    if question is None:
        raise RequestError("the record has media, but no user message to put them in")
    content = question.get("content", [])
    own = content if isinstance(content, list) else [{"type": "text", "text": content}]
    question["content"] = [*parts, *(part for part in own if part != {"type": "text", "text": ""})]


def _apply_options(messages: list[Message], record: Mapping[str, Any]) -> None:
    """Give a field such as `start_time` to each part of its kind."""
    for name, kinds in OPTION_FIELDS.items():
        if is_empty(record.get(name)):
            continue
        for part in _parts(messages):
            if (kind := _kind_of(part)) not in kinds:
                continue
            value = seconds(name, record[name]) if name.endswith("_time") else record[name]
            if name in part and part[name] != value:
                raise RequestError(f"{name} is given both beside the {kind} and in its part, and they differ")
            part[name] = value
