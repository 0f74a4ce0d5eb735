"""What can be read off a prompt in place of an answer, the probabilities of labels or a vector, as data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mmproc.errors import MMProcError
from mmproc.protocols.results import GenerationResult, Usage

Tokens = tuple[int, ...]
POOLINGS = ("last", "mean")


@dataclass(frozen=True)
class LabelTokens:
    """Asks how likely an answer is to start with each label."""

    spellings: Mapping[str, tuple[Tokens, ...]]
    """By label: the token sequences whose probabilities add up to its own."""


@dataclass(frozen=True)
class Pooling:
    """Asks for a unit vector, made of the decoder's output."""

    mode: str
    """One of `POOLINGS`: the last token's output, or the mean of all the tokens'."""
    dimensions: int | None = None
    """Keep only the first so many values, and normalise those."""


Readout = LabelTokens | Pooling


def readout_to_json(readout: Readout) -> dict[str, Any]:
    return asdict(readout)


def readout_from_json(fields: Mapping[str, Any]) -> Readout:
    if "spellings" not in fields:
        return Pooling(**fields)
    return LabelTokens({label: tuple(map(tuple, each)) for label, each in fields["spellings"].items()})


@dataclass(frozen=True)
class Classification:
    """How one conversation's answer would start."""

    label: str | None
    """The likeliest. None only with an `error`."""
    probabilities: dict[str, float]
    """By label, in the order given. They sum to 1."""
    coverage: float
    """The probability that the answer starts with any label. Near 0, the model would say something else."""
    usage: Usage = field(default_factory=Usage)
    error: MMProcError | None = None

    @classmethod
    def of(cls, logprobs: Mapping[str, float], usage: Usage) -> Classification:
        """From each label's own log-probability."""
        total = np.logaddexp.reduce(list(logprobs.values()))
        probabilities = {label: float(np.exp(logprob - total)) for label, logprob in logprobs.items()}
        return cls(
            max(logprobs, key=logprobs.__getitem__), probabilities, min(float(np.exp(total)), 1), usage
        )

    @classmethod
    def failure(cls, error: MMProcError) -> Classification:
        return cls(None, {}, 0.0, error=error)


@dataclass(frozen=True, kw_only=True)
class ReadoutResult(GenerationResult):
    """How a request with a `Readout` ends. It has no text, and one of these two."""

    classification: Classification | None = None
    vector: NDArray[np.float32] | None = None
