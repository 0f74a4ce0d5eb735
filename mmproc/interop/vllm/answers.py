"""Asks vLLM for tokens, and reads them as mmproc's engine reads its own: thoughts, calls and logprobs.

Each generation option is carried over into vLLM's `SamplingParams`, or refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmproc.checkpoint.defaults import vocab_size
from mmproc.errors import GenerationError, OptionError
from mmproc.generation.decoding.detokenizer import Detokenizer, Vocabulary, control_tokens
from mmproc.generation.decoding.grammar import Grammars
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.sequence import Choice, TokenSequence, opens_thought
from mmproc.generation.decoding.transcript import CompletionBuilder, Transcript
from mmproc.generation.events import ChoiceEvent
from mmproc.inputs import ModelInputs
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig, checkpoint_defaults, resolve
from mmproc.protocols.config.room import answer_limit
from mmproc.protocols.config.settings import RequestSettings
from mmproc.protocols.results import GenerationResult, Usage

# The options that vLLM's engine lacks, each with the value at which it asks for nothing.
_LACKING: Mapping[str, Any] = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": (),
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "reasoning_closing": None,
}


@dataclass(frozen=True)
class VllmRequest:
    """A request in vLLM's terms, with what it takes to read the answer."""

    params: Any
    """vLLM's `SamplingParams`."""
    settings: RequestSettings
    prompt: PromptTable
    """Only its tokens."""


class VllmReply:
    """What vLLM has said to a question so far, read token by token."""

    def __init__(self, question: VllmRequest, answers: list[tuple[TokenSequence, Transcript]]) -> None:
        self.result: GenerationResult | None = None
        """Set once every answer has ended. vLLM may not know that yet, as in a loop or a run of stop ids."""
        self._question = question
        self._answers = answers
        self._cached_tokens = 0

    @property
    def num_tokens(self) -> int:
        return sum(len(sequence.token_ids) for sequence, _ in self._answers)

    def take(self, output: Any) -> list[ChoiceEvent]:
        """The events for the next `RequestOutput`."""
        self._cached_tokens = output.num_cached_tokens or self._cached_tokens
        is_sampled, events = self._question.settings.strategy == "sampling", list[ChoiceEvent]()
        for piece in output.outputs:
            # Greedy answers are all alike, so vLLM writes only one.
            for sequence, transcript in [self._answers[piece.index]] if is_sampled else self._answers:
                if not sequence.finish_reason:
                    self._extend(sequence, piece)
                    events += transcript.update()
        outputs = tuple(each.completion for _, each in self._answers if each.completion)
        if len(outputs) == len(self._answers):
            usage = Usage(self._question.prompt.length, self.num_tokens, self._cached_tokens)
            self.result = GenerationResult(
                **vars(outputs[0]), request_id=output.request_id, outputs=outputs, usage=usage
            )
        return events

    def _extend(self, sequence: TokenSequence, piece: Any) -> None:
        if piece.finish_reason not in (None, "stop", "length"):
            raise GenerationError(f"vLLM ended the answer with {piece.finish_reason!r}")
        count = sequence.settings.config.logprobs
        for position, token_id in enumerate(piece.token_ids):
            if count is None:
                sequence.append(Choice(token_id, score=0))
            else:
                sequence.append(_with_logprobs(token_id, piece.logprobs[position], count))
            if sequence.finish_reason:
                return
        if piece.finish_reason:
            sequence.finish_reason = piece.finish_reason
            sequence.text.finish()


class Interpreter:
    """Stands between one checkpoint's generation options and results, and one vLLM engine's."""

    def __init__(self, processor: MultiModalProcessor, vllm_config: Any) -> None:
        tokenizer, encoding = processor.tokenizer, processor.encoding
        self._tokenizer = tokenizer
        self._eos_ids = processor.eos_token_ids
        self._defaults = checkpoint_defaults(processor.checkpoint, tokenizer)
        self._vocab_size = vocab_size(processor.checkpoint, tokenizer)
        self._vocabulary = Vocabulary(tokenizer.backend, control_tokens(processor))
        self._thought_tags = tags = encoding.reasoning_parser
        self._thought_end = tokenizer.encode(tags.end) if tags else []
        self._grammars = Grammars(tokenizer, self._vocab_size, encoding.tool_parser)
        self._completions = CompletionBuilder(tokenizer, tags, encoding.tool_parser)
        self._max_model_len = vllm_config.model_config.max_model_len
        self._structured_outputs = vllm_config.structured_outputs_config

    def question(self, token_ids: list[int], config: GenerationConfig, tokens_at_once: int) -> VllmRequest:
        """The request for a prompt of these tokens. The checkpoint's defaults go under `config`."""
        config = resolve(config, self._defaults)
        prompt = PromptTable(_as_text(token_ids), (), self._vocab_size)
        max_new_tokens = answer_limit(prompt.length, self._max_model_len, config)
        assert max_new_tokens is not None
        settings = RequestSettings(config, self._tokenizer, self._vocab_size, prompt.length, max_new_tokens)
        params = _sampling_params(settings, self._eos_ids, self._grammar(settings, prompt))
        params.stream_interval = tokens_at_once
        return VllmRequest(params, settings, prompt)

    def reply(self, question: VllmRequest) -> VllmReply:
        """An empty reply, to give the question's outputs to."""
        settings, answers = question.settings, []
        stops, skipped = settings.config.stop or (), self._vocabulary.skipped(settings)
        for index in range(settings.config.num_return_sequences or 1):
            text = Detokenizer(self._vocabulary, stops, skipped, self._thought_end)
            sequence = TokenSequence(question.prompt, settings, text)
            answers.append((sequence, self._completions.transcript(sequence, index)))
        return VllmReply(question, answers)

    def _grammar(self, settings: RequestSettings, prompt: PromptTable) -> str | None:
        """The grammar that mmproc's engine would enforce, which vLLM runs with the same library."""
        if not settings.has_format and not settings.tool_use.enforced:
            return None
        self._grammars.start(settings)  # refuses in mmproc's words what cannot be enforced
        grammar, trigger = self._grammars.grammar(settings)
        if trigger:
            raise OptionError(
                "vLLM cannot enforce strict, allowed_tools or parallel_tool_calls=false on a call that the "
                "model is free not to make; set tool_choice to 'required' or to a function"
            )
        if self._structured_outputs.backend != "guidance":
            raise OptionError(
                "response_format and tool_choice need vLLM's structured outputs from 'guidance'"
            )
        tags = self._thought_tags
        if (
            tags
            and opens_thought(prompt, tags, self._vocabulary)
            and not self._structured_outputs.reasoning_parser
        ):
            raise OptionError(
                "the prompt opens a thought, and vLLM needs the engine option reasoning_parser to start "
                "the format after it; or turn thinking off"
            )
        return grammar


def refuse_lacking(config: GenerationConfig) -> None:
    """Refuse an option that vLLM cannot honour, be it the caller's or the checkpoint's."""
    for name, neutral in _LACKING.items():
        if (value := getattr(config, name)) not in (None, neutral):
            advice = "" if neutral is None else f"; {name}={neutral!r} turns it off"
            raise OptionError(f"vLLM has nothing like {name}={value!r}{advice}")


def _sampling_params(settings: RequestSettings, usual_eos_ids: tuple[int, ...], grammar: str | None) -> Any:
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
        output_kind=RequestOutputKind.DELTA,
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


def _with_logprobs(token_id: int, logprobs: dict[int, Any], count: int) -> Choice:
    """vLLM lists the chosen token among the likeliest, even if it is not one of them."""
    ranked = sorted(((each, entry.logprob) for each, entry in logprobs.items()), key=lambda pair: -pair[1])
    return Choice(token_id, score=0, logprob=logprobs[token_id].logprob, top=tuple(ranked[:count]))


def _as_text(token_ids: list[int]) -> ModelInputs:
    ids = np.array(token_ids, np.int64)
    return ModelInputs("", ids, np.zeros_like(ids), np.zeros((3, len(ids)), np.int64))
