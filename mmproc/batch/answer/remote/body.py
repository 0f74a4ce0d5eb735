"""Writes the body of a row's request. Each generation option is sent under the server's name, or refused."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from mmproc.batch.answer.remote.content import openai_messages
from mmproc.batch.answer.remote.replies import check_schemas
from mmproc.batch.job_options import JobOptions
from mmproc.batch.prepare.preparing import Packed, Prepared
from mmproc.errors import OptionError
from mmproc.processing.pictures import PicturedChat
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig, checkpoint_defaults, resolve
from mmproc.protocols.config.room import answer_limit, context_limit
from mmproc.protocols.openai.requests import THOUGHT_TOKENS, ChatRequest

_SAME_NAME = (
    # OpenAI's own
    "presence_penalty", "frequency_penalty", "logit_bias", "stop", "response_format", "tools", "tool_choice",
    "parallel_tool_calls",
    # Additions that vLLM and `mmproc serve` share
    "repetition_penalty", "bad_words", "stop_token_ids", "ignore_eos", "skip_special_tokens",
)  # fmt: skip
# The options that no request has a field for, each with the value at which it asks for nothing.
_WITHOUT_A_FIELD: Mapping[str, Any] = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "bad_words_ids": (),
    "bos_token_id": None,
    "eos_token_id": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "reasoning_closing": None,
}
_TEMPLATE_DEFAULTS: Mapping[str, Any] = {
    "add_generation_prompt": True,
    "continue_final_message": False,
    "chat_template_kwargs": {},
}


class BodyPacker:
    """Makes each row's JSON body, in the job's workers.

    A field that OpenAI's API lacks is sent only if the job or the row asks for it, since a strict server
    refuses it. A server that knows such fields has the checkpoint's defaults for them already.
    """

    def __init__(self, processor: MultiModalProcessor, options: JobOptions, model_name: str) -> None:
        _refuse_template(options.processor)
        _refuse_unsendable(options.config)  # or every row would fail
        check_schemas(options.config)
        self._processor = processor
        self._model_name = model_name
        self._defaults = checkpoint_defaults(processor.checkpoint, processor.tokenizer)
        self._context = context_limit(options.max_model_len, processor.context_length)
        self._job_limits_context = options.max_model_len is not None

    def __call__(
        self, request: ChatRequest, config: GenerationConfig, call_options: Mapping[str, Any]
    ) -> Prepared:
        _refuse_template(call_options)
        _refuse_template(call_options.get("chat_template_kwargs", {}))
        _refuse_unsendable(config, request.reasoning_effort)
        check_schemas(config)
        resolved = resolve(config, self._defaults)
        chat = self._processor.with_pictures(request.messages, **call_options)
        encoding = self._processor.encoding if self._processor.is_native else None
        has_video = any(pictures.frames for pictures in chat.pictures.values())

        fields = {
            "model": self._model_name,
            "messages": openai_messages(chat, encoding),
            # The frames are chosen already, and a server would choose among them again.
            "mm_processor_kwargs": {"do_sample_frames": False} if has_video and encoding else None,
            "reasoning_effort": request.reasoning_effort,
            **{name: getattr(config, name) for name in _SAME_NAME},
            **self._lengths(resolved, chat.num_tokens),
            **self._sampling(config, resolved),
            **_logprobs(config),
            **_template_fields(call_options),
        }
        body = {name: value for name, value in fields.items() if value is not None}
        packed = Packed(json.dumps(body).encode(), chat.changes, _noticeable_tokens(chat))
        return Prepared(chat.num_tokens, config, packed=packed)

    def _lengths(self, config: GenerationConfig, prompt_length: int) -> dict[str, Any]:
        """With no limit asked for, none is sent: the server's context may be shorter than the model's."""
        has_limit = config.max_new_tokens or config.max_length or self._job_limits_context
        most = answer_limit(prompt_length, self._context, config) if has_limit else None
        least = max(config.min_new_tokens or 0, (config.min_length or 0) - prompt_length)
        return {"max_tokens": most, "min_tokens": min(least, most or least) or None}

    def _sampling(self, own: GenerationConfig, resolved: GenerationConfig) -> dict[str, Any]:
        """The temperature is always sent, since servers sample by default and the engine does not."""
        if resolved.decode_strategy != "sampling":
            return {"temperature": 0, "n": resolved.num_return_sequences}
        top_k = own.top_k
        if top_k is None and self._defaults.top_k == 1:  # the server's default would rule out sampling
            top_k = -1
        return {
            "temperature": resolved.temperature or 1,
            "top_p": resolved.top_p or 1,
            "top_k": top_k,
            "min_p": own.min_p,
            "seed": resolved.seed,
            "n": resolved.num_return_sequences,
        }


def _noticeable_tokens(chat: PicturedChat) -> int | None:
    """The least loss of tokens that is more than rounding: half of an image, or one frame of a video."""
    shares = [each.num_tokens // max(len(each.pixels), 2) for each in chat.pictures.values()]
    return max(min(shares), 1) if shares else None


def _logprobs(config: GenerationConfig) -> dict[str, Any]:
    return {} if config.logprobs is None else {"logprobs": True, "top_logprobs": config.logprobs}


def _template_fields(call_options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: call_options[name]
        for name, default in _TEMPLATE_DEFAULTS.items()
        if call_options.get(name, default) != default
    }


def _refuse_template(options: Any) -> None:
    if isinstance(options, Mapping) and options.get("chat_template") is not None:
        raise OptionError("the server applies its own chat template, so give chat_template to the server")


def _refuse_unsendable(config: GenerationConfig, reasoning_effort: str | None = None) -> None:
    for name, neutral in _WITHOUT_A_FIELD.items():
        if getattr(config, name) not in (None, neutral):
            raise OptionError(f"{name} cannot be sent to a server: OpenAI's API has no such field")
    if any(isinstance(stop, tuple) for stop in config.stop_token_ids or ()):
        raise OptionError("a server stops only at single stop_token_ids; give the text of a run as stop")
    if config.reasoning_max_tokens not in (None, THOUGHT_TOKENS.get(reasoning_effort or "")):
        raise OptionError("reasoning_max_tokens cannot be sent to a server; give the rows a reasoning_effort")
