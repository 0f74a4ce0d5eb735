"""What `Engine.astream` yields. An event's `index` says which of the result's `outputs` it belongs to."""

from mmproc.protocols.results import (
    ChoiceEnd,
    GenerationResult,
    LogprobsDelta,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
)

__all__ = ["ChoiceEnd", "GenerationResult", "LogprobsDelta", "ReasoningDelta", "TextDelta", "ToolCallDelta"]
