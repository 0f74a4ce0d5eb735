"""What the engine returns: plain data."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal

from mmproc.errors import MMProcError
from mmproc.protocols.formats.functions import ToolCall as ToolCall

FinishReason = Literal["stop", "length", "repetition", "error"]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's log-probability under the model, before penalties, temperature and constraints."""

    token_id: int
    token: str
    logprob: float
    top: tuple[TokenLogprob, ...] = ()
    """The likeliest tokens at this place, best first."""
    bytes: bytes = b""
    """The token's raw bytes, which may be part of a character."""


@dataclass(frozen=True)
class Completion:
    """One returned sequence."""

    text: str
    """The decode of `token_ids`, cut before any stop string."""
    token_ids: list[int]
    """Includes the EOS or stop tokens that ended it."""
    finish_reason: FinishReason
    content: str = ""
    """The text without the thought and the tool calls."""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    logprobs: list[TokenLogprob] | None = None
    score: float | None = None
    """From beam search: the summed log-probability over length ** length_penalty."""
    content_logprobs: list[TokenLogprob] | None = None
    """Those of `logprobs` whose bytes join to `content`. A token that is partly in it is cut to that part."""
    reasoning_tokens: int = 0
    """How many of `token_ids` it took to write `reasoning`, up to its last character."""


@dataclass(frozen=True)
class Usage:
    """A request's token counts."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    """Summed over the returned sequences."""
    cached_tokens: int = 0
    """Prompt tokens whose KV came from another request."""
    accepted_prediction_tokens: int = 0
    """Tokens of the config's `prediction` that the answer followed."""
    rejected_prediction_tokens: int = 0
    """Its other tokens. Both counts are 0 for a request that goes without drafts."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, kw_only=True)
class GenerationResult(Completion):
    """A finished request. The fields that it shares with `Completion` are those of `outputs[0]`."""

    request_id: Hashable
    outputs: tuple[Completion, ...] = ()
    """`num_return_sequences` of them; beams come best first."""
    usage: Usage = Usage()
    error: MMProcError | None = None
    """Why the request failed. Then `finish_reason` is "error" and there are no outputs."""

    @classmethod
    def failure(cls, request_id: Hashable, error: MMProcError) -> GenerationResult:
        return cls("", [], "error", request_id=request_id, error=error)
