"""Tokenizes a prompt without reading each of its thousands of placeholders.

An added token is cut out before anything else is tokenized, so the text around a run of them gives the same
ids whatever the run's length. transformers tokenizes the text with each run cut to two, and the ids repeat.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import BatchEncoding, TokenizersBackend

_LONG_RUN = re.compile(r"([<\[][^<>\[\]\s]{1,40}[>\]])\1{7,}")  # such as <image> or [IMG], 8 times or more
# The options that are followed here. Any other that is set leaves the call to transformers.
_FOLLOWED = {
    "add_special_tokens", "padding_strategy", "truncation_strategy", "padding_side", "return_tensors",
    "return_token_type_ids", "return_attention_mask", "verbose",
}  # fmt: skip


def accelerated(original: Any) -> Any:
    """A copy of the tokenizer, of the same class, that is quick on long runs. Or itself, if it cannot be."""
    if getattr(type(original), "_encode_plus", None) is not TokenizersBackend._encode_plus:
        return original
    return _with_steps(copy.copy(original))


def _with_steps(tokenizer: Any) -> Any:
    steps = _TokenizerSteps(tokenizer)
    tokenizer._encode_plus, tokenizer.__reduce_ex__ = steps.encode, steps.reduce
    return tokenizer


class _ShortenedRun(NamedTuple):
    start: int  # in the short text, where its token stands twice
    token: str
    length: int  # in tokens, before it was shortened


class _TokenizerSteps:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._added = dict.fromkeys(tokenizer.get_added_vocab())  # ordered, so that pickles are alike

    def encode(self, text: Any, *args: Any, **options: Any) -> Any:
        is_batch = isinstance(text, list) and all(isinstance(entry, str) for entry in text)
        if is_batch and not args and self._can_follow(options):
            side = options.get("padding_side") or self._tokenizer.padding_side
            if batch := self._encode_by_runs(list(text), options | {"padding_side": side}):
                return batch
        return self._encode_in_full(text, *args, **options)

    def reduce(self, protocol: int) -> tuple[Any, ...]:
        """A copy or a pickle gets steps of its own, which follow its settings and not the original's."""
        plain = object.__new__(type(self._tokenizer))
        vars(plain).update(vars(self._tokenizer))
        del plain._encode_plus, plain.__reduce_ex__
        return _with_steps, (plain,)

    def _encode_in_full(self, text: Any, *args: Any, **options: Any) -> Any:
        return type(self._tokenizer)._encode_plus(self._tokenizer, text, *args, **options)

    def _can_follow(self, options: Mapping[str, Any]) -> bool:
        return (
            not any(value for name, value in options.items() if name not in _FOLLOWED)
            and not self._tokenizer.split_special_tokens
            and options.get("truncation_strategy") == "do_not_truncate"
            and options.get("padding_strategy") in ("do_not_pad", "longest")
            and options.get("return_tensors") in (None, "pt")
        )

    def _encode_by_runs(self, texts: list[str], options: dict[str, Any]) -> BatchEncoding | None:
        """None if there is no long run, or if transformers has a warning or an error for these texts."""
        shortened = [self._shorten(text) for text in texts]
        if not any(runs for _, runs in shortened):
            return None
        short = self._encode_in_full([text for text, _ in shortened], **options | {"return_tensors": None})
        repeats = []
        for encoding, (_, runs) in zip(short.encodings, shortened, strict=True):
            if (row := _repeats(encoding, runs)) is None:
                return None
            repeats.append(row)
        lengths = [int(row.sum()) for row in repeats]
        longest = max(lengths)
        is_ragged = min(lengths) < longest and options["padding_strategy"] == "do_not_pad"
        if is_ragged or longest > self._tokenizer.model_max_length:
            return None

        fills = {
            "input_ids": self._tokenizer.pad_token_id or 0,
            "token_type_ids": self._tokenizer.pad_token_type_id,
            "attention_mask": 0,
        }
        fields = {}
        for name, rows in short.items():
            field = np.full((len(rows), longest), fills[name], np.int64)
            for out, row, counts, length in zip(field, rows, repeats, lengths, strict=True):
                start = longest - length if options["padding_side"] == "left" else 0
                out[start : start + length] = np.repeat(row, counts)
            fields[name] = torch.from_numpy(field) if options.get("return_tensors") else field.tolist()
        encodings = _EncodingsOnDemand(len(texts), lambda: self._encode_in_full(texts, **options).encodings)
        return BatchEncoding(fields, encodings, n_sequences=1)

    def _shorten(self, text: str) -> tuple[str, list[_ShortenedRun]]:
        runs: list[_ShortenedRun] = []
        removed = 0

        def shorten(match: re.Match[str]) -> str:
            nonlocal removed
            token, size = match[1], match.end() - match.start()
            if token not in self._added:
                return match[0]
            runs.append(_ShortenedRun(match.start() - removed, token, size // len(token)))
            removed += size - 2 * len(token)
            return 2 * token

        return _LONG_RUN.sub(shorten, text), runs


def _repeats(encoding: Any, runs: Sequence[_ShortenedRun]) -> NDArray[np.int64] | None:
    """How often each token of a short text stands in the full one: never, for padding.

    None if a run did not come out as two tokens, as when a longer added token overlaps it.
    """
    counts = np.array(encoding.attention_mask, np.int64)
    indices = {span: index for index, span in enumerate(encoding.offsets)}
    for start, token, length in runs:
        middle, end = start + len(token), start + 2 * len(token)
        if (start, middle) not in indices or (middle, end) not in indices:
            return None
        counts[indices[start, middle]] = length - 1
    return counts


class _EncodingsOnDemand(Sequence[Any]):
    """What is behind a batch's `tokens()` and `char_to_token()`, which no processor asks for."""

    def __init__(self, count: int, encode: Callable[[], list[Any]]) -> None:
        self._count = count
        self._encodings = cache(encode)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._encodings()[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._encodings(),)
