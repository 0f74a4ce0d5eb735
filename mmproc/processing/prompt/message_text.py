"""Finds each message in the text that a chat template wrote, with no help from the template.

Nearly every template has a loop over the messages, and what one pass of it writes is that message's *block*:

    <|im_start|>assistant\\nIt is a cat.<|im_end|>\\n
    `------ header -------'`-------- body --------'

A copy of the template marks where each pass begins. The whole conversation is rendered at once, so it does
not matter if the template rewrites earlier messages, as Qwen3's does with their thoughts.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from jinja2 import nodes

from mmproc.checkpoint.template import ChatTemplate
from mmproc.errors import RequestError

TemplateMessage = Mapping[str, Any]

_MARK_FUNCTION = "mmproc_mark"
_MARK = "\ud801"  # lone surrogates, which no valid text holds
_PROBE = "\ud802"
_TAG_OR_CHARACTER = re.compile(r"<[^<>\s]*>|.", re.DOTALL)


class Body(NamedTuple):
    """The characters `text[start:end]` that belong to `messages[message]`."""

    message: int
    start: int
    end: int


class MessageLocator:
    """Finds the bodies of messages for one template."""

    def __init__(self, template: ChatTemplate, named_tokens: Mapping[str, str]) -> None:
        self._template = template
        self._marking = ChatTemplate(template.source, named_tokens, _mark_loops)

    def bodies(
        self, messages: Sequence[TemplateMessage], variables: Mapping[str, Any], text: str
    ) -> list[Body]:
        """The bodies in `text`, which the template made of these arguments, in order and with no overlap."""
        return _Search(self._template, self._marking, messages, variables, text).bodies()


class _Search:
    def __init__(
        self,
        template: ChatTemplate,
        marking: ChatTemplate,
        messages: Sequence[TemplateMessage],
        variables: Mapping[str, Any],
        text: str,
    ) -> None:
        self._template = template
        self._marking = marking
        self._messages = messages
        self._variables = variables
        self._text = text
        unmarked, self._blocks = self._render_blocks(messages)
        if len(unmarked) != len(text):  # the text itself may differ, if the template writes the time
            raise RequestError("this model's chat template does not show where its messages begin and end")

    def bodies(self) -> list[Body]:
        bodies = [self._body_in_block(index) for index in self._blocks]
        for index in range(len(self._messages)):
            if index not in self._blocks:
                bodies = _inserted(bodies, self._body_outside_loop(index))
        return sorted((body for body in bodies if body.start < body.end), key=lambda body: body.start)

    def _render_blocks(self, messages: Sequence[TemplateMessage]) -> tuple[str, dict[int, slice]]:
        """The text, and by message the last block that is not blank."""
        index_of = {id(message): str(index) for index, message in enumerate(messages)}

        def mark(loop_value: Any = None) -> str:
            return _MARK + index_of.get(id(loop_value), "") + _MARK

        pieces = self._marking.render(messages, {**self._variables, _MARK_FUNCTION: mark}).split(_MARK)
        labels, texts = ["", *pieces[1::2]], pieces[::2]
        blocks = {}
        start = 0
        for label, text in zip(labels, texts, strict=True):
            if label and text.strip():
                blocks[int(label)] = slice(start, start + len(text))
            start += len(text)
        return "".join(texts), blocks

    def _body_in_block(self, index: int) -> Body:
        span = self._blocks[index]
        block = self._text[span]
        if self._messages[index]["role"] == "assistant" and self._generation_prompt:
            header_length = _generation_prompt_end(block, self._generation_prompt)
        else:
            header_length = _shared_length(block, self._headers.get(index, ""))
        body = block[header_length:].rstrip()
        if self._generation_prompt:  # some templates write it inside the loop
            body = body.removesuffix(self._generation_prompt.strip()).rstrip()
        start = span.start + header_length
        return Body(index, start, start + len(body))

    def _body_outside_loop(self, index: int) -> Body:
        """A message with no block, such as a leading system message, is where another content would show."""
        probed = [*self._messages[:index], _with_probe(self._messages[index]), *self._messages[index + 1 :]]
        before, probe, after = self._template.render(probed, self._variables).partition(_PROBE)
        if not probe:
            return Body(index, 0, 0)
        start = _shared_length(self._text, before)
        end = len(self._text) - _shared_length(self._text[::-1], after[::-1])
        first_block_start = min((block.start for block in self._blocks.values()), default=0)
        if index == 0 and end <= first_block_start:  # it closes just before the first block
            end = len(self._text[:first_block_start].rstrip())
        return Body(index, start, end)

    @cached_property
    def _generation_prompt(self) -> str:
        """What the template adds for the model to answer after."""
        system = [message for message in self._messages[:1] if message["role"] == "system"]
        users = [message for message in self._messages if message["role"] == "user"]
        question = [*system, *map(_with_probe, users[:1])] or self._messages
        without, with_prompt = (
            self._template.render(question, {**self._variables, "add_generation_prompt": flag})
            for flag in (False, True)
        )
        return with_prompt[_shared_length(without, with_prompt) :]

    @cached_property
    def _headers(self) -> dict[int, str]:
        """What comes before the content in each block, seen by putting a probe in the content's place."""
        probed = [
            _with_probe(message) if index in self._blocks else message
            for index, message in enumerate(self._messages)
        ]
        text, blocks = self._render_blocks(probed)
        return {index: text[at].partition(_PROBE)[0] for index, at in blocks.items() if _PROBE in text[at]}


def _mark_loops(node: nodes.Node) -> None:
    """Edit a template so that each outermost loop writes a mark at the start of a pass and after the last."""

    def mark(*arguments: nodes.Expr) -> nodes.Output:
        call = nodes.Call(nodes.Name(_MARK_FUNCTION, "load"), list(arguments), [], None, None)
        return nodes.Output([call], lineno=1)

    for _, statements in node.iter_fields(only=("body", "elif_", "else_")):
        for statement in list(statements):
            if isinstance(statement, nodes.If):
                _mark_loops(statement)
            elif isinstance(statement, nodes.For) and isinstance(statement.target, nodes.Name):
                statement.body.insert(0, mark(nodes.Name(statement.target.name, "load")))
                position = next(at for at, other in enumerate(statements) if other is statement)
                statements.insert(position + 1, mark())


def _with_probe(message: TemplateMessage) -> TemplateMessage:
    is_string = isinstance(message["content"], str)
    return {**message, "content": _PROBE if is_string else [{"type": "text", "text": _PROBE}]}


def _generation_prompt_end(block: str, generation_prompt: str) -> int:
    """Where an answer's block stops following the generation prompt. The model would write the rest.

    Tags are compared whole, so that `<table>` shares nothing with `<think>`.
    """
    header = generation_prompt.lstrip()
    position = block.find(header.split()[0]) if header else -1
    if position < 0:
        return 0
    for piece in _TAG_OR_CHARACTER.findall(header):
        if not block.startswith(piece, position):
            break
        position += len(piece)
    return position


def _shared_length(first: str, second: str) -> int:
    """How many characters the two texts have in common at their start."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (by character is what is wanted)


def _inserted(bodies: Sequence[Body], new: Body) -> list[Body]:
    """The bodies with `new` cut out of any that holds it, as when a tool's result is inside an answer."""
    result = [new]
    for body in bodies:
        if new.start < body.end and body.start < new.end:
            result += [body._replace(end=new.start), body._replace(start=new.end)]
        else:
            result.append(body)
    return result
