"""One immutable, validated set of generation options for the API, the command line and batch rows."""

from __future__ import annotations

import copy
import json
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self, overload

from mmproc import checks
from mmproc.checkpoint.defaults import eos_token_ids, model_config_options, saved_options
from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import OptionError, OptionWarning, located
from mmproc.protocols.config import fields

if TYPE_CHECKING:  # the command line and the cache server start without `tokenizers`
    from mmproc.checkpoint.tokenizer import Tokenizer

_OPENAI_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "n": "num_return_sequences",
}
OPENAI_OPTIONS = (*fields.TYPES, *_OPENAI_NAMES, "top_logprobs")
"""The names that `from_openai` reads."""
# Options of transformers that would change the answer, and their neutral values.
_UNSUPPORTED: Mapping[str, object] = {
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "sequence_bias": None,
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "exponential_decay_length_penalty": None,
}
_TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls")
_HOLD_DICTS = ("logit_bias", "response_format", "tools", "tool_choice")  # so they cannot be hashed
_TRANSFORMERS_NAMES = {"diversity_penalty": "diversity_rate", "stop_strings": "stop"}


class GenerationConfig(fields.GenerationFields):
    """How to generate. An option left unset reads as None, and the engine takes it from the checkpoint.

    An unknown name, a bad value or a contradiction raises `OptionError`. An option that the strategy does
    not read gives an `OptionWarning`. docs/generation.md describes each option.
    """

    def __init__(self, /, **options: Any) -> None:
        given = vars(self)  # holds exactly the options that are set
        given.update(_checked(options))
        if problem := fields.contradiction(given):
            raise OptionError(problem)
        if unread := fields.ignored(given, given):
            warnings.warn(unread, OptionWarning, stacklevel=2)

    @property
    def decode_strategy(self) -> fields.Strategy:  # type: ignore[override]
        """The strategy that these options stand for, before any checkpoint's defaults."""
        return fields.strategy(vars(self)) or "greedy_search"

    @property
    def logit_bias(self) -> dict[int, float] | None:  # type: ignore[override]
        """A copy, since a dict could be changed."""
        return copy.copy(vars(self).get("logit_bias"))

    @property
    def response_format(self) -> dict[str, Any] | None:  # type: ignore[override]
        """A copy, since a dict could be changed."""
        return copy.deepcopy(vars(self).get("response_format"))

    @property
    def tools(self) -> tuple[dict[str, Any], ...] | None:  # type: ignore[override]
        """A copy, since a dict could be changed."""
        return copy.deepcopy(vars(self).get("tools"))

    @property
    def tool_choice(self) -> Any:  # type: ignore[override]
        """A copy, since a dict could be changed."""
        return copy.deepcopy(vars(self).get("tool_choice"))

    @overload
    @classmethod
    def from_dict(cls, options: Mapping[str, Any], return_unused: Literal[False] = False) -> Self: ...
    @overload
    @classmethod
    def from_dict(
        cls, options: Mapping[str, Any], return_unused: Literal[True]
    ) -> tuple[Self, dict[str, Any]]: ...
    @classmethod
    def from_dict(cls, options: Mapping[str, Any], return_unused: bool = False) -> Any:
        """Build from options by name. With `return_unused`, unknown keys come back and are no error.

        The tool options come back too, since they also shape the prompt.
        """
        options = _mapping(options)
        if not return_unused:
            return cls(**{str(name): value for name, value in options.items()})
        unused = {
            name: value
            for name, value in options.items()
            if name not in fields.TYPES or name in _TOOL_OPTIONS
        }
        return cls(**_known(options)), unused

    @overload
    @classmethod
    def from_openai(cls, body: Mapping[str, Any], return_unused: Literal[False] = False) -> Self: ...
    @overload
    @classmethod
    def from_openai(
        cls, body: Mapping[str, Any], return_unused: Literal[True]
    ) -> tuple[Self, dict[str, Any]]: ...
    @classmethod
    def from_openai(cls, body: Mapping[str, Any], return_unused: bool = False) -> Any:
        """Like `from_dict`, for a chat completion request: OpenAI's names too, and a temperature samples."""
        options = {name: value for name, value in _mapping(body).items() if value is not None}
        for theirs, ours in _OPENAI_NAMES.items():
            if theirs in options:
                with located(theirs):
                    value = fields.checked(ours, options.pop(theirs))
                if options.setdefault(ours, value) != value:
                    raise OptionError(f"{theirs}={value} contradicts {ours}={options[ours]!r}")
        if "top_logprobs" in options:
            top = options.pop("top_logprobs")
            if options.get("logprobs", True) is True:
                options["logprobs"] = top
            elif top:
                raise OptionError(f"top_logprobs={top!r} needs logprobs to be true")
        if _asks_to_sample(options):
            options.setdefault("do_sample", True)
        return cls.from_dict(options, True) if return_unused else cls.from_dict(options)

    @classmethod
    def from_model_config(cls, model_config: Any) -> Self:
        """The generation options in a model's config (a dict, or transformers' object) and its text part.

        A `seed` there is the training's, and is left out.
        """
        config = _mapping(model_config.to_dict() if hasattr(model_config, "to_dict") else model_config)
        return cls()._over(_checked(_known(model_config_options(config))))

    @classmethod
    def from_pretrained(
        cls, model: str | os.PathLike[str] | Checkpoint, *, revision: str | None = None, **overrides: Any
    ) -> Self:
        """`overrides`, then the checkpoint's generation_config.json, then its model config."""
        checkpoint = model if isinstance(model, Checkpoint) else Checkpoint.open(model, revision=revision)
        saved = {
            _TRANSFORMERS_NAMES.get(name, name): value for name, value in saved_options(checkpoint).items()
        }
        unsupported = [
            name for name, neutral in _UNSUPPORTED.items() if saved.get(name) not in (None, neutral)
        ]
        if unsupported:
            message = f"{checkpoint.name} sets {', '.join(unsupported)}, which mmproc does not apply"
            warnings.warn(message, OptionWarning, stacklevel=2)
        with located(f"{checkpoint.name}: generation defaults"):
            defaults = cls()._over(_checked(_known(saved)))
            defaults = defaults.with_defaults(cls.from_model_config(checkpoint.config))
        return cls(**overrides).over_checkpoint(defaults)

    def update(self, **changes: Any) -> Self:
        """A copy with `changes`, validated again. None unsets an option."""
        return type(self)(**{**vars(self), **changes})

    def with_defaults(self, defaults: GenerationConfig) -> Self:
        """A copy whose unset options come from `defaults`, except those that would contradict it."""
        return self._over(vars(defaults))

    def over_checkpoint(self, defaults: GenerationConfig) -> Self:
        """`with_defaults`, less the defaults that would keep a config which asks to sample from sampling."""
        return self._over(fields.usable_defaults(vars(self), vars(defaults)))

    def _over(self, defaults: Mapping[str, Any]) -> Self:
        """A copy with each default that it lacks and does not contradict. The values are checked already."""
        if not defaults:
            return self
        merged = copy.copy(self)
        options, taken = vars(merged), set(vars(self))
        for pair in ({"max_new_tokens", "max_length"}, {"min_new_tokens", "min_length"}):
            if taken & pair:  # two ways to say one thing
                taken |= pair
        for name in fields.TYPES:
            wanted = name in defaults and name not in taken
            if wanted and not fields.contradiction({**options, name: defaults[name]}):
                options[name] = defaults[name]
        return merged

    def to_dict(self, diff: bool = False) -> dict[str, Any]:
        """Every option, None where unset; with `diff`, only those that are set. `from_dict` reads either."""
        options: dict[str, Any] = json.loads(self.to_json(diff))
        return options

    def to_json(self, diff: bool = False) -> str:
        """`to_dict` as JSON text."""
        given = vars(self)
        return json.dumps({name: given.get(name) for name in fields.TYPES if name in given or not diff})

    def __eq__(self, other: object) -> bool:
        return vars(self) == vars(other) if isinstance(other, GenerationConfig) else NotImplemented

    def __hash__(self) -> int:
        return hash(frozenset((name, value) for name, value in vars(self).items() if name not in _HOLD_DICTS))

    def __repr__(self) -> str:
        return f"GenerationConfig({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a GenerationConfig is immutable; update({name}=...) returns a changed copy")

    __delattr__ = __setattr__


def _mapping(options: Any) -> dict[str, Any]:
    if not isinstance(options, Mapping):
        raise OptionError(f"expected a mapping of options, got {type(options).__name__}")
    return dict(options)


def _asks_to_sample(body: Mapping[str, Any]) -> bool:
    """Whether an OpenAI request, which has no `do_sample`, sets an option that only sampling can honour."""
    if "decode_strategy" in body or body.get("num_beams", 1) != 1:
        return False
    shapes_distribution = any(name in body for name in fields.SAMPLING_OPTIONS)
    return shapes_distribution or body.get("num_return_sequences", 1) != 1


def _known(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in fields.TYPES}


def _checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that are set, in the form that a config stores."""
    for name in options:
        if ours := _OPENAI_NAMES.get(name) or _TRANSFORMERS_NAMES.get(name):
            raise OptionError(f"unknown generation option {name!r} (did you mean {ours!r}?)")
    checks.known_names(options, fields.TYPES, "generation option")
    values = {name: fields.checked(name, value) for name, value in options.items() if value is not None}
    return {name: value for name, value in values.items() if value is not None}


def checkpoint_defaults(checkpoint: Checkpoint, tokenizer: Tokenizer) -> GenerationConfig:
    """What applies to a request that sets nothing."""
    return GenerationConfig.from_pretrained(checkpoint, eos_token_id=eos_token_ids(checkpoint, tokenizer))


def resolve(config: GenerationConfig | None, defaults: GenerationConfig) -> GenerationConfig:
    """`config` over `defaults`. Its `decode_strategy` is final: greedy, unless one of the two chose another.

    It raises for a contradiction, and warns of an ignored option, that only the two together can show.
    """
    config = checks.instance_or_default("config", config, GenerationConfig)
    merged = config.over_checkpoint(defaults)
    own, together = vars(config), vars(merged)
    if fields.strategy(together) is None:
        together = {**together, "do_sample": False}
    if problem := fields.contradiction(together):
        raise OptionError(f"with the checkpoint's defaults, {problem}")
    if fields.strategy(own) != fields.strategy(together) and (unread := fields.ignored(own, together)):
        warnings.warn(f"with the checkpoint's defaults, {unread}", OptionWarning, stacklevel=4)
    return merged
