"""mmproc's generation options as vLLM's `SamplingParams`. Each is carried over, or refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmproc.errors import OptionError
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.settings import RequestSettings

# The options that vLLM's engine lacks, each with the value at which it asks for nothing.
_LACKING: Mapping[str, Any] = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": (),
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "reasoning_closing": None,
}


def refuse_lacking(config: GenerationConfig) -> None:
    """Refuse an option that vLLM cannot honour, be it the caller's or the checkpoint's."""
    for name, neutral in _LACKING.items():
        if (value := getattr(config, name)) not in (None, neutral):
            advice = "" if neutral is None else f"; {name}={neutral!r} turns it off"
            raise OptionError(f"vLLM has nothing like {name}={value!r}{advice}")


def sampling_params(settings: RequestSettings, usual_eos_ids: tuple[int, ...], grammar: str | None) -> Any:
    """The parameters for one request. Nothing is left to vLLM, which applies no checkpoint's defaults here.

    `usual_eos_ids` are the checkpoint's, at which vLLM stops unless it is told not to.
    """
    from vllm.sampling_params import RequestOutputKind, SamplingParams, StructuredOutputsParams

    config = settings.config
    refuse_lacking(config)
    return SamplingParams(
        max_tokens=settings.max_new_tokens,
        min_tokens=min(settings.min_new_tokens, settings.max_new_tokens),
        repetition_penalty=config.repetition_penalty or 1,
        presence_penalty=config.presence_penalty or 0,
        frequency_penalty=config.frequency_penalty or 0,
        logit_bias=config.logit_bias,
        bad_words=list(config.bad_words or ()),
        stop=list(config.stop or ()),
        stop_token_ids=sorted(settings.stop_ids),
        ignore_eos=not settings.stop_ids.issuperset(usual_eos_ids),
        skip_special_tokens=bool(config.skip_special_tokens),  # a stop string may hold content tokens
        spaces_between_special_tokens=False,
        detokenize=bool(config.stop),  # mmproc makes the text, and vLLM needs it only to find a stop string
        logprobs=config.logprobs,
        structured_outputs=None if grammar is None else StructuredOutputsParams(grammar=grammar),
        thinking_token_budget=config.reasoning_max_tokens,
        output_kind=RequestOutputKind.FINAL_ONLY,
        **_distribution(config),
    )


def _distribution(config: GenerationConfig) -> dict[str, Any]:
    if config.decode_strategy != "sampling":
        return {"temperature": 0}  # and one answer, which stands for all of `num_return_sequences`
    return {
        "n": config.num_return_sequences or 1,
        "temperature": config.temperature or 1,
        "top_k": config.top_k or 0,
        "top_p": config.top_p or 1,
        "min_p": config.min_p or 0,
        "seed": None if config.seed is None else config.seed % 2**62,  # -1 would mean no seed
    }
