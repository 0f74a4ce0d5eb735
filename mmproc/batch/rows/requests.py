"""What a row asks for: a chat request in OpenAI's Batch envelope, or a bare one, or a dataset's record."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from mmproc.batch.rows.row import ID_FIELDS, as_id
from mmproc.errors import RequestError
from mmproc.processing.examples import (
    CALL_FIELDS,
    CONVERSATION_FIELDS,
    MEDIA_FIELDS,
    OPTION_FIELDS,
    Conversation,
    decoded,
    is_empty,
    listed_sources,
    read_example,
    spells_messages,
)
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.openai.requests import (
    NO_EFFECT_FIELDS,
    ChatRequest,
    is_request_field,
    non_null_fields,
    parse_chat_request,
    require_supported,
)

RECORD_FIELDS = (*CONVERSATION_FIELDS, "completion", "system", *MEDIA_FIELDS, *OPTION_FIELDS)
"""The fields that make a row's conversation."""
_ENVELOPE_VALUES = {"method": ("POST", "post"), "url": ("/v1/chat/completions", "/chat/completions")}
_ROW_FIELDS = (*ID_FIELDS, *_ENVELOPE_VALUES, *RECORD_FIELDS, "body")
_DATASET_FIELDS = ("conversations", "completion", "start_time", "end_time")
_PLAIN_FIELDS = frozenset({*ID_FIELDS, "prompt", "image"})
_NO_OPTIONS = GenerationConfig()


@dataclass(frozen=True)
class RowRequest(ChatRequest):
    unlearnt: frozenset[int] = frozenset()
    """As in `Conversation`."""


def parse_row(row: Any, with_completion: bool = False) -> RowRequest:
    """The request that a row stands for. Raises if any field cannot be honoured.

    A `completion` is what the model should write. It is part of the row only `with_completion`, for training.
    """
    if _is_plain_question(row):
        parts = [{"type": "image", "image": row["image"]}, {"type": "text", "text": row["prompt"]}]
        return RowRequest([{"role": "user", "content": parts}], {}, _NO_OPTIONS)
    record = _with_body_unwrapped(row)
    fields = non_null_fields(record, "a row")
    for name in CALL_FIELDS:
        if isinstance(fields.get(name), str):
            fields[name] = None if is_empty(fields[name]) else decoded(name, fields[name])
    if not isinstance(fields.get("prediction"), str | Mapping):  # a dataset's own, such as a class's number
        fields.pop("prediction", None)
    if with_completion and "completion" in fields:
        fields.setdefault("add_generation_prompt", False)
    request = parse_chat_request(fields, callers_fields=_ROW_FIELDS)
    conversation = read_example(record if with_completion else record | {"completion": None})
    _check_row_fields(fields, conversation)
    request = replace(request, messages=conversation.messages)
    return RowRequest(**vars(request), unlearnt=conversation.unlearnt)


def request_fields(row: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that mark a row as a request, as opposed to a dataset's columns and the user's own."""
    known = [name for name in row if name in _ROW_FIELDS or is_request_field(name)]
    return {name: row[name] for name in known if name not in _DATASET_FIELDS}


def _is_plain_question(row: Any) -> bool:
    """Whether it is one question about one picture, as a folder's rows are, with nothing else to check."""
    if not isinstance(row, dict) or not {"prompt", "image"} <= row.keys() <= _PLAIN_FIELDS:
        return False
    if not all(isinstance(cell, str) and cell.strip() for cell in row.values()):
        return False
    prompt, is_one_image = row["prompt"], isinstance(listed_sources(row["image"]), str)
    return is_one_image and "<image>" not in prompt and not spells_messages(prompt)


def _with_body_unwrapped(row: Any) -> dict[str, Any]:
    """Null media fields stay, since they show that the row should have had some."""
    fields = non_null_fields(row, "a row")
    null_media = {name: None for name in MEDIA_FIELDS if name in row}
    if "body" not in fields:
        return null_media | fields
    body = non_null_fields(fields.pop("body"), "body")
    if "body" in body:
        raise RequestError("the body holds another 'body'")
    if in_both := (fields.keys() & body.keys()) - set(NO_EFFECT_FIELDS):
        raise RequestError(f"{min(in_both)!r} is both in the body and beside it")
    return null_media | fields | _with_body_unwrapped(row["body"])


def _check_row_fields(fields: Mapping[str, Any], conversation: Conversation) -> None:
    first, *others = (name for name in CONVERSATION_FIELDS if name in fields)
    if first != "prompt" and "completion" in fields:
        others.append("completion")
    if others:
        raise RequestError(f"a row has {first!r} or {others[0]!r}, not both")
    for name, value in fields.items():
        if name in _ENVELOPE_VALUES:
            require_supported(name, value, _ENVELOPE_VALUES[name])
        if name in ID_FIELDS and as_id(value) is None:
            raise RequestError(f"{name} must be a non-empty string or an integer, got {value!r}")
        kinds = OPTION_FIELDS.get(name)
        if kinds and not is_empty(value) and conversation.media_kinds.isdisjoint(kinds):
            raise RequestError(f"{name!r} applies to a {' or '.join(map(repr, kinds))}, and the row has none")
