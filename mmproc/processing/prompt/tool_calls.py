"""Puts an answer's tool calls in the form that a chat template can write."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from mmproc.checkpoint.tokenizer import is_unicode
from mmproc.errors import RequestError


def with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """The call with its arguments as a mapping, where OpenAI's clients send JSON text.

    A model's own broken call comes back in every later request. Its text becomes the one argument
    `arguments`, so that the model sees what it wrote and the chat can go on.
    """
    if "function" in call:
        return {**call, "function": with_parsed_arguments(call["function"])}
    parsed = _parsed(call["arguments"])
    return {**call, "arguments": {"arguments": call["arguments"]} if parsed is None else parsed}


def is_broken(call: Mapping[str, Any]) -> bool:
    """Whether the call's arguments are anything but a JSON object."""
    return _parsed(call.get("function", call)["arguments"]) is None


def _parsed(arguments: Any) -> Mapping[str, Any] | None:
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments.strip() or "{}")
            if not is_unicode(json.dumps(arguments, ensure_ascii=False)):  # half of an escaped emoji
                return None
        except (ValueError, RecursionError):
            return None
    return arguments if isinstance(arguments, Mapping) else None


def call_as_text(call: Mapping[str, Any]) -> str:
    """The call as the model would have written it, for a template with no rule for calls."""
    function = call.get("function", call)
    name, arguments = json.dumps(function["name"], ensure_ascii=False), function["arguments"]
    try:
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    except TypeError as error:
        raise RequestError(f"the arguments of the call to {name} are not JSON: {error}") from None
    return f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>\n'
