"""Runs a checkpoint's Jinja chat template in a sandbox, under the conventions that transformers set."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import CheckpointError, RequestError

Position = Literal["first", "later", "after_call"]
"""Where a message stands in a conversation. "after_call" is a tool's result that follows tool calls."""

_PROBE = "mmproc probe"
_CALL_ID = "call00001"
_CLOCK_OR_CHANCE = re.compile(r"\b(strftime_now|random|lipsum)\b")  # all that the sandbox has of either


class _GenerationBlocks(Extension):
    """`{% generation %}` marks text for training masks. Here it is its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


_ENVIRONMENT = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationBlocks, loopcontrols]
)
_ENVIRONMENT.filters["tojson"] = _to_json
_ENVIRONMENT.globals.update(raise_exception=_raise, strftime_now=lambda form: datetime.now().strftime(form))


def read_template(checkpoint: Checkpoint) -> str | None:
    """The template's source, from the first place that has one, in the order of transformers' processors."""
    template = (
        checkpoint.json("processor_config.json").get("chat_template")
        or checkpoint.json("chat_template.json").get("chat_template")
        or checkpoint.text("chat_template.jinja")
        or checkpoint.json("tokenizer_config.json").get("chat_template")
    )
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    return template.get("default") if isinstance(template, dict) else template


class ChatTemplate:
    """A compiled template, and what it can be seen to do."""

    def __init__(
        self,
        source: str,
        named_tokens: Mapping[str, str],
        rewrite: Callable[[nodes.Template], None] | None = None,
    ) -> None:
        """`rewrite` edits the syntax tree before it is compiled."""
        self._rewrite = rewrite
        self.source = source
        self.is_repeatable = _CLOCK_OR_CHANCE.search(source) is None
        """Whether the same messages and variables always give the same text."""
        self._named_tokens = named_tokens
        self._shown: dict[tuple[str, Position, bool], bool] = {}
        try:
            self.variables = frozenset(meta.find_undeclared_variables(_ENVIRONMENT.parse(source)))
            tree = _ENVIRONMENT.parse(source)
            if rewrite is not None:
                rewrite(tree)
            self._template = _ENVIRONMENT.from_string(tree)
        except (jinja2.TemplateError, RecursionError, SyntaxError) as error:  # the last two: deep nesting
            raise CheckpointError(f"the chat template is not valid Jinja: {error}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return ChatTemplate, (self.source, self._named_tokens, self._rewrite)

    def render(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(
                {"tools": None, "documents": None, **self._named_tokens, **variables, "messages": messages}
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise RequestError(f"the chat template refused the messages: {error}") from error

    @cached_property
    def opens_thought(self) -> bool:
        """Whether, left to itself, the template starts the answer inside `<think>`."""
        messages = [{"role": "user", "content": [{"type": "text", "text": _PROBE}]}]
        with suppress(RequestError):
            return self.render(messages, {"add_generation_prompt": True}).rstrip().endswith("<think>")
        return False

    @cached_property
    def needs_parsed_arguments(self) -> bool:
        """Whether a tool call's arguments must be a mapping, since as JSON text they would come out wrong."""
        arguments = {"query": _PROBE}
        from_mapping = self._tool_call_text(arguments)
        if _PROBE not in from_mapping or repr(arguments) in from_mapping:
            return False
        return from_mapping != self._tool_call_text(json.dumps(arguments))

    def _tool_call_text(self, arguments: Any) -> str:
        """A conversation that ends in a tool call, or "" if the template refuses it."""
        for content in ("a", [{"type": "text", "text": "a"}]):
            answer = {"role": "assistant", "content": content, "tool_calls": [_call(arguments)]}
            with suppress(RequestError):
                return self.render([{"role": "user", "content": content}, answer], {})
        return ""

    def shows(self, role: str, position: Position, *, as_string: bool) -> bool:
        """Whether the text of such a message reaches the prompt. Many templates drop some in silence."""
        case = (role, position, as_string)
        if case not in self._shown:
            self._shown[case] = any(map(self._keeps_probe, _conversations(role, position, as_string)))
        return self._shown[case]

    def _keeps_probe(self, messages: Sequence[Mapping[str, Any]]) -> bool:
        try:
            text = self.render(messages, {"add_generation_prompt": False})
        except RequestError:
            return False
        return _PROBE in text and f"'{_PROBE}'" not in text  # quoted, it is a list printed as Python


def _call(arguments: Any) -> dict[str, Any]:
    return {"id": _CALL_ID, "type": "function", "function": {"name": "find", "arguments": arguments}}


def _conversations(role: str, position: Position, as_string: bool) -> Iterator[list[dict[str, Any]]]:
    """Short conversations that have `_PROBE` in such a message. A template may refuse some of them."""

    def message(role: str, text: str) -> dict[str, Any]:
        return {"role": role, "content": text if as_string else [{"type": "text", "text": text}]}

    probe, question, answer = message(role, _PROBE), message("user", "a"), message("assistant", "a")
    earlier = [question] if role == "assistant" else [question, answer]
    before = [] if position == "first" else earlier
    if role != "user":
        yield [*before, probe, message("user", "b")]
    yield [*before, probe]
    if position == "after_call":
        yield [question, {**answer, "tool_calls": [_call({})]}, {**probe, "tool_call_id": _CALL_ID}]
