"""Chooses how each answer is read: which of the engine's parsers apply to it."""

from __future__ import annotations

from mmproc.checkpoint.tokenizer import Tokenizer
from mmproc.generation.decoding.detokenizer import Vocabulary
from mmproc.generation.decoding.sequence import Sequence
from mmproc.generation.decoding.thought import opens_thought
from mmproc.generation.decoding.transcript import Transcript
from mmproc.generation.parsers import ReasoningParser, ToolCallParser, reader_class


class CompletionBuilder:
    """Applies one engine's parsers to its answers."""

    def __init__(
        self, tokenizer: Tokenizer, reasoning: ReasoningParser | None, tools: ToolCallParser | None
    ) -> None:
        self._vocabulary = Vocabulary(tokenizer.backend)
        self._reasoning = reasoning
        self._tools = tools
        markers = [marker for parser in (reasoning, tools) if parser for marker in parser.markers]
        self._tag_ids = {token_id for marker in markers for token_id in tokenizer.encode(marker)}

    def transcript(self, sequence: Sequence, index: int) -> Transcript:
        """For the sequence that becomes the result's `outputs[index]`.

        In a JSON answer, and in a call that the model was made to write, a tag is only text in a string.
        """
        settings, use = sequence.settings, sequence.settings.tool_use
        thoughts, calls = self._reasoning, self._tools
        in_thought = thoughts is not None and opens_thought(sequence.prompt, thoughts, self._vocabulary)
        if settings.has_format and not in_thought:
            thoughts = None
        if calls and not use.functions and (use.mode == "none" or settings.has_format or calls.needs_tools):
            calls = None
        reader = reader_class(thoughts, calls)(thoughts, calls, use.functions, in_thought)
        return Transcript(sequence, index, reader, self._vocabulary, self._tag_ids)
