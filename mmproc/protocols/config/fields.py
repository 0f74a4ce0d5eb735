"""The one list of generation options: what each may hold, and which go together.

Each function takes a mapping of the options that are set, with values that have been checked.
"""

from __future__ import annotations

import json
import reprlib
import sys
from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

from mmproc.errors import OptionError, located
from mmproc.protocols.formats.schemas import check_limits, check_nesting

Strategy = Literal["greedy_search", "sampling", "beam_search"]

_LARGEST = sys.float_info.max  # a bound that shuts out infinity and NaN
_Natural = Annotated[int, Meta(ge=0)]
_Positive = Annotated[int, Meta(ge=1)]
_Width = Annotated[int, Meta(ge=1, le=128)]
_Probability = Annotated[float, Meta(ge=0, le=1)]
_Amount = Annotated[float, Meta(ge=0, le=_LARGEST)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_Text = Annotated[str, Meta(min_length=1)]
_Ids = Annotated[tuple[_Natural, ...], Meta(min_length=1)]


class GenerationFields:
    """The options of `GenerationConfig`. Each annotation is also the check of the option's value.

    The order matters twice. Defaults are laid under a config in this order, so an option follows those that
    it depends on. And `to_dict` keeps it, which stored job ids depend on: never reorder these.
    """

    max_new_tokens: _Positive | None = None
    min_new_tokens: _Natural | None = None
    max_length: _Positive | None = None
    min_length: _Natural | None = None
    num_beams: _Width | None = None
    diversity_rate: _Amount | None = None
    num_beam_groups: _Width | None = None
    length_penalty: Annotated[float, Meta(ge=-20, le=20)] | None = None
    early_stopping: bool | Literal["never"] | None = None
    decode_strategy: Strategy | None = None
    do_sample: bool | None = None
    temperature: _Amount | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    top_p: _Probability | None = None
    min_p: _Probability | None = None
    seed: int | None = None
    num_return_sequences: _Width | None = None
    repetition_penalty: Annotated[float, Meta(gt=0, le=_LARGEST)] | None = None
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    no_repeat_ngram_size: _Natural | None = None
    logit_bias: dict[_Natural, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    bad_words: tuple[_Text, ...] | None = None
    bad_words_ids: tuple[_Ids, ...] | None = None
    stop: tuple[_Text, ...] | None = None
    stop_token_ids: tuple[_Natural | _Ids, ...] | None = None
    ignore_eos: bool | None = None
    bos_token_id: _Natural | None = None
    eos_token_id: _Natural | tuple[_Natural, ...] | None = None
    pad_token_id: int | None = None
    forced_bos_token_id: _Natural | None = None
    forced_eos_token_id: _Natural | _Ids | None = None
    logprobs: Annotated[int, Meta(ge=0, le=100)] | None = None
    skip_special_tokens: bool | None = None
    response_format: dict[str, Any] | None = None
    reasoning_max_tokens: _Natural | None = None
    reasoning_closing: str | None = None
    tools: tuple[dict[str, Any], ...] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    prediction: Annotated[str, Meta(max_length=1_000_000)] | None = None
    stop_loops: bool | None = None


TYPES: Mapping[str, Any] = get_type_hints(GenerationFields, include_extras=True)
"""Each option's name and type, in order."""

_LONGEST_PATTERN = 250_000  # characters, as for a schema
_ONE_OR_MANY = ("stop", "bad_words", "stop_token_ids")


def checked(name: str, value: Any) -> Any:
    """An option's value in the form that a config stores, sharing nothing with the caller's."""
    if name in ("response_format", "tools", "tool_choice"):
        with located(name):
            check_nesting(value)
    try:
        # Encoding the text refuses a lone surrogate.
        plain = json.loads(json.dumps(value, ensure_ascii=False, default=_to_json).encode().decode())
        if name in _ONE_OR_MANY and not isinstance(plain, list):
            plain = [plain]
        if name == "prediction" and isinstance(plain, dict):
            plain = _predicted_text(plain)
        if name == "logprobs" and isinstance(plain, bool):
            return 0 if plain else None
        result = msgspec.convert(plain, TYPES[name], str_keys=True)
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(f"{name} cannot be {reprlib.repr(value)}: {error}") from None
    if name == "response_format" and (schema := json_schema(result)) is not None:
        with located(name):
            check_limits(schema)
    return result


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Prediction(msgspec.Struct):
    type: Literal["content"]
    content: str | list[_TextPart]


def _predicted_text(prediction: dict[str, Any]) -> str:
    """The text of a `prediction` in OpenAI's form."""
    content = msgspec.convert(prediction, _Prediction).content
    return content if isinstance(content, str) else "".join(part.text for part in content)


def _to_json(value: Any) -> Any:
    if hasattr(value, "tolist"):  # arrays, tensors and their scalars
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else sorted(value)


def answer_pattern(response_format: Mapping[str, Any] | None) -> str | None:
    """The regular expression that the whole answer must match, if that is its format."""
    match response_format:
        case {"type": "regex", "regex": str() as pattern, **others} if not others:
            if len(pattern) > _LONGEST_PATTERN:
                raise OptionError(f"a regular expression may have at most {_LONGEST_PATTERN:,} characters")
            return pattern
    return None


def is_constrained(response_format: Mapping[str, Any] | None) -> bool:
    return json_schema(response_format) is not None or answer_pattern(response_format) is not None


def json_schema(response_format: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The schema that an OpenAI `response_format` asks for; None for free text or a pattern."""
    if answer_pattern(response_format) is not None:
        return None
    match response_format:
        case None:
            return None
        case {"type": "text"} if len(response_format) == 1:
            return None
        case {"type": "json_object"} if len(response_format) == 1:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": dict() as about} if len(response_format) == 2:
            if isinstance(about.get("schema"), dict):
                return dict(about["schema"])
            if about.get("schema") is None and about.keys() <= {"name", "description", "strict", "schema"}:
                return {"type": "object"}
    raise OptionError(
        'response_format must be {"type": "text"}, {"type": "json_object"}, '
        '{"type": "regex", "regex": ...} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": {{...}}}}}}, got {response_format!r:.200}'
    )


def id_tuple(value: int | tuple[int, ...] | None) -> tuple[int, ...]:
    """The ids of an option that takes one id or several."""
    if value is None:
        return ()
    return (value,) if isinstance(value, int) else value


LEAST_TOP_P = 1e-5
"""A smaller `top_p` means greedy decoding."""
SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p")
_NEARLY_GREEDY = 0.01

# The options that only one strategy reads, each with the values at which it does nothing anyway.
_OPTIONS_OF_STRATEGY: Mapping[Strategy, Mapping[str, tuple[float, ...]]] = {
    "sampling": {"temperature": (0, 1), "top_k": (-1, 0, 1), "top_p": (0, 1), "min_p": (0,), "seed": ()},
    "beam_search": {"length_penalty": (1,), "early_stopping": (False,)},
}


def strategy(options: Mapping[str, Any]) -> Strategy | None:
    """The strategy that the options choose, or None if they leave it to the checkpoint."""
    if options.get("num_beams", 1) > 1:
        return "beam_search"
    if _greedy_cause(options):
        return "greedy_search"
    if _turns_sampling_on(options):
        return "sampling"
    return None


def contradiction(options: Mapping[str, Any]) -> str | None:
    """Why the options cannot all hold, or None if they can."""
    named, do_sample = options.get("decode_strategy"), options.get("do_sample")
    beams, groups = options.get("num_beams", 1), options.get("num_beam_groups", 1)
    returned = options.get("num_return_sequences", 1)
    has_beams = beams > 1
    for least, most in (("min_new_tokens", "max_new_tokens"), ("min_length", "max_length")):
        if most in options and options.get(least, 0) > options[most]:
            return f"{least}={options[least]} is more than {most}={options[most]}"
    if named and do_sample is not None and do_sample != (named == "sampling"):
        return f"decode_strategy={named!r} contradicts do_sample={do_sample}"
    if named and has_beams != (named == "beam_search"):
        return f"decode_strategy={named!r} contradicts num_beams={beams}"
    if do_sample and has_beams:
        return f"beam search does not sample: num_beams={beams} contradicts do_sample=True"
    if beams % groups != 0:
        return f"num_beams={beams} must be a multiple of num_beam_groups={groups}"
    if groups > 1 and not options.get("diversity_rate"):
        return f"num_beam_groups={groups} needs a diversity_rate above 0, or the groups would be alike"
    if has_beams and returned > beams:
        return f"num_return_sequences={returned} is more than num_beams={beams}"
    # A temperature of 0 is the limit of sampling, at which all the samples are alike.
    if returned > 1 and strategy(options) == "greedy_search" and not _turns_sampling_on(options):
        return f"num_return_sequences={returned} needs sampling or beams; {_greedy_cause(options)} is greedy"
    if options.get("ignore_eos") and is_constrained(options.get("response_format")):
        return "response_format needs an end to the answer, which ignore_eos=True rules out"
    return None


def ignored(options: Mapping[str, Any], among: Mapping[str, Any]) -> str | None:
    """Which of `options` have no effect once they are part of `among`, in words; None if all count."""
    chosen = strategy(among)
    names = []
    for owner, neutral_values in _OPTIONS_OF_STRATEGY.items():
        if chosen is None or chosen == owner:
            continue
        for name, neutral in neutral_values.items():
            if name in options and options[name] not in neutral:
                names.append(name)
    if "top_p" in names and chosen == "greedy_search" and options["top_p"] < LEAST_TOP_P:
        names.remove("top_p")  # it is what made decoding greedy
    if options.get("diversity_rate") and among.get("num_beam_groups", 1) == 1:
        names.append("diversity_rate")
    if not names:
        return None
    subject: str = chosen or "decoding"
    if chosen == "greedy_search":
        subject += f" ({_greedy_cause(among)})"
    return f"{subject} ignores {', '.join(names)}"


def usable_defaults(options: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults. If `options` ask to sample, those that amount to greedy decoding are left out.

    Qwen2.5-VL means greedy decoding by `do_sample=True, temperature=1e-6`, and Qwen2-VL by `top_k=1`.
    """
    shapes_sampling = any(name in options for name in SAMPLING_OPTIONS)
    wants_several = options.get("num_return_sequences", 1) > 1
    if not (_turns_sampling_on(options) or shapes_sampling or wants_several):
        return dict(defaults)
    is_greedy = {
        "temperature": defaults.get("temperature", 1) <= _NEARLY_GREEDY,
        "top_p": defaults.get("top_p", 1) <= _NEARLY_GREEDY,
        "top_k": defaults.get("top_k") == 1,
    }
    return {name: value for name, value in defaults.items() if not is_greedy.get(name)}


def _turns_sampling_on(options: Mapping[str, Any]) -> bool:
    return bool(options.get("do_sample")) or options.get("decode_strategy") == "sampling"


def _greedy_cause(options: Mapping[str, Any]) -> str | None:
    """The option, if any, that rules out sampling, as `name=value`."""
    causes = {
        "decode_strategy": options.get("decode_strategy") == "greedy_search",
        "do_sample": options.get("do_sample") is False,
        "temperature": options.get("temperature") == 0,
        "top_k": options.get("top_k") == 1,
        "top_p": options.get("top_p", 1) < LEAST_TOP_P,
    }
    return next((f"{name}={options[name]!r}" for name, holds in causes.items() if holds), None)
