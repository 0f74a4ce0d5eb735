"""A request's body, from its bytes to checked fields, and the limits on what it may hold."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from mmproc.errors import LimitError
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.server.errors import HttpError

_MOST_VALUES = 250_000  # parsed, they take under 30 MB, and a logit_bias may still name a whole vocabulary
_MOST_PARTS = 10_000
# The engine goes through these lists at each step, which all the requests share.
_MOST_ENTRIES = {
    "stop": 64, "stop_token_ids": 256, "eos_token_id": 256, "bad_words": 1000, "bad_words_ids": 1000,
}  # fmt: skip
_LONGEST_ENTRY = 1000  # characters or tokens
_NO_SOURCE = ("text", "refusal", "uuid", "filename")  # a part's fields in which a URL is only text


def parse_json(body: bytes | bytearray) -> Any:
    try:
        text = body.decode("utf-8-sig")
        if len(text) > _MOST_VALUES and _has_too_many_values(text):
            raise HttpError(413, "limit_exceeded", f"the body has over {_MOST_VALUES:,} JSON values")
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise HttpError(400, "invalid_json", f"the body is not valid JSON: {error}") from None


def _has_too_many_values(text: str) -> bool:
    """Counted before any is built: outside the strings, each value follows a comma or an opening bracket."""
    if "\\" in text:
        text = text.replace("\\\\", "").replace('\\"', "")
    most_quotes = 4 * _MOST_VALUES  # a key and a string
    pieces = text.split('"', most_quotes)
    structure = "".join(pieces[::2])
    return len(pieces) > most_quotes or sum(map(structure.count, ",[{")) > _MOST_VALUES


def check_lists(config: GenerationConfig) -> None:
    """Refuse stops and banned words that would slow the other requests."""
    for name, most in _MOST_ENTRIES.items():
        entries = getattr(config, name)
        if not isinstance(entries, tuple):
            continue
        if len(entries) > most:
            raise LimitError(f"{name} has {len(entries):,} entries, and this server takes {most:,}")
        if any(not isinstance(entry, int) and len(entry) > _LONGEST_ENTRY for entry in entries):
            raise LimitError(f"an entry of {name} is longer than this server's limit of {_LONGEST_ENTRY:,}")


def content_parts(messages: Any) -> list[Any]:
    """The parts of messages that are not checked yet. Too many are refused."""
    listed = messages if isinstance(messages, list) else []
    contents = [message.get("content") for message in listed if isinstance(message, Mapping)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    if len(parts) > _MOST_PARTS:
        raise LimitError(f"the messages have {len(parts):,} parts, and this server takes {_MOST_PARTS:,}")
    return parts


def with_downloads(messages: list[Any], downloads: Mapping[str, Any]) -> list[Any]:
    """A copy of checked messages, in whose media parts each URL is what was downloaded from it."""

    def replaced(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: item if name in _NO_SOURCE else replaced(item) for name, item in value.items()}
        if isinstance(value, list):
            return [replaced(item) for item in value]
        return downloads.get(value, value) if isinstance(value, str) else value

    def content(parts: list[Any]) -> list[Any]:
        return [part if isinstance(part, str) else replaced(part) for part in parts]

    return [
        {**each, "content": content(each["content"])} if isinstance(each.get("content"), list) else each
        for each in messages
    ]
