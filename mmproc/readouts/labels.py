"""Finds the tokens with which a model would start its answer with each label."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any, NamedTuple

from mmproc import checks
from mmproc.checkpoint.tokenizer import is_unicode
from mmproc.errors import ContextLengthError, NotNativeError, OptionError, RequestError
from mmproc.inputs import ModelInputs
from mmproc.lru import Lru
from mmproc.processor import Messages, MultiModalProcessor
from mmproc.protocols.readouts import LabelTokens, Tokens

_QUESTION = {"role": "user", "content": "a"}
_PROBE = "probe"
_TEMPLATE_OPTIONS = ("chat_template", "chat_template_kwargs")
_TEMPLATES_KEPT = 16


def checked_labels(name: str, labels: Any) -> tuple[str, ...]:
    """Two or more different labels, without the blanks around them."""
    is_list = isinstance(labels, Iterable) and not isinstance(labels, str | bytes | Mapping)
    given = list(labels) if is_list else []
    if len(given) < 2 or not all(
        isinstance(each, str) and each.strip() and is_unicode(each) for each in given
    ):
        raise checks.refusal(name, "a list of two or more strings, none of them empty", labels)
    stripped = dict.fromkeys(str(label).strip() for label in given)
    if len(stripped) < len(given):
        raise checks.refusal(name, "different from each other", labels)
    return tuple(stripped)


class _AnswerStart(NamedTuple):
    """How a template's generation prompt must end for a label to come next, and the labels' tokens there."""

    dropped: Tokens
    """Its last tokens, if they merge with what follows, as a final space does with a word."""
    added: Tokens
    """Such as the end of a thought that it opened."""
    labels: LabelTokens

    @property
    def length(self) -> int:
        """The most tokens that are computed beyond the template's own prompt."""
        longest = max(len(tokens) for each in self.labels.spellings.values() for tokens in each)
        return max(len(self.added) - len(self.dropped) + longest - 1, 0)


class Labeller:
    """Turns conversations into prompts after which a label comes next. Threads may share it."""

    def __init__(self, processor: MultiModalProcessor, labels: Any, *, both_cases: bool = True) -> None:
        self._processor = processor
        self._labels = checked_labels("labels", labels)
        self._both_cases = both_cases
        self._starts = Lru[str, _AnswerStart](max_items=_TEMPLATES_KEPT)

    def prepare(self, messages: Messages, **options: Any) -> tuple[ModelInputs, LabelTokens]:
        """It takes the keywords of the processor's call."""
        given = {**checks.mapping("chat_template_kwargs", options.get("chat_template_kwargs")), **options}
        if given.get("continue_final_message") or given.get("add_generation_prompt") is False:
            raise OptionError("a label starts a new answer, so the prompt must end in its generation prompt")
        if given.get("enable_thinking"):
            raise OptionError("enable_thinking cannot apply: labels are scored before any thought")
        options = self._without_thinking(options)
        start = self._answer_start({name: options.get(name) for name in _TEMPLATE_OPTIONS})
        if (start.dropped or start.added) and not self._processor.is_native:
            raise NotNativeError.of("ending this template's prompt for a label", self._processor.model_type)
        if options.get("max_model_len") is not None:
            options["max_model_len"] = checks.count("max_model_len", options["max_model_len"]) - start.length
            if options["max_model_len"] < 1:
                raise ContextLengthError("the longest label leaves no room for a prompt in max_model_len")
        return _with_ending(self._processor(messages, **options), start), start.labels

    def _without_thinking(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """The options with thinking off, if the template has that switch."""
        variables = {**(options.get("chat_template_kwargs") or {}), "enable_thinking": False}
        try:
            self._text(
                [_QUESTION], chat_template=options.get("chat_template"), chat_template_kwargs=variables
            )
        except OptionError:
            del variables["enable_thinking"]
        return {**options, "chat_template_kwargs": variables}

    def _answer_start(self, options: Mapping[str, Any]) -> _AnswerStart:
        key = repr(options)
        start = self._starts.get(key)
        if start is None:
            start = self._find_answer_start(options)
            self._starts.put(key, start)
        return start

    def _find_answer_start(self, options: Mapping[str, Any]) -> _AnswerStart:
        """Each label is tokenised together with the text before it, as it was in training."""
        prompt = self._text([_QUESTION], **options)
        lead, end_ids = self._lead_and_ends(prompt, options)
        if prompt.endswith(_QUESTION["content"]):  # no generation prompt: keep label and question apart
            prompt = ""
        whole = {
            label: [self._encode(prompt + lead + spelling) for spelling in self._spellings(label)]
            for label in self._labels
        }
        # Each label keeps at least one token of its own.
        opening = _shared(
            [self._encode(prompt + lead), *(ids[:-1] for each in whole.values() for ids in each)]
        )
        prompt_ids = self._encode(prompt)
        kept = len(_shared([prompt_ids, opening]))
        spellings = {label: {ids[len(opening) :] for ids in each} for label, each in whole.items()}
        return _AnswerStart(prompt_ids[kept:], opening[kept:], _disjoint(spellings, end_ids))

    def _lead_and_ends(self, prompt: str, options: Mapping[str, Any]) -> tuple[str, Sequence[int]]:
        """The text between the generation prompt and an answer's first word, and the tokens that end one."""
        answer = {"role": "assistant", "content": _PROBE}
        try:
            answered = self._text([_QUESTION, answer], add_generation_prompt=False, **options)
        except RequestError:  # a template for one question only
            answered = ""
        before = answered.rpartition(_PROBE)[0]
        lead = before.removeprefix(prompt) if before.startswith(prompt) else ""
        tags, end_ids = self._processor.encoding.reasoning_parser, self._processor.eos_token_ids
        if tags is None:
            return lead, end_ids
        if (prompt + lead).rstrip().endswith(tags.start):
            lead += f"{tags.end}\n\n"
        elif tags.answer_tags and tags.end not in prompt + lead:  # the model opens its thought itself
            opening, closing = tags.answer_tags
            return lead + tags.start + tags.end + opening, self._encode(closing)[:1]
        return lead, end_ids

    def _spellings(self, label: str) -> set[str]:
        """The label, and the same with its first letter in the other case, unless that is another label."""
        other = label[0].swapcase() + label[1:]
        return {label, other} if self._both_cases and other not in self._labels else {label}

    def _text(self, messages: Messages, **options: Any) -> str:
        return self._processor.with_pictures(messages, **options).text

    def _encode(self, text: str) -> Tokens:
        return tuple(self._processor.tokenizer.encode(text))


def _shared(sequences: Sequence[Tokens]) -> Tokens:
    """The longest start that they all have."""
    columns = zip(*sequences, strict=False)
    return tuple(column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns))


def _disjoint(spellings: Mapping[str, set[Tokens]], end_ids: Sequence[int]) -> LabelTokens:
    """A label whose tokens start another's counts only if the answer ends there, or "cat" would always
    beat "cat food".
    """
    owners: dict[Tokens, str] = {}
    for label, each in spellings.items():
        for tokens in each:
            if owners.setdefault(tokens, label) != label:
                raise OptionError(
                    f"to this model's tokenizer, {owners[tokens]!r} and {label!r} are one label"
                )
    starts = {tokens[:length] for tokens in owners for length in range(1, len(tokens))}
    ended = {}
    for label, each in spellings.items():
        endings = [(end_id,) for end_id in end_ids] if each & starts else [()]
        if not endings:
            raise OptionError(f"{label!r} starts another label, and this model has no token to end an answer")
        ended[label] = tuple(sorted(tokens + ending for tokens in each for ending in endings))
    return LabelTokens(ended)


def _with_ending(inputs: ModelInputs, start: _AnswerStart) -> ModelInputs:
    if start.dropped:
        kept = len(inputs) - len(start.dropped)
        if tuple(inputs.input_ids[kept:].tolist()) != start.dropped:
            raise RequestError("this prompt does not end as the template's others do, so no label can follow")
        inputs = replace(
            inputs,
            input_ids=inputs.input_ids[:kept],
            token_type_ids=inputs.token_type_ids[:kept],
            position_ids=inputs.position_ids[:, :kept],
            token_extras={name: values[:kept] for name, values in inputs.token_extras.items()},
        )
    return inputs.with_tokens(start.added) if start.added else inputs
