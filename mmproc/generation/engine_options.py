"""How much the engine does at once, and what it keeps."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields

from mmproc import checks
from mmproc.errors import OptionError
from mmproc.generation.parsers import ReasoningParser, ToolCallParser
from mmproc.protocols.config.fields import TYPES


@dataclass(frozen=True)
class EngineOptions:
    """An engine's checked options, as in docs/generation.md. A size left as None is chosen for the device."""

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_step_tokens: int | None = None
    kv_cache_tokens: int | None = None
    vision_cache_bytes: int | None = None
    prefix_cache: bool = True
    drafts: bool = True
    accelerate: bool = True
    quantization: str | None = None
    reasoning_parser: ReasoningParser | None = field(default_factory=ReasoningParser)
    tool_parser: ToolCallParser | None = field(default_factory=ToolCallParser)

    def __post_init__(self) -> None:
        for name, check in _CHECKS.items():
            object.__setattr__(self, name, check(name, getattr(self, name)))


def _size(least: int) -> checks.Check:
    """Checks an integer that may be None."""
    return lambda name, value: None if value is None else checks.integer(name, value, least)


def _parser(kind: type[object]) -> checks.Check:
    """Checks an instance of `kind` that may be None."""
    return lambda name, value: None if value is None else checks.instance_or_default(name, value, kind)


_CHECKS: dict[str, checks.Check] = {
    "max_model_len": _size(least=1),
    "max_num_seqs": _size(least=1),
    "max_step_tokens": _size(least=1),
    "kv_cache_tokens": _size(least=1),
    "vision_cache_bytes": _size(least=0),
    "prefix_cache": checks.flag,
    "drafts": checks.flag,
    "accelerate": checks.flag,
    "quantization": lambda name, value: None if value is None else checks.choice(name, value, ["int8"]),
    "reasoning_parser": _parser(ReasoningParser),
    "tool_parser": _parser(ToolCallParser),
}
ENGINE_OPTIONS = tuple(option.name for option in fields(EngineOptions))


def refuse_unknown(names: Iterable[str], known: Collection[str], what: str = "option") -> None:
    """Raise for a name that is not known, and say where a generation option belongs."""
    for name in names:
        if name in known:
            continue
        config_name = "max_new_tokens" if name == "max_tokens" else name
        if config_name in TYPES:
            raise OptionError(f"{name} goes in the config: GenerationConfig({config_name}=...)")
        raise OptionError(checks.unknown(what, name, known))
