"""Rewrites a conversation's turns and tool calls for a template that is stricter than chat APIs are.

No text is lost, and an answer keeps its own turn, so that its labels are right.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from mmproc.checkpoint.tokenizer import is_unicode
from mmproc.errors import RequestError
from mmproc.processing.messages import FILLER, Message, joined


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """The leading system messages are joined, and a later one becomes a user message.

    It stays in its place, since the answers before it were written without it. Only a call's results may
    overtake it: templates look for them straight after the call.
    """
    leading = list(takewhile(lambda message: message.role == "system", messages))
    arranged = [joined(leading)] if len(leading) > 1 else [*leading]
    waiting: list[Message] = []
    for message in messages[len(leading) :]:
        if message.role == "system":
            waiting.append(replace(message, role="user"))
        elif message.role == "tool":
            arranged.append(message)
        else:
            arranged += [*waiting, message]
            waiting = []
    return [*arranged, *waiting]


def with_system_in_question(messages: Sequence[Message]) -> list[Message]:
    """The leading system message opens the last question, or becomes one if there is none."""
    system, *rest = messages
    questions = [at for at, message in enumerate(rest) if message.role == "user"]
    if not questions:
        return [replace(system, role="user"), *rest]
    question = rest[questions[-1]]
    rest[questions[-1]] = replace(question, content=joined([system, question]).content)
    return rest


def with_results_after_calls(messages: Sequence[Message]) -> list[Message]:
    """Where call messages come in a row, each result moves up to its own call, where templates look for it.

    call a, call b, result a, result b  ->  call a, result a, call b, result b
    """
    groups: list[list[Message]] = [[]]
    group_of_call: dict[str, list[Message]] = {}
    for message in messages:
        if message.role == "tool":
            group_of_call.get(str(message.fields.get("tool_call_id")), groups[-1]).append(message)
            continue
        groups.append([message])
        if "tool_calls" in message.fields:
            calls = message.fields["tool_calls"]
            group_of_call |= {str(call["id"]): groups[-1] for call in calls if "id" in call}
        else:
            group_of_call = {}
    return [message for group in groups for message in group]


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Questions and answers take turns, with any calls and results between a question and its answer.

    User messages in a row are joined. An empty message fills any other gap:

        user, user, call, result, user    ->  user + user, call, result, (assistant), user
        assistant, user                   ->  (user), assistant, user
    """
    arranged: list[Message] = []
    is_question_open = False
    for message in messages:
        if arranged and arranged[-1].role == message.role == "user":
            arranged[-1] = joined([arranged[-1], message])
            continue
        if message.role == "user":
            if is_question_open:
                arranged.append(Message("assistant", (), FILLER))
            is_question_open = True
        elif message.role == "assistant":
            if not is_question_open:
                arranged.append(Message("user", (), FILLER))
            is_question_open = "tool_calls" in message.fields
        # Some templates refuse an empty string, but take an empty text part.
        arranged.append(replace(message, content=()) if message.content == "" else message)
    return arranged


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
