"""How much the engine does at once, and what it keeps."""

from __future__ import annotations

from dataclasses import dataclass, field

from mmproc.errors import OptionError
from mmproc.generation.parsers import ReasoningParser, ToolCallParser


@dataclass(frozen=True)
class EngineOptions:
    """A size left as None is chosen for the device. docs/generation.md describes each option."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_step_tokens: int | None = None
    kv_cache_tokens: int | None = None
    vision_cache_bytes: int | None = None
    prefix_cache: bool = True
    accelerate: bool = True
    reasoning_parser: ReasoningParser | None = field(default_factory=ReasoningParser)
    tool_parser: ToolCallParser | None = field(default_factory=ToolCallParser)

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("prefix_cache", "accelerate"):
                valid, wanted = isinstance(value, bool), "True or False"
            elif name.endswith("_parser"):
                kind = ToolCallParser if name == "tool_parser" else ReasoningParser
                valid, wanted = value is None or isinstance(value, kind), f"a {kind.__name__} or None"
            else:
                least = 0 if name == "vision_cache_bytes" else 1
                valid = value is None or (type(value) is int and value >= least)
                wanted = f"an integer of at least {least}"
            if not valid:
                raise OptionError(f"{name} must be {wanted}, got {value!r}")
