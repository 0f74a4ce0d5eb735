"""The second back end: transformers' own `generate`, for a model that the paged one cannot serve.

It answers one request at a time. transformers computes the logits, and mmproc chooses the tokens.
"""

from __future__ import annotations

import inspect
import math
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList

from mmproc import registry
from mmproc.errors import ContextLengthError, GenerationError, MMProcError, OptionError, RequestError
from mmproc.generation.backend import EngineInfo, ModelBackend, as_mmproc_error, failed_output
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.reading import NO_DECODING, LabelRequest, checked_depth
from mmproc.generation.decoding.request import EngineRequest, SequenceFactory
from mmproc.generation.decoding.transcript import CompletionBuilder
from mmproc.generation.device.devices import device_fault, is_out_of_memory
from mmproc.generation.device.quantization import quantize, requantize
from mmproc.generation.device.sampling import choose
from mmproc.generation.device.weights import WeightWatch, is_adapter_layer
from mmproc.generation.engine_options import EngineOptions
from mmproc.generation.events import StepOutput
from mmproc.generation.picture_adapter import ADAPTER_NAME, picture_adapter, pictures_refused
from mmproc.inputs import ModelInputs
from mmproc.processing.kinds import kind_named
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.settings import RequestSettings, num_sequences
from mmproc.protocols.readouts import Pooling, Readout

Outcome = StepOutput | Exception | None

# A checkpoint's generation_config.json is part of the request's config, and must not apply twice.
_OPTIONS_TO_UNSET = (
    "eos_token_id", "pad_token_id", "max_length", "min_length", "min_new_tokens", "max_time", "stop_strings",
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "no_repeat_ngram_size", "bad_words_ids",
    "forced_bos_token_id", "forced_eos_token_id", "length_penalty", "early_stopping", "num_beam_groups",
    "guidance_scale", "penalty_alpha", "prompt_lookup_num_tokens", "cache_implementation",
)  # fmt: skip


class _Ended(Exception):
    """Leaves `generate` once the request has its result, or is no longer wanted."""


class _GenerateCall:
    """One request's `generate`. That has a loop of its own, so its thread pauses after each token."""

    def __init__(self, model: Any, request: EngineRequest, inputs: ModelInputs, vocab_size: int) -> None:
        self.id = request.id
        self.wants_events = False
        self._request = request
        self._model = model
        self._inputs = inputs
        self._facts = _model_facts(inputs)
        self._vocab_size = vocab_size
        self._sequences = list(request.live)  # one for each row of the batch
        self._changed = threading.Condition()
        self._is_paused = False
        self._is_cancelled = False
        self._outcome: Outcome = None
        self._thread = threading.Thread(target=self._work, name="mmproc-generate", daemon=True)

    @property
    def has_started(self) -> bool:
        return self._thread.ident is not None

    @property
    def has_pictures(self) -> bool:
        return bool(self._inputs.token_type_ids.any())

    def step(self) -> Outcome:
        """Compute the next token, and return what is new or what went wrong. An error is final."""
        with self._changed:
            if not self.has_started:
                self._request.wants_events = self.wants_events
                self._thread.start()
            elif not isinstance(self._outcome, Exception):
                self._is_paused = False
                self._changed.notify_all()
            self._changed.wait_for(lambda: self._is_paused)
            return self._outcome

    def end(self) -> None:
        """Leave `generate`, which frees its cache. It returns when the model is free for another request."""
        if not self.has_started:
            return
        with self._changed:
            self._is_cancelled = True
            self._changed.notify_all()
        if self._thread is not threading.current_thread():
            self._thread.join()

    def _work(self) -> None:
        try:
            self._generate()
        except _Ended:
            return
        except Exception as error:
            self._publish(error.with_traceback(None))  # its frames would keep the tensors alive
        else:
            self._publish(GenerationError("transformers' generate ended before the answer did"))

    def _generate(self) -> None:
        model, rows = self._model, len(self._sequences)
        tensors = self._inputs.to_transformers(dtype=model.dtype)
        with torch.inference_mode():
            _plain_generate(model)(
                **{
                    name: value.to(model.device) if isinstance(value, Tensor) else value
                    for name, value in tensors.items()
                },
                **self._facts,
                **dict.fromkeys(_OPTIONS_TO_UNSET),
                logits_processor=LogitsProcessorList([self._take_token]),
                max_new_tokens=self._sequences[0].settings.max_new_tokens,
                num_beams=1,
                num_return_sequences=rows,
                do_sample=rows > 1,  # or it refuses several rows; each has only one token to draw from
                use_cache=True,
            )

    def _take_token(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        """Choose each live sequence's token, and return logits that leave `generate` no other."""
        live = self._request.live
        if isinstance(self._request, LabelRequest):  # its labels are single tokens, so it ends here
            logprobs = logits[0].float().log_softmax(0)[self._request.wanted(live[0])]
            self._publish(self._request.advance([logprobs.tolist() if logprobs.isfinite().all() else []]))
            raise _Ended
        rows = [self._sequences.index(sequence) for sequence in live]
        # A model may read tokens that it never writes, and the penalties look those up too.
        padding = (0, self._vocab_size - logits.shape[1])
        choices = choose(torch.nn.functional.pad(logits[rows], padding, value=-math.inf), live)
        self._publish(self._request.advance(choices))
        self._wait_for_next_step()
        chosen = [sequence.token_ids[-1] for sequence in self._sequences]
        forced = torch.full_like(logits, -math.inf)
        forced[list(range(len(chosen))), chosen] = 0
        return forced

    def _publish(self, outcome: Outcome) -> None:
        with self._changed:
            self._outcome, self._is_paused = outcome, True
            self._changed.notify_all()

    def _wait_for_next_step(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_cancelled or not self._is_paused)
            if self._is_cancelled:
                raise _Ended


def _model_facts(inputs: ModelInputs) -> dict[str, Any]:
    """The processor's options that the model needs too. It takes one value of each for the whole prompt."""
    if not inputs.items:
        return {}
    facts = {}
    for name in registry.ENCODINGS.get(inputs.model_type).model_facts:
        facts[name], *others = {item.facts[name] for item in inputs.items}
        if others:
            raise OptionError(f"{name} must be the same for all of a request's media: {_REASON}")
    return facts


def _plain_generate(model: Any) -> Callable[..., Any]:
    """The model's `generate`, unless an override keeps `logits_processor` for itself, to draw pictures."""
    if "logits_processor" in inspect.signature(model.generate).parameters:
        return partial(GenerationMixin.generate, model)
    generate: Callable[..., Any] = model.generate
    return generate


_SOUND = kind_named("audio").token_type
_REASON = "this model runs through transformers' generate"
_MOST_SEQUENCES = 128  # as many as a config can ask for
_REQUESTS_QUEUED = 2  # the one that runs, and the next


class TransformersBackend(ModelBackend[_GenerateCall]):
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
        self._calls: list[_GenerateCall] = []  # the first is under way
        weakref.finalize(self, _end_all, self._calls)  # a paused thread would keep the model alive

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
    ) -> _GenerateCall:
        if config.decode_strategy == "beam_search":
            raise OptionError(f"num_beams={config.num_beams} cannot apply: {_REASON}; set num_beams=1")
        self._require_adapter(inputs)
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
        return _GenerateCall(self._model, request, inputs, self._vocab_size)

    def prepare_reading(self, request_id: Hashable, inputs: ModelInputs, readout: Readout) -> _GenerateCall:
        if isinstance(readout, Pooling):
            raise OptionError(f"the transformers back end cannot give vectors: {_REASON}")
        self._require_adapter(inputs)
        for label, spellings in readout.spellings.items():
            if max(map(len, spellings)) > 1:
                raise OptionError(
                    f"the transformers back end scores only labels of one token, and {label!r} has more"
                )
        prompt = PromptTable(inputs, (), self._vocab_size)
        depth = checked_depth(readout, prompt, self._vocab_size, self.max_model_len)
        settings = RequestSettings(NO_DECODING, self._tokenizer, self._vocab_size, prompt.length, depth)
        (root,) = self._sequences.start(prompt, settings)
        request = LabelRequest(request_id, root, self._completions, readout, 1, reuses_pages=False)
        return _GenerateCall(self._model, request, inputs, self._vocab_size)

    def add(self, request: _GenerateCall) -> None:
        self._calls.append(request)

    def abort(self, request: _GenerateCall) -> None:
        request.end()
        self._calls.remove(request)

    def step(self) -> list[StepOutput]:
        call = self._calls[0]
        if not call.has_started:
            self._set_up(call)
        with self._watch.in_eval_mode():
            outcome = call.step()
        if isinstance(outcome, Exception):
            outcome = failed_output(call.id, self._refusal(outcome))
        if outcome and outcome.result:
            self.abort(call)
        return [outcome] if outcome else []

    def reset(self) -> None:
        _end_all(self._calls)

    def _require_adapter(self, inputs: ModelInputs) -> None:
        """Refuse media that the model would read without the LoRA that it has for them."""
        if (self._picture_layers or self._missing_adapter) and (inputs.token_type_ids == _SOUND).any():
            raise RequestError("this model hears only with its LoRA for speech; give that as adapter")
        if self._missing_adapter and inputs.token_type_ids.any():
            raise pictures_refused(self._missing_adapter)

    def _set_up(self, call: _GenerateCall) -> None:
        """Nothing is cached from one request to the next, so only int8 codes can be out of date."""
        for layer in self._picture_layers:
            layer.enable_adapters(call.has_pictures)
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
        _end_all(self._calls)
        self._undo.close()

    @property
    def wants_requests(self) -> bool:
        return len(self._calls) < _REQUESTS_QUEUED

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


def _end_all(calls: list[_GenerateCall]) -> None:
    while calls:
        calls[-1].end()  # an interrupt during this wait leaves it to be ended again
        calls.pop()
