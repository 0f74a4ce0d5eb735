"""What the engine tells of an answer under way: the events of `Engine.astream`, and the outputs of `step`.

An event's `index` says which of the result's `outputs` it belongs to. The last event is the result itself.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

from mmproc.protocols.results import Completion, GenerationResult, TokenLogprob, ToolCall

__all__ = ["ChoiceEnd", "GenerationResult", "LogprobsDelta", "ReasoningDelta", "TextDelta", "ToolCallDelta"]


@dataclass(frozen=True, slots=True)
class TextDelta:
    """The next piece of an output's `content`."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class ReasoningDelta:
    """The next piece of an output's `reasoning`."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class ToolCallDelta:
    """An output's `tool_calls[number]`. It comes whole, since only then is it known to be a call."""

    index: int
    number: int
    call: ToolCall


@dataclass(frozen=True, slots=True)
class LogprobsDelta:
    """The next of an output's `content_logprobs`."""

    index: int
    logprobs: tuple[TokenLogprob, ...]


@dataclass(frozen=True, slots=True)
class ChoiceEnd:
    """An output is finished, though the request's others may go on."""

    index: int
    output: Completion


ChoiceEvent = TextDelta | ReasoningDelta | ToolCallDelta | LogprobsDelta | ChoiceEnd
Event = ChoiceEvent | GenerationResult


@dataclass(frozen=True, slots=True)
class StepOutput:
    """What one step did for one request."""

    request_id: Hashable
    text: str
    """The next piece of `result.text`. A request with several sequences gives it all at its end."""
    result: GenerationResult | None = None
    """Set once, when the request has finished or failed."""
    events: tuple[ChoiceEvent, ...] = ()
    """For a request of `Engine.astream`."""
    num_tokens: int = 0
    """How many tokens an unfinished request's answer has so far."""
