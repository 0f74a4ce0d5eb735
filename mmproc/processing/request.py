"""A request as the caller gave it, and the plan that says what it would come to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np

from mmproc import checks
from mmproc.errors import OptionError
from mmproc.inputs import Ints, Modality, Span, Turn
from mmproc.media_item import Grid, Size
from mmproc.processing.parts import MediaPart

Overflow = Literal["error", "shrink", "drop_turns", "truncate"]
POLICIES = get_args(Overflow)


@dataclass(frozen=True)
class RawChat:
    """Messages, and what the chat template gets besides. None of it is checked yet."""

    messages: Any
    add_generation_prompt: Any = True
    chat_template_kwargs: Any = None
    tools: Any = None
    continue_final_message: Any = False
    chat_template: Any = None


@dataclass(frozen=True)
class RawText:
    """Text that needs no template, with a marker for each part."""

    text: Any
    parts: Sequence[MediaPart]


@dataclass(frozen=True)
class RawIds:
    """Token ids that already hold all of each part's placeholders."""

    ids: Ints
    parts: Sequence[MediaPart]


RawPrompt = RawChat | RawText | RawIds


@dataclass(frozen=True)
class CallOptions:
    """The options of one call. `mm_processor_kwargs` is checked later, against the family's options."""

    mm_processor_kwargs: Any = None
    max_model_len: int | None = None
    overflow: str = "error"
    completion: Ints = field(default_factory=lambda: np.empty(0, np.int64))
    """Tokens that follow the prompt, and count toward its length."""
    return_turns: bool = False
    return_text_layers: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.overflow, str) or self.overflow not in POLICIES:
            raise OptionError(checks.unknown("overflow policy", self.overflow, POLICIES))
        checks.flag("return_turns", self.return_turns)
        checks.flag("return_text_layers", self.return_text_layers)
        if self.max_model_len is not None:
            object.__setattr__(self, "max_model_len", checks.count("max_model_len", self.max_model_len))


@dataclass(frozen=True)
class PlannedItem:
    """A `MediaItem` before it is decoded. The fields that both have are equal."""

    modality: Modality
    where: str
    """Its part in the request, such as "messages[0].content[1]"."""
    source: str | None
    """A name for its source that is safe to print. None for a uuid that came with no data."""
    spans: tuple[Span, ...]
    source_size: Size
    resized_size: Size
    grid_thw: Grid
    timestamps: tuple[float, ...] | None
    fps: float | None
    nbytes: int
    """The memory that its resized pixels, or its features, will take."""
    seconds: tuple[float, float] | None = None
    """For audio, where it starts and ends in its source."""

    @property
    def num_tokens(self) -> int:
        """How many placeholder tokens the item fills."""
        return sum(span.length for span in self.spans)


@dataclass(frozen=True, eq=False)
class Plan:
    """`ModelInputs` before any item is decoded. The fields that both have are equal."""

    input_ids: Ints = field(repr=False)
    """(N,)"""
    token_type_ids: Ints = field(repr=False)
    """(N,)"""
    items: tuple[PlannedItem, ...]
    changes: tuple[str, ...]
    """What the overflow policy changed. What a damaged file lacks shows only when it is decoded."""
    turns: tuple[Turn, ...] | None = field(repr=False)
    nbytes: int
    """The memory that the call's result will hold."""

    def __len__(self) -> int:
        return len(self.input_ids)
