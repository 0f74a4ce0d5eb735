"""`response_format` and `tool_choice`: which tokens keep an answer on its way to what was asked for."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import GenerationError, MissingDependencyError, OptionError
from mmproc.protocols.config.fields import answer_pattern, json_schema
from mmproc.protocols.config.settings import RequestSettings
from mmproc.protocols.formats.calls import ToolCallParser
from mmproc.protocols.formats.rules import Rules

_TAG_MARK = b"\xff"  # starts a special token in llguidance's bytes
_FEW_TOKENS = 128  # a choice among no more is searched for pieces of words: about 25 of an enum's values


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
    rules = Rules({})
    for answer in _answers(rules, response_format):
        _validate(rules.lark(answer))


def _answers(rules: Rules, response_format: Mapping[str, Any] | None) -> list[str]:
    """The expression for an answer in this format, or none for free text."""
    if (pattern := answer_pattern(response_format)) is not None:
        return [rules.pattern(pattern)]
    schema = json_schema(response_format)
    return [] if schema is None else [rules.json(schema)]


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
        answers = [] if use.mode == "required" else _answers(rules, settings.config.response_format)
        if use.enforced and not (parser and parser.has_grammar):
            raise OptionError("tool_choice and strict tools need a tool_parser with a grammar for its calls")
        if use.functions and parser and parser.has_grammar:
            calls = parser.calls_grammar(rules, use.functions, use.parallel)
            if not settings.has_format:
                return rules.lark(calls), parser.start
            answers.append(f"{rules.text(parser.start)} {calls}")
        return rules.lark(rules.either(answers)), ""


class _Outlook(NamedTuple):
    """What a grammar says of the next tokens. Both a draft and the choice of a token ask for it."""

    allowed: NDArray[np.uint8]
    certain: list[int]
    open_end: list[int]


class Matcher:
    """One sequence's state in a grammar. With a `trigger`, the answer is free until it has that text."""

    def __init__(self, matcher: Any, tokenizer: Any, eos_ids: tuple[int, ...], trigger: str) -> None:
        self._matcher = matcher
        self._tokenizer = tokenizer
        self._eos_ids = eos_ids
        self._trigger = trigger
        self._tail = ""  # the latest text, which may hold the first part of the trigger
        self._outlook: _Outlook | None = None

    def fork(self) -> Matcher:
        twin = copy.copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    @property
    def is_over(self) -> bool:
        """Whether only the EOS can follow."""
        return bool(self._matcher.is_stopped())

    def allowed(self) -> NDArray[np.uint8] | None:
        """Bit i % 8 of byte i // 8 says whether token i may come next. None while the answer is free.

        Text that the grammar dictates takes the tokenizer's own tokens, which are those that the model knows.
        """
        return None if self._trigger else self._look_ahead().allowed

    def forced_text(self) -> tuple[list[int], list[int]]:
        """The tokens that must come next, and those of any further text that must, but may start a token."""
        if self._trigger:
            return [], []
        outlook = self._look_ahead()
        return outlook.certain, outlook.open_end

    def _look_ahead(self) -> _Outlook:
        if self._outlook is None:
            bits = _mask(self._matcher).copy()
            few = _few_tokens(bits)
            certain, open_end = self._forced_tokens() if few else ([], [])
            _set_bits(bits, set(few).difference(certain[:1]) if certain else self._pieces(few), False)
            _set_bits(bits, self._eos_ids, self._matcher.is_accepting())
            self._outlook = _Outlook(bits, certain, open_end)
        return self._outlook

    def _forced_tokens(self) -> tuple[list[int], list[int]]:
        """The certain ones end before any tag in the text, which as a token of its own would not match."""
        twin = self._matcher.deep_copy()  # one that has looked ahead over a tag can no longer make its mask
        token_ids = twin.compute_ff_tokens()
        certain = token_ids[: self._matcher.validate_tokens(token_ids)] if token_ids else []
        rest = twin.compute_ff_bytes()[len(self._tokenizer.decode_bytes(certain)) :].partition(_TAG_MARK)[0]
        return certain, self._tokenizer.tokenize_bytes(rest) if rest else []

    def _pieces(self, token_ids: list[int]) -> list[int]:
        """Those of the allowed tokens that, however the text goes on, are the start of a longer one of them.

        Between "animal" and "apple" they are `a`, `an`, `ap` and so on. No text needs them.
        """
        texts = {
            each: self._tokenizer.decode_bytes([each]) for each in token_ids if each not in self._eos_ids
        }
        starts = {text[:length] for text in texts.values() for length in range(1, len(text))}

        def is_joined(text: bytes, ending: bytes) -> bool:
            first = texts.get(self._tokenizer.tokenize_bytes(text + ending)[0], b"")
            return len(first) > len(text) and (text + ending).startswith(first)

        return [
            token_id
            for token_id, text in texts.items()
            if text in starts and all(is_joined(text, ending) for ending in self._endings(token_id))
        ]

    def _endings(self, token_id: int) -> Iterator[bytes]:
        """Texts one of which must follow the token. One is empty if it may be the last, or many could."""
        matcher = _after(self._matcher, token_id)
        if forced := matcher.compute_ff_bytes():
            yield forced
            return
        next_ids = [] if matcher.is_accepting() else _few_tokens(_mask(matcher))
        if not next_ids:
            yield b""
        for each in next_ids:
            yield self._tokenizer.decode_bytes([each]) + _after(matcher, each).compute_ff_bytes()

    def push(self, token_id: int) -> None:
        self._outlook = None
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


def _after(matcher: Any, token_id: int) -> Any:
    twin = matcher.deep_copy()
    twin.consume_token(token_id)
    return twin


def _mask(matcher: Any) -> NDArray[np.uint8]:
    return np.frombuffer(matcher.compute_bitmask(), np.uint8)


def _few_tokens(bits: NDArray[np.uint8]) -> list[int]:
    """The tokens of a mask, or none if they are many."""
    if np.count_nonzero(bits) > _FEW_TOKENS:
        return []
    token_ids: list[int] = np.flatnonzero(np.unpackbits(bits, bitorder="little").view(bool)).tolist()
    return token_ids if len(token_ids) <= _FEW_TOKENS else []


def _set_bits(bits: NDArray[np.uint8], token_ids: Iterable[int], value: bool) -> None:
    for token_id in token_ids:
        byte, bit = divmod(token_id, 8)
        bits[byte] = bits[byte] & (0xFF ^ (1 << bit)) | (value << bit)
