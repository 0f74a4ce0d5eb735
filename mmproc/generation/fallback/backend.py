"""Answers one request at a time with transformers' `generate`."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterator
from contextlib import ExitStack
from typing import Any

from mmproc.errors import ContextLengthError, GenerationError, MMProcError, OptionError
from mmproc.generation.backend import Backend, EngineInfo
from mmproc.generation.decoding.completions import CompletionBuilder
from mmproc.generation.decoding.factory import SequenceFactory
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.device.devices import is_out_of_memory
from mmproc.generation.device.faults import device_fault
from mmproc.generation.device.quantization import quantize, requantize
from mmproc.generation.device.weights import WeightWatch, is_adapter_layer
from mmproc.generation.engine_options import EngineOptions
from mmproc.generation.events import StepOutput
from mmproc.generation.failures import as_mmproc_error, failed_output
from mmproc.generation.fallback.run import Run
from mmproc.generation.picture_adapter import ADAPTER_NAME, picture_adapter, pictures_refused
from mmproc.inputs import ModelInputs
from mmproc.processing.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.settings import RequestSettings, num_sequences

_REASON = "this model runs through transformers' generate"
_MOST_SEQUENCES = 128  # as many as a config can ask for
_REQUESTS_QUEUED = 2  # the one that runs, and the next


class TransformersBackend(Backend[Run]):
    """Tokens are chosen and read by the same code as in the paged back end, so options mean the same.

    Requests take turns, since a model may keep a request's state, such as its positions, in its attributes.
    """

    def __init__(
        self, model: Any, processor: MultiModalProcessor, options: EngineOptions, context_length: int
    ) -> None:
        if options.max_step_tokens:
            raise OptionError(f"max_step_tokens cannot apply: {_REASON}, which computes a prompt in one step")
        if options.vision_cache_bytes:
            raise OptionError(f"vision_cache_bytes cannot apply: {_REASON}, which keeps no vision features")
        self.max_model_len = min(context_length, options.kv_cache_tokens or context_length)
        self._model = model
        self._dtype, self._device = model.dtype, model.device
        self._tokenizer = tokenizer = processor.tokenizer
        self._kv_cache_tokens = options.kv_cache_tokens
        self._max_seqs = options.max_num_seqs or _MOST_SEQUENCES
        self._vocab_size = max(model.config.get_text_config().vocab_size, tokenizer.backend.get_vocab_size())
        parsers = (options.reasoning_parser, options.tool_parser)
        self._sequences = SequenceFactory(processor, self._vocab_size, *parsers)
        self._completions = CompletionBuilder(tokenizer, *parsers)
        self._runs: list[Run] = []  # the first is under way
        weakref.finalize(self, _end_all, self._runs)  # a paused thread would keep the model alive

        self._undo = ExitStack()
        if options.quantization:
            quantize(model, self._undo)
        for module in model.modules():
            if module.training:
                self._undo.callback(setattr, module, "training", True)
        model.eval()
        self._watch = WeightWatch(model)

        layers: list[Any] = [module for module in model.modules() if is_adapter_layer(module)]
        self._picture_layers: list[Any] = [layer for layer in layers if ADAPTER_NAME in layer.active_adapters]
        # A caller who has put adapters in the model chooses among them.
        self._missing_adapter = None if layers else picture_adapter(processor.checkpoint)

    def prepare(
        self, request_id: Hashable, inputs: ModelInputs, config: GenerationConfig, max_new_tokens: int
    ) -> Run:
        if config.decode_strategy == "beam_search":
            raise OptionError(f"num_beams={config.num_beams} cannot apply: {_REASON}; set num_beams=1")
        if self._missing_adapter and inputs.token_type_ids.any():
            raise pictures_refused(self._missing_adapter)
        width = num_sequences(config)
        if width > self._max_seqs:
            raise OptionError(
                f"the request needs {width} sequences at once; max_num_seqs is {self._max_seqs}"
            )
        prompt = PromptTable(inputs, (), self._vocab_size)
        if self._kv_cache_tokens:
            max_new_tokens = min(max_new_tokens, self._kv_cache_tokens // width - prompt.length)
        if max_new_tokens < 1:
            raise ContextLengthError(
                f"{width} sequences of {prompt.length} tokens leave no room in kv_cache_tokens"
            )
        settings = RequestSettings(config, self._tokenizer, self._vocab_size, prompt.length, max_new_tokens)
        sequences = self._sequences.start(prompt, settings)
        request = EngineRequest(request_id, sequences, self._completions, reuses_pages=False)
        return Run(self._model, request, inputs, self._vocab_size)

    def add(self, request: Run) -> None:
        self._runs.append(request)

    def abort(self, request: Run) -> None:
        request.end()
        if request in self._runs:
            self._runs.remove(request)

    def step(self) -> Iterator[StepOutput]:
        if not self._runs:
            return
        run = self._runs[0]
        if not run.has_started:
            self._set_up(run)
        with self._watch.in_eval_mode():
            outcome = run.step()
        if isinstance(outcome, Exception):
            outcome = failed_output(run.id, self._refusal(outcome))
        if outcome is not None:
            yield outcome
        if outcome is not None and outcome.result:
            self.abort(run)
        else:
            run.acknowledge()

    def _set_up(self, run: Run) -> None:
        """Nothing is cached from one request to the next, so only int8 codes can be out of date."""
        for layer in self._picture_layers:
            layer.enable_adapters(run.has_pictures)
        if self._watch.has_changed(compare_values=True):
            self.clear_caches()

    def clear_caches(self) -> None:
        requantize(self._model)
        self._watch = WeightWatch(self._model)

    def _refusal(self, error: Exception) -> MMProcError:
        """The request's own failure. A fault of the device is raised."""
        if fault := device_fault(error, self._device):
            raise fault from error
        if is_out_of_memory(error) and not isinstance(error, MMProcError):
            return GenerationError(f"out of memory on {self._device}; use smaller images, or fewer frames")
        return as_mmproc_error(error)

    def close(self) -> None:
        _end_all(self._runs)
        self._undo.close()

    @property
    def idle(self) -> bool:
        return not self._runs

    @property
    def wants_requests(self) -> bool:
        return len(self._runs) < _REQUESTS_QUEUED

    @property
    def info(self) -> EngineInfo:
        return EngineInfo(
            backend="transformers",
            dtype=str(self._dtype).removeprefix("torch."),
            device=str(self._device),
            accelerations=(),
            max_model_len=self.max_model_len,
            max_num_seqs=self._max_seqs,
            max_step_tokens=self.max_model_len,
            kv_cache_tokens=self._kv_cache_tokens or 0,
            page_size=0,
            num_pages=0,
            free_pages=0,
            cached_pages=0,
            vision_cache_bytes=0,
            items_encoded=0,
            preemptions=0,
        )


def _end_all(runs: list[Run]) -> None:
    while runs:
        runs.pop().end()
