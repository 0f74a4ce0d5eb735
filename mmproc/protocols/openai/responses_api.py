"""Reads a request of OpenAI's Responses API, by rewriting it as one of Chat Completions."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmproc import checks
from mmproc.errors import RequestError, located
from mmproc.protocols.openai.requests import (
    ChatRequest,
    non_null_fields,
    parse_chat_request,
    require_supported,
)

_STATELESS = "this server stores nothing, so send the whole conversation as 'input'"
_REFUSED_FIELDS = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": "this server stores no prompts",
    "messages": "the Responses API calls it 'input'",
    "functions": "give them as 'tools'",
}
_LOGPROBS = "message.output_text.logprobs"
_ITEM_TYPES = ("message", "reasoning", "function_call", "function_call_output")
_TRUNCATIONS = {"disabled": {}, "auto": {"overflow": "drop_turns"}}


def parse_responses_request(body: Any) -> ChatRequest:
    """Read the JSON body. Fields that need no rewriting go to `parse_chat_request` as they are."""
    fields = non_null_fields(body, "a request")
    for name, reason in _REFUSED_FIELDS.items():
        if name in fields:
            raise RequestError(f"the field {name!r} is not supported: {reason}")
    require_supported("background", fields.pop("background", False), [False])
    fields.pop("max_tool_calls", None)  # it bounds only OpenAI's built-in tools
    if "input" not in fields:
        raise RequestError("a request needs 'input'")

    chat: dict[str, Any] = {"messages": _messages(fields.pop("input"), fields.pop("instructions", ""))}
    chat |= _TRUNCATIONS[checks.choice("truncation", fields.pop("truncation", "disabled"), _TRUNCATIONS)]
    if "max_output_tokens" in fields:
        chat["max_completion_tokens"] = checks.count("max_output_tokens", fields.pop("max_output_tokens"))
    if _LOGPROBS in _listed("include", fields.pop("include", [])) or fields.get("top_logprobs"):
        chat["logprobs"] = True
    else:
        fields.pop("top_logprobs", None)
    text = _object("text", fields.pop("text", {}), "format", "verbosity")
    if "format" in text:
        chat["response_format"] = _response_format(text["format"])
    # A thought is given whole, so there is no summary to ask for.
    reasoning = _object("reasoning", fields.pop("reasoning", {}), "effort", "summary", "generate_summary")
    if "effort" in reasoning:
        chat["reasoning_effort"] = reasoning["effort"]
    if "tools" in fields:
        chat["tools"] = [_tool(tool) for tool in _listed("tools", fields.pop("tools"))]
    if "tool_choice" in fields:
        chat["tool_choice"] = _tool_choice(fields.pop("tool_choice"))

    if twice := chat.keys() & fields.keys():
        raise RequestError(f"{min(twice)!r} says again what a field of the Responses API says")
    request = parse_chat_request(fields | chat, callers_fields=["stream"])
    if (request.config.num_return_sequences or 1) > 1:
        raise RequestError("a response holds one answer; for more, use /v1/chat/completions")
    return request


def _messages(given: Any, instructions: Any) -> list[dict[str, Any]]:
    """The processor reads the Responses API's content parts, so only the items around them are rewritten."""
    items = [{"role": "user", "content": given}] if isinstance(given, str) else _listed("input", given)
    messages: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    for index, item in enumerate(items):
        with located(f"input[{index}]"):
            _add_item(messages, non_null_fields(item, "an item"))
    return messages


def _add_item(messages: list[dict[str, Any]], item: dict[str, Any]) -> None:
    """A thought, a text and calls that follow one another are one assistant's message."""
    kind = item.get("type", "message" if "role" in item or "id" not in item else "item_reference")
    if kind == "item_reference":
        raise RequestError(f"an item_reference is not supported: {_STATELESS}")
    checks.choice("an item's type", kind, _ITEM_TYPES)
    if kind == "function_call_output":
        call_id, output = _required(item, "call_id"), _required(item, "output")
        messages.append({"role": "tool", "tool_call_id": call_id, "content": output})
    elif kind == "function_call":
        function = {"name": _required(item, "name"), "arguments": _required(item, "arguments")}
        call = {"id": _required(item, "call_id"), "type": "function", "function": function}
        _answer(messages).setdefault("tool_calls", []).append(call)
    elif kind == "reasoning":
        parts = _listed("a thought's content", item.get("content") or item.get("summary") or [])
        if thought := "".join(str(non_null_fields(part, "a part").get("text", "")) for part in parts):
            _answer(messages, lacking="reasoning_content")["reasoning_content"] = thought
    elif item.get("role") == "assistant":
        _answer(messages, lacking="content")["content"] = _required(item, "content")
    else:
        messages.append({"role": _required(item, "role"), "content": _required(item, "content")})


def _answer(messages: list[dict[str, Any]], lacking: str | None = None) -> dict[str, Any]:
    """The assistant's message at the end. A new one is begun if there is none that lacks this field."""
    if not messages or messages[-1]["role"] != "assistant" or lacking in messages[-1]:
        messages.append({"role": "assistant"})
    return messages[-1]


def _response_format(given: Any) -> dict[str, Any]:
    about = non_null_fields(given, "text.format")
    return {"type": about.pop("type"), "json_schema": about} if about.get("type") == "json_schema" else about


def _tool(given: Any) -> dict[str, Any]:
    function = non_null_fields(given, "a tool")
    require_supported("a tool's type", function.pop("type", None), ["function"])
    _required(function, "name")
    return {"type": "function", "function": function}


def _tool_choice(given: Any) -> Any:
    match given:
        case {"type": "allowed_tools", "tools": [*tools]}:
            allowed = {"mode": given.get("mode", "auto"), "tools": [_tool(tool) for tool in tools]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
        case {"type": _}:
            return _tool(given)
    return given


def _object(name: str, given: Any, *known: str) -> dict[str, Any]:
    fields = non_null_fields(given, name)
    checks.known_names(fields, known, f"field of {name}")
    return fields


def _listed(name: str, given: Any) -> list[Any]:
    if not isinstance(given, list):
        raise checks.refusal(name, "a list", given)
    return given


def _required(fields: Mapping[str, Any], name: str) -> Any:
    if name not in fields:
        raise RequestError(f"{name!r} is missing")
    return fields[name]
