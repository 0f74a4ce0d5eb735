"""Rearranges a conversation for a template that is stricter about the order of roles than chat APIs are.

No text is lost, and an answer keeps its own turn, so that its labels are right.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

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
