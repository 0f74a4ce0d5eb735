"""What a config's `tools`, `tool_choice` and `parallel_tool_calls` ask for together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from mmproc import checks
from mmproc.errors import OptionError, located
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.formats.functions import Functions, functions_of
from mmproc.protocols.formats.schemas import check_limits

Mode = Literal["none", "auto", "required"]


@dataclass(frozen=True)
class ToolUse:
    """Which functions an answer may call, and how."""

    functions: Functions
    mode: Mode
    parallel: bool
    """Whether it may make more than one call."""
    enforced: bool
    """Whether a grammar holds the calls to this. Otherwise the model writes what it likes."""


def tool_use(config: GenerationConfig) -> ToolUse:
    """The config's tool options, combined and checked.

    It refuses a choice that the tools cannot meet, and a schema to enforce that is past the limits.
    """
    offered = functions_of(config.tools or ())
    mode, names, parallel = _read_choice(config.tool_choice or "auto")
    parallel = parallel and config.parallel_tool_calls is not False
    if not offered and (mode == "required" or names):
        raise OptionError("tool_choice asks for a call, and there are no tools")
    checks.known_names(names or (), offered, "function in tool_choice")

    functions = offered if names is None else {name: offered[name] for name in names}
    if mode == "required" and not functions:
        raise OptionError("tool_choice asks for a call, and allows no tool")
    if mode == "none" or (offered and not functions):
        return ToolUse({}, "none", parallel, enforced=False)

    is_narrowed = mode == "required" or names is not None or not parallel
    enforced = bool(functions) and (is_narrowed or any(each.strict for each in functions.values()))
    if mode == "required" and config.ignore_eos:
        raise OptionError("tool_choice needs an end to the answer, which ignore_eos=True rules out")
    if enforced or config.response_format:
        for function in functions.values():
            with located(f"the tool {function.name!r}"):
                check_limits(function.parameters)
    return ToolUse(functions, mode, parallel, enforced)


def prompt_tools(config: GenerationConfig) -> list[dict[str, Any]] | None:
    """The tools that the chat template should show to the model."""
    tools = config.tools
    return list(tools) if tools and config.tool_choice != "none" else None


def _read_choice(choice: str | Mapping[str, Any]) -> tuple[Mode, list[str] | None, bool]:
    """The mode, the only functions to call if it names any, and whether it allows several calls."""
    match choice:
        case "none" | "auto" | "required" as mode:
            return mode, None, True
        case {"type": "function", "function": {"name": str() as name}}:
            return "required", [name], False
        case {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto" | "required" as mode, "tools": [*tools]},
        }:
            if all(isinstance(tool, Mapping) and functions_of([tool]) for tool in tools):
                return mode, list(functions_of(tools)), True
    raise checks.refusal("tool_choice", '"none", "auto", "required", a function or allowed_tools', choice)
