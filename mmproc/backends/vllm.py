"""Answers with vLLM. It gets mmproc's tensors where that hand-off is checked, and else pictures."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from mmproc import checks
from mmproc.backends.base import Backend, Outcome, Packed, Packer, Prepared
from mmproc.checkpoint.files import Location
from mmproc.checkpoint.hub import HUB_OPTIONS
from mmproc.errors import BatchError, DeviceError, MMProcError, OptionWarning
from mmproc.generation.picture_adapter import picture_adapter, pictures_refused
from mmproc.interop.vllm.answers import Interpreter, Question, Reply, refuse_lacking
from mmproc.interop.vllm.launch import as_our_errors, start_engine, stop_engine
from mmproc.interop.vllm.routes import PicturePrompt, Route
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig, checkpoint_defaults, resolve
from mmproc.protocols.openai.requests import ChatRequest
from mmproc.protocols.openai.responses import Failure, chat_completion

_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")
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
        self._questions: dict[int, tuple[Question, Reply]] = {}
        self._has_warned = False

    @property
    def settings(self) -> Mapping[str, Any]:
        config = self._engine.model_config
        dtype = str(config.dtype).removeprefix("torch.")
        return {"backend": "vllm", "dtype": dtype, "quantization": config.quantization}

    @property
    def wants_rows(self) -> bool:
        """As many wait as run, so that vLLM can fill each step while this process is busy."""
        config = self._engine.vllm_config
        most_running: int = config.scheduler_config.max_num_seqs * config.parallel_config.data_parallel_size
        return len(self._questions) < 2 * most_running

    @property
    def tokens_so_far(self) -> int:
        return sum(reply.num_tokens for _, reply in self._questions.values())

    def add(self, request_id: int, row: Prepared) -> None:
        with as_our_errors():
            prompt = self._prompt(row)
            question = self._interpreter.question(prompt["prompt_token_ids"], row.config)
            self._engine.add_request(str(request_id), prompt, question.params)
        self._questions[request_id] = question, Reply()

    def step(self) -> Iterator[tuple[int, Outcome]]:
        try:
            outputs = self._engine.step()
        except Exception as error:
            raise BatchError(f"vLLM failed: {type(error).__name__}: {error}") from error
        for output in outputs:
            request_id = int(output.request_id)
            if request_id not in self._questions:  # another of its answers has just looped
                continue
            question, reply = self._questions[request_id]
            if is_looping := self._interpreter.take(question, reply, output):
                self._engine.abort_request([output.request_id])
            if is_looping or output.finished:
                del self._questions[request_id]
                yield request_id, self._outcome(question, reply.output)

    def close(self) -> None:
        stop_engine(self._engine)
        del self._engine

    def _prompt(self, row: Prepared) -> dict[str, Any]:
        if row.packed is not None:
            prompt = PicturePrompt.from_bytes(row.packed.data).processed(self._engine.renderer)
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

    def _outcome(self, question: Question, output: Any) -> Outcome:
        try:
            return chat_completion(self._interpreter.result(question, output), self.processor.checkpoint.name)
        except MMProcError as error:
            return Failure.of(error)
