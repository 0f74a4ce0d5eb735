"""Translates a serving request's sampling, stopping and length fields to a `GenerationConfig`, and back."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from mmproc import checks
from mmproc.checkpoint import defaults
from mmproc.checkpoint.files import Checkpoint
from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.errors import OptionError
from mmproc.inputs import Ints
from mmproc.processing.parts import valid_text
from mmproc.protocols.config import fields
from mmproc.protocols.config.generation_config import GenerationConfig, checkpoint_defaults, resolve
from mmproc.protocols.config.room import answer_limit

# The result always has these fields. Each has the value that does nothing, where nobody set another.
_NEUTRAL = {
    "temperature": 1.0,
    "top_p": 1.0,
    "top_k": 0,
    "repetition_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
# The fields that `GenerationConfig.from_openai` reads.
_SHARED_INTEGERS = ("top_k", "max_tokens", "max_completion_tokens", "reasoning_max_tokens")
_SHARED_FIELDS = (*_NEUTRAL, *_SHARED_INTEGERS, "min_p", "do_sample", "logit_bias")
# The serving engine honours these, and here they are only checked. Each integer has its least value.
_PASSED_INTEGERS = {
    "n": 1,
    "best_of": 1,
    "seed": -math.inf,
    "min_tokens": 0,
    "top_logprobs": 0,
    "prompt_logprobs": -1,
}
_PASSED_OPTIONS = ("n", "top_logprobs", "logprobs", "ignore_eos", "skip_special_tokens")
_RESPONSE_FORMATS = ("text", "json_object", "json_schema", "structural_tag")
_LEAST_TEMPERATURE = 1e-5  # a smaller one means greedy decoding


def either(request: Mapping[str, Any], name: str, alias: str) -> Any:
    """The value of a field that has two names, or None if it has none."""
    values = [request[key] for key in (name, alias) if not is_empty(request.get(key))]
    if len(values) == 2 and not np.array_equal(*values):
        raise OptionError(f"{name} and {alias} disagree; give one")
    return values[0] if values else None


def is_empty(value: Any) -> bool:
    """Whether a field is None, or a string or collection with nothing in it."""
    if isinstance(value, np.ndarray):
        return value.size == 0
    return value is None or (isinstance(value, str | list | tuple | dict) and not value)


def passed_fields(request: Mapping[str, Any]) -> dict[str, int]:
    """Check the fields that only the serving engine reads, and return its integers as plain ones."""
    integers = {
        name: checks.integer(name, request[name], least, most=math.inf)
        for name, least in _PASSED_INTEGERS.items()
        if request.get(name) is not None
    }
    GenerationConfig.from_openai({name: integers.get(name, request.get(name)) for name in _PASSED_OPTIONS})
    if request.get("response_format") is not None:
        kind = checks.mapping("response_format", request["response_format"]).get("type")
        checks.choice("the type of response_format", kind, _RESPONSE_FORMATS)
    return integers


class SamplingFields:
    """Resolves a request's settings as the engine does, and writes them as a serving engine reads them."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, context_length: int | None) -> None:
        self._context_length = context_length
        self._checkpoint = checkpoint
        self._tokenizer = tokenizer
        self._vocab_size = defaults.vocab_size(checkpoint, tokenizer)

    @cached_property
    def _defaults(self) -> GenerationConfig:
        """Read on first use, so that a fault in them does not stop a processor that never generates."""
        return checkpoint_defaults(self._checkpoint, self._tokenizer)

    def config(self, request: Mapping[str, Any]) -> GenerationConfig:
        """The request's settings over the checkpoint's."""
        body = {name: request[name] for name in _SHARED_FIELDS if not is_empty(request.get(name))}
        body |= {name: checks.as_whole(body[name]) for name in _SHARED_INTEGERS if name in body}
        lists = {
            "stop": _texts(request, "stop"),
            "bad_words": _texts(request, "bad_words"),
            "stop_token_ids": self._id_lists(request, "stop_token_ids"),
            "bad_words_ids": self._id_lists(request, "bad_words_token_ids"),
            "eos_token_id": self.token_ids("eos_token_ids", request.get("eos_token_ids")).tolist(),
        }
        body |= {name: values for name, values in lists.items() if values}
        return resolve(GenerationConfig.from_openai(body), self._defaults)

    def sampling(self, config: GenerationConfig) -> dict[str, Any]:
        """The sampling fields. A serving engine has no `do_sample`, so greedy is written as `top_k=1`."""
        options = vars(config)
        values = {name: options.get(name, neutral) for name, neutral in _NEUTRAL.items()}
        if config.min_p is not None:
            values["min_p"] = config.min_p
        if config.decode_strategy != "sampling" or values["temperature"] < _LEAST_TEMPERATURE:
            values["top_k"] = 1
            values["top_p"] = max(values["top_p"], fields.LEAST_TOP_P)
            values["temperature"] = values["temperature"] or 1.0
        return values

    def stopping(self, config: GenerationConfig) -> dict[str, Any]:
        """The stopping fields. Each list holds the sequences given as ids, then those given as text."""
        stop_ids = [fields.id_tuple(stop) for stop in config.stop_token_ids or ()]
        stops = _distinct([*stop_ids, *map(self._tokenizer.encode, config.stop or ())])
        bad_words = [*(config.bad_words_ids or ()), *self._tokenizer.bad_word_ids(config.bad_words or ())]
        return {
            "eos_token_ids": list(fields.id_tuple(config.eos_token_id)),
            "stop_token_ids": stops,
            "stop_seqs_len": [len(ids) for ids in stops],
            "bad_words_token_ids": _distinct(bad_words),
        }

    def lengths(
        self,
        request: Mapping[str, Any],
        config: GenerationConfig,
        prompt_length: int,
        max_model_len: int | None,
        reasoning_share: float | None,
    ) -> dict[str, Any]:
        """`max_tokens` and `reasoning_max_tokens`, for a request whose `enable_thinking` is true or false."""
        limit = max_model_len
        if limit is None and config.max_new_tokens is None:
            context = self._context_length
            # A longer prompt is no error here: the serving engine may stretch the model's context.
            limit = None if context is None else max(context, prompt_length + 1)
        max_tokens = answer_limit(prompt_length, limit, config)

        if request.get("response_max_tokens") is not None:
            response_limit = checks.count("response_max_tokens", request["response_max_tokens"])
            if not request["enable_thinking"]:
                max_tokens = min(max_tokens or response_limit, response_limit)

        lengths = {"max_tokens": max_tokens}
        if config.reasoning_max_tokens is not None:
            lengths["reasoning_max_tokens"] = config.reasoning_max_tokens
        elif reasoning_share is not None and max_tokens is not None:
            lengths["reasoning_max_tokens"] = max(int(max_tokens * reasoning_share), 1)
        return lengths

    def token_ids(self, name: str, value: Any) -> Ints:
        """A field's flat list of ids, each within the vocabulary. None stands for an empty one."""
        try:
            ids = np.asarray([] if value is None else value)
        except ValueError:
            raise checks.refusal(name, "a flat list of token ids", value) from None
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise checks.refusal(name, "a flat list of token ids", value)
        outside = ids[(ids < 0) | (ids >= self._vocab_size)]
        if outside.size:
            raise OptionError(
                f"{name} holds {outside[0]}, and the vocabulary has ids 0 to {self._vocab_size - 1}"
            )
        return ids.astype(np.int64)

    def _id_lists(self, request: Mapping[str, Any], name: str) -> list[list[int]]:
        """A field whose entries are each an id or a list of ids, as lists."""
        entries = [entry if hasattr(entry, "__len__") else [entry] for entry in _listed(request.get(name))]
        return _distinct(self.token_ids(name, entry).tolist() for entry in entries)


def _texts(request: Mapping[str, Any], name: str) -> list[str]:
    texts = [valid_text(text, f"each of {name}") for text in _listed(request.get(name))]
    return [text for text in texts if text]


def _listed(value: Any) -> list[Any]:
    """A field that takes one value or several."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | np.ndarray) else [value]


def _distinct(sequences: Iterable[Sequence[int]]) -> list[list[int]]:
    """Each sequence once, in order, without empty ones."""
    return [list(ids) for ids in dict.fromkeys(map(tuple, sequences)) if ids]
