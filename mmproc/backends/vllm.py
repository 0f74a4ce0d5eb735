"""Answers with vLLM. It gets mmproc's tensors where that hand-off is checked, and else pictures."""

from __future__ import annotations

import asyncio
import math
import threading
import warnings
from collections.abc import AsyncGenerator, Iterator, Mapping
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from typing import Any

from mmproc import checks
from mmproc.backends.base import Backend, Outcome, Packed, Packer, Prepared
from mmproc.checkpoint.files import Location
from mmproc.checkpoint.hub import HUB_OPTIONS
from mmproc.errors import BatchError, DeviceError, MMProcError, OptionWarning
from mmproc.generation.events import Event
from mmproc.generation.picture_adapter import picture_adapter, pictures_refused
from mmproc.interop.vllm.answers import Interpreter, VllmReply, VllmRequest, refuse_lacking
from mmproc.interop.vllm.launch import (
    as_our_errors,
    has_died,
    refuse_data_parallel,
    start_engine,
    stop_engine,
)
from mmproc.interop.vllm.routes import PicturePrompt, Route
from mmproc.interop.vllm.streams import Streams
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig, checkpoint_defaults, resolve
from mmproc.protocols.loops import CHECK_EVERY
from mmproc.protocols.openai.requests import ChatRequest
from mmproc.protocols.openai.responses import Failure, chat_completion

_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size")
_SHAPE_RESULTS = ("hf_overrides", "logprobs_mode", "mm_processor_kwargs", "tokenizer", "video_pruning_rate")


@dataclass(frozen=True)
class PicturePacker:
    """Prepares a row for vLLM's own processor."""

    processor: MultiModalProcessor
    missing_adapter: Location | None
    """The LoRA without which the model cannot see. vLLM is given none."""

    def __call__(
        self, request: ChatRequest, config: GenerationConfig, call_options: Mapping[str, Any]
    ) -> Prepared:
        chat = self.processor.with_pictures(request.messages, **call_options)
        if self.missing_adapter and chat.pictures:
            raise pictures_refused(self.missing_adapter)
        prompt = PicturePrompt.of(chat, self.processor.tokenizer)
        return Prepared(chat.num_tokens, config, packed=Packed(prompt.to_bytes(), chat.changes))


class VllmBackend(Backend):
    """A vLLM engine. Its options are those of vLLM's `LLM`."""

    @classmethod
    def packer(
        cls,
        processor: MultiModalProcessor,
        options: Mapping[str, Any],
        config: GenerationConfig,
        processor_options: Mapping[str, Any],
    ) -> Packer | None:
        checkpoint = processor.checkpoint
        refuse_data_parallel(options)
        refuse_lacking(resolve(config, checkpoint_defaults(checkpoint, processor.tokenizer)))
        route = Route.for_options(checkpoint, options)
        route.warn_if_ordinary()
        return PicturePacker(processor, picture_adapter(checkpoint)) if route.why_ordinary else None

    @classmethod
    def digested(cls, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """The rest say where the model runs and how it rounds, so a job may resume with others."""
        return {name: options.get(name) for name in _SHAPE_RESULTS}

    @classmethod
    def gpus(cls, options: Mapping[str, Any]) -> int:
        refuse_data_parallel(options)
        return math.prod(checks.count(name, options.get(name) or 1) for name in _PARALLEL_SIZES)

    def __init__(self, model: str | MultiModalProcessor, options: Mapping[str, Any]) -> None:
        options = dict(options)
        if not isinstance(model, MultiModalProcessor):
            hub_options = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
            model = MultiModalProcessor.from_pretrained(model, **hub_options)
        self.processor = model
        self._engine = start_engine(model.checkpoint, options)
        self._route = Route.for_engine(model.checkpoint, self._engine)
        self._interpreter = Interpreter(model, self._engine.vllm_config)
        self.context_length = self._engine.model_config.max_model_len
        self._replies: dict[int, VllmReply] = {}
        self._streams = Streams(self._engine)
        self._rendering = threading.Lock()  # vLLM's processor takes one prompt at a time
        self._has_warned = False

    @property
    def settings(self) -> Mapping[str, Any]:
        config = self._engine.model_config
        dtype = str(config.dtype).removeprefix("torch.")
        return {"backend": "vllm", "dtype": dtype, "quantization": config.quantization}

    @property
    def wants_rows(self) -> bool:
        """As many wait as run, so that vLLM can fill each step while this process is busy."""
        most_running: int = self._engine.vllm_config.scheduler_config.max_num_seqs
        return len(self._replies) < 2 * most_running

    @property
    def fault(self) -> str | None:
        return "vLLM's engine has ended" if has_died(self._engine) else None

    @property
    def tokens_so_far(self) -> int:
        return sum(reply.num_tokens for reply in self._replies.values())

    def add(self, request_id: int, row: Prepared) -> None:
        prompt, question = self._ask(row, tokens_at_once=CHECK_EVERY)
        with as_our_errors():
            self._engine.add_request(str(request_id), prompt, question.params)
        self._replies[request_id] = self._interpreter.reply(question)

    def step(self) -> Iterator[tuple[int, Outcome]]:
        try:
            outputs = self._engine.step()
        except Exception as error:
            raise BatchError(f"vLLM failed: {type(error).__name__}: {error}") from error
        for output in outputs:
            request_id = int(output.request_id)
            if request_id in self._replies and (outcome := self._outcome(self._replies[request_id], output)):
                del self._replies[request_id]
                if not output.finished:
                    self._engine.abort_request([output.request_id])
                yield request_id, outcome

    async def stream(self, request: Prepared) -> AsyncGenerator[Event]:
        prompt, question = await asyncio.to_thread(self._ask, request, tokens_at_once=1)
        reply = self._interpreter.reply(question)
        async with aclosing(self._streams.outputs(prompt, question.params)) as outputs:
            del prompt
            async for output in outputs:
                for event in reply.take(output):
                    yield event
                if reply.result:
                    yield reply.result
                    return

    def close(self) -> None:
        self._streams.close()
        stop_engine(self._engine)
        del self._engine, self._streams

    def _ask(self, row: Prepared, tokens_at_once: int) -> tuple[dict[str, Any], VllmRequest]:
        with as_our_errors():
            prompt = self._prompt(row)
            return prompt, self._interpreter.question(prompt["prompt_token_ids"], row.config, tokens_at_once)

    def _prompt(self, row: Prepared) -> dict[str, Any]:
        if row.packed is not None:
            pictures = PicturePrompt.from_bytes(row.packed.data)
            with self._rendering if pictures.items else nullcontext():
                prompt = pictures.processed(self._engine.renderer)
            self._compare_lengths(len(prompt["prompt_token_ids"]), row.num_tokens)
            return prompt
        assert row.inputs is not None
        if reason := self._route.why_ordinary:  # no row can be answered, so none is to blame
            raise DeviceError(f"{reason}; the rows must be prepared with backend='vllm'")
        return self._route.direct_prompt(row.inputs, self._engine)

    def _compare_lengths(self, theirs: int, ours: int) -> None:
        if theirs != ours and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"vLLM's processor makes {theirs} prompt tokens of a row where mmproc makes {ours}; "
                "it takes its own mm_processor_kwargs, among the engine options",
                OptionWarning,
                stacklevel=2,
            )

    def _outcome(self, reply: VllmReply, output: Any) -> Outcome | None:
        """None while the reply goes on."""
        try:
            reply.take(output)
        except MMProcError as error:
            return Failure.of(error)
        return chat_completion(reply.result, self.processor.checkpoint.name) if reply.result else None
