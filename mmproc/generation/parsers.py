"""Find the thought and the tool calls in an answer. Subclass either parser and pass it to the engine."""

from mmproc.protocols.formats.calls import ToolCallParser
from mmproc.protocols.formats.functions import ToolCall
from mmproc.protocols.formats.thoughts import ReasoningParser

__all__ = ["ReasoningParser", "ToolCall", "ToolCallParser"]
