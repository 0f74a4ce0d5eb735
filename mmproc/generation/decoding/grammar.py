"""`response_format` and `tool_choice`: which tokens keep an answer on its way to what was asked for."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import GenerationError, MissingDependencyError, OptionError
from mmproc.protocols.config.fields import json_schema
from mmproc.protocols.config.settings import RequestSettings
from mmproc.protocols.formats.calls import ToolCallParser
from mmproc.protocols.formats.rules import Rules


def _llguidance() -> Any:
    try:
        import llguidance
    except ImportError as error:
        raise MissingDependencyError(
            "response_format needs llguidance, from mmproc's 'torch' extra: pip install 'mmproc[torch]'"
        ) from error
    return llguidance


def check_response_format(response_format: Mapping[str, Any] | None) -> None:
    """Refuse a schema that cannot be enforced. It needs no tokenizer."""
    schema = json_schema(response_format)
    if schema is not None:
        rules = Rules({})
        _validate(rules.lark(rules.json(schema)))


@lru_cache(16)
def _validate(grammar: str) -> None:
    failed, messages = _llguidance().LLMatcher.validate_grammar_with_warnings(grammar)
    if failed:
        raise _unenforceable("response_format", messages[0])


def _unenforceable(option: str, message: str) -> OptionError:
    return OptionError(f"{option}: the schema cannot be enforced: {message.splitlines()[0]:.300}")


class Grammars:
    """Starts matchers for one tokenizer, which is indexed when the first is needed."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, calls: ToolCallParser | None) -> None:
        self._backend = tokenizer.backend
        self._size = max(vocab_size, tokenizer.backend.get_vocab_size())
        self._tokenizer = lru_cache(4)(self._index)
        self._calls = calls
        added = {token.content: i for i, token in tokenizer.backend.get_added_tokens_decoder().items()}
        self._marker_ids = {each: added[each] for each in calls.markers if each in added} if calls else {}

    def _index(self, eos_id: int) -> Any:
        try:
            return _llguidance().LLTokenizer(self._backend.to_str(), self._size, eos_id)
        except ValueError as error:
            raise OptionError(f"a format cannot be enforced with this tokenizer: {error}") from None

    def start(self, settings: RequestSettings) -> Matcher | None:
        """A matcher for the request's answers, or None if they are free."""
        if not settings.has_format and not settings.tool_use.enforced:
            return None
        option = "tools" if settings.tool_use.enforced else "response_format"
        if not settings.eos_ids:
            raise OptionError(f"{option} needs an eos_token_id to end the answer with")
        grammar, trigger = self.grammar(settings)
        tokenizer = self._tokenizer(settings.eos_ids[0])
        matcher = _llguidance().LLMatcher(tokenizer, grammar, log_level=0)
        if matcher.is_error():
            raise _unenforceable(option, matcher.get_error())
        return Matcher(matcher, tokenizer, settings.eos_ids, trigger)

    def grammar(self, settings: RequestSettings) -> tuple[str, str]:
        """The grammar, and the text after which it holds."""
        rules, use, parser = Rules(self._marker_ids), settings.tool_use, self._calls
        schema = json_schema(settings.config.response_format)
        answers = [] if schema is None or use.mode == "required" else [rules.json(schema)]
        if use.enforced and not (parser and parser.has_grammar):
            raise OptionError("tool_choice and strict tools need a tool_parser with a grammar for its calls")
        if use.functions and parser and parser.has_grammar:
            calls = parser.calls_grammar(rules, use.functions, use.parallel)
            if not settings.has_format:
                return rules.lark(calls), parser.start
            answers.append(f"{rules.text(parser.start)} {calls}")
        return rules.lark(rules.either(answers)), ""


class Matcher:
    """One sequence's state in a grammar. With a `trigger`, the answer is free until it has that text."""

    def __init__(self, matcher: Any, tokenizer: Any, eos_ids: tuple[int, ...], trigger: str) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._trigger = trigger
        self._tail = ""  # the latest text, which may hold the first part of the trigger

    def fork(self) -> Matcher:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    @property
    def is_over(self) -> bool:
        """Whether only the EOS can follow."""
        return bool(self._matcher.is_stopped())

    def allowed(self) -> NDArray[np.uint8] | None:
        """Bit i % 8 of byte i // 8 says whether token i may come next. None while the answer is free."""
        if self._trigger:
            return None
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8).copy()
        is_complete = self._matcher.is_accepting()
        for token_id in self._eos_ids:
            byte, bit = divmod(token_id, 8)
            if is_complete:
                bits[byte] |= 1 << bit
            else:
                bits[byte] &= 0xFF ^ (1 << bit)
        return bits

    def push(self, token_id: int) -> None:
        if self._trigger:
            self._watch(token_id)
        elif token_id not in self._eos_ids and not self._matcher.consume_token(token_id):
            raise GenerationError(f"the format failed: {self._matcher.get_error().splitlines()[0]}")

    def _watch(self, token_id: int) -> None:
        text = self._tail + self._tokenizer.decode_str([token_id])
        self._tail = text[-len(self._trigger) + 1 :]
        _, trigger, rest = text.partition(self._trigger)
        if not trigger:
            return
        # The token may reach past the trigger. If no call starts that way, this was only text.
        rest_ids = self._tokenizer.greedy_tokenize(rest) if rest else []
        if self._matcher.validate_tokens(rest_ids) == len(rest_ids):
            self._matcher.consume_tokens(rest_ids)
            self._trigger = ""
