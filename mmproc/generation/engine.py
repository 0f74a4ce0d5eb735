"""The engine's public face: requests in, text out."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import AsyncGenerator, Callable, Generator, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from mmproc import checks
from mmproc.checkpoint.files import FINE_TUNE_OPTIONS
from mmproc.checkpoint.hub import HUB_OPTIONS
from mmproc.errors import CheckpointError, OptionError, RequestError, located
from mmproc.generation.backend import EngineInfo, PreparedRequest
from mmproc.generation.dispatch import Dispatcher, Outbox
from mmproc.generation.engine_options import ENGINE_OPTIONS, EngineOptions, refuse_unknown
from mmproc.generation.events import Event, StepOutput
from mmproc.generation.feeding import Streamer, answer_all
from mmproc.generation.loading import load_model, open_backend
from mmproc.inputs import ModelInputs, require_family
from mmproc.models.base import has_head
from mmproc.processor import Messages, MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig, checkpoint_defaults, resolve
from mmproc.protocols.config.room import answer_limit, prompt_limit
from mmproc.protocols.config.tools import prompt_tools
from mmproc.protocols.readouts import Classification, LabelTokens, Readout, ReadoutResult
from mmproc.protocols.results import GenerationResult
from mmproc.readouts.labels import Labeller
from mmproc.readouts.retrieval import RELEVANT, Embedder, EmbedOptions, Reranker, RerankOptions, input_list
from mmproc.registry import ENCODINGS, family_name

if TYPE_CHECKING:
    import torch

Conversation = ModelInputs | Sequence[Mapping[str, Any]]
_CALL_OPTIONS = checks.keywords(MultiModalProcessor.__call__)
_log = logging.getLogger("mmproc")


class Engine:
    """Generates for many requests at once. Threads may share it, and their requests are batched together."""

    def __init__(self, model: Any, processor: MultiModalProcessor, **options: Any) -> None:
        """Take over a loaded transformers model, whose own `generate` may not work until `close`."""
        refuse_unknown(options, ENGINE_OPTIONS, "engine option")
        self.processor = processor
        self.defaults = checkpoint_defaults(processor.checkpoint, processor.tokenizer)
        self._family = family_name(processor.checkpoint)
        self._has_head = has_head(model)
        options = {**_parsers(self._family), **options}
        self._backend = open_backend(model, processor, EngineOptions(**options))
        self._dispatcher = Dispatcher(self._backend)
        self._streamer = Streamer(self._dispatcher)
        self._outbox = Outbox()  # of the requests that came through `add_request`

    @classmethod
    def from_pretrained(
        cls,
        model: str | os.PathLike[str] | MultiModalProcessor,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        **options: Any,
    ) -> Engine:
        """Load a hub id, a folder, or a processor's checkpoint. Takes the processor's options too."""
        loading_options = [*HUB_OPTIONS, *FINE_TUNE_OPTIONS, *checks.keywords(MultiModalProcessor)]
        refuse_unknown(options, [*ENGINE_OPTIONS, *loading_options])
        engine_options = {name: options.pop(name) for name in ENGINE_OPTIONS if name in options}
        EngineOptions(**engine_options)  # mistakes show before the weights load
        if not isinstance(model, MultiModalProcessor):
            model = MultiModalProcessor.from_pretrained(model, **options)
        elif options:
            raise OptionError(f"{', '.join(options)} cannot apply to a processor that is already made")
        weights = load_model(model.checkpoint, device, dtype, engine_options.get("quantization"))
        return cls(weights, model, **engine_options)

    def close(self) -> None:
        """Fail the unfinished requests, free the caches, and give the model back as it came."""
        self._dispatcher.close()
        self._streamer.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def clear_caches(self) -> None:
        """Forget cached prefixes and vision features. The engine does so itself when it finds new weights."""
        self._dispatcher.clear_caches()

    @property
    def info(self) -> EngineInfo:
        """What the engine runs on, how much it can hold, and what it holds now."""
        return self._backend.info

    @property
    def num_unfinished(self) -> int:
        """How many requests `step` has yet to return a result for."""
        return self._dispatcher.num_unfinished(self._outbox)

    @property
    def wants_requests(self) -> bool:
        """Whether too few requests wait to fill the next step. Adding more only takes memory."""
        return self._dispatcher.wants_requests()

    def add_request(
        self,
        prompt: Conversation,
        config: GenerationConfig | None = None,
        *,
        request_id: Hashable | None = None,
        **processor_options: Any,
    ) -> Hashable:
        """Queue messages or ready inputs for `step`, and return the id. A bad request raises here."""
        request = self._prepare(prompt, resolve(config, self.defaults), processor_options, request_id)
        self._dispatcher.add(request, self._outbox)
        return request.id

    def step(self) -> list[StepOutput]:
        """Run the model once, and return what is new for the requests that came through `add_request`."""
        return self._dispatcher.step(self._outbox)

    def abort(self, request_id: Hashable) -> None:
        """Drop a request and free its memory. It gives no more output. An unknown id is ignored."""
        self._dispatcher.abort(request_id, self._outbox)

    def generate(
        self,
        prompts: Iterable[Conversation],
        config: GenerationConfig | Sequence[GenerationConfig | None] | None = None,
        **processor_options: Any,
    ) -> list[GenerationResult]:
        """A result for each conversation, in order, under one config or one each.

        A bad conversation fails alone: its result has `error` set, and a warning is logged.
        """
        conversations = _conversation_list(prompts)
        configs = _config_list(config, len(conversations))
        self._dispatcher.require_open()
        refuse_unknown(processor_options, _CALL_OPTIONS)  # these are not one conversation's fault

        def prepare(index: int) -> PreparedRequest:
            resolved = resolve(configs[index], self.defaults)
            return self._prepare(conversations[index], resolved, processor_options)

        results = answer_all(self._dispatcher, prepare, len(conversations))
        for index, result in enumerate(results):
            if result.error:
                _log.warning("conversation %d failed: %s", index, result.error)
        return results

    def classify(
        self, conversations: Iterable[Messages], labels: Sequence[str], **processor_options: Any
    ) -> list[Classification]:
        """For each conversation, how likely the answer is to start with each label. Nothing is generated.

        A bad conversation fails alone: its result has `error` set, and a warning is logged.
        """
        listed = _conversation_list(conversations, "classify")
        if any(isinstance(each, ModelInputs) for each in listed):
            raise RequestError("classify takes messages, since the labels decide how the prompt ends")
        labeller = Labeller(self.processor, labels)
        classifications = []
        for index, result in enumerate(self._read_all(labeller.prepare, listed, processor_options)):
            if result.error:
                _log.warning("conversation %d failed: %s", index, result.error)
                classifications.append(Classification.failure(result.error))
            else:
                assert isinstance(result, ReadoutResult) and result.classification
                classifications.append(result.classification)
        return classifications

    def embed(
        self,
        inputs: Iterable[Any],
        pooling: str | None = None,
        *,
        instruction: str | None = None,
        prompt_name: str | None = None,
        dimensions: int | None = None,
        **processor_options: Any,
    ) -> NDArray[np.float32]:
        """(inputs, dimensions): a unit vector for each text, picture, file, dict of these, or conversation.

        `pooling` is "last" or "mean". It and the instruction are by default the checkpoint's.
        """
        embedder = Embedder(self.processor, EmbedOptions(pooling, instruction, prompt_name, dimensions))
        results = self._read_all(embedder.prepare, input_list("inputs", inputs), processor_options)
        vectors = [result.vector for result in _all_or_raise("inputs", results)]
        return np.array(vectors, np.float32) if vectors else np.empty((0, embedder.dimensions), np.float32)

    def rerank(
        self,
        query: Any,
        documents: Iterable[Any],
        *,
        instruction: str | None = None,
        **processor_options: Any,
    ) -> list[float]:
        """For each document, in order: the probability that it is relevant to the query."""
        reranker = Reranker(self.processor, RerankOptions(instruction))
        (query,) = input_list("query", [query])

        def prepare(document: Any, **options: Any) -> tuple[ModelInputs, Readout]:
            return reranker.prepare(reranker.messages(query, document), **options)

        results = self._read_all(prepare, input_list("documents", documents), processor_options)
        verdicts = [result.classification for result in _all_or_raise("documents", results)]
        return [verdict.probabilities[RELEVANT] for verdict in verdicts if verdict]

    def add_reading(self, inputs: ModelInputs, readout: Readout, request_id: Hashable) -> None:
        """For mmproc's own jobs: like `add_request`, and the result is a `ReadoutResult`."""
        self._dispatcher.add(self._reading(inputs, readout, request_id), self._outbox)

    def astream_reading(self, inputs: ModelInputs, readout: Readout) -> AsyncGenerator[Event]:
        """For mmproc's own server: like `astream`, and the only event is a `ReadoutResult`."""
        return self._streamer.events(lambda: self._reading(inputs, readout, uuid.uuid4().hex))

    def stream(
        self, prompt: Conversation, config: GenerationConfig | None = None, **processor_options: Any
    ) -> Generator[str, None, GenerationResult]:
        """The answer in pieces; the generator returns the result. Closing or dropping it ends the request."""
        resolved = resolve(config, self.defaults)
        if (resolved.num_return_sequences or 1) > 1:
            raise OptionError("stream gives one sequence; use generate with num_return_sequences")
        return self._stream(self._prepare(prompt, resolved, processor_options))

    def astream(
        self, prompt: Conversation, config: GenerationConfig | None = None, **processor_options: Any
    ) -> AsyncGenerator[Event]:
        """The events of `mmproc.generation.events`, of which the last is the result. A failure is raised.

        It never blocks the event loop. Cancelling or closing it ends the request.
        """
        return self._streamer.events(
            lambda: self._prepare(prompt, resolve(config, self.defaults), processor_options)
        )

    def _read_all(
        self,
        prepare: Callable[..., tuple[ModelInputs, Readout]],
        items: Sequence[Any],
        processor_options: Mapping[str, Any],
    ) -> list[GenerationResult]:
        self._dispatcher.require_open()
        refuse_unknown(processor_options, _CALL_OPTIONS)
        options = {**processor_options, "max_model_len": self._limit(processor_options)}
        return answer_all(
            self._dispatcher,
            lambda index: self._reading(*prepare(items[index], **options), uuid.uuid4().hex),
            len(items),
        )

    def _reading(self, inputs: ModelInputs, readout: Readout, request_id: Hashable) -> PreparedRequest:
        self._dispatcher.require_open()
        require_family(inputs, self._family)
        if isinstance(readout, LabelTokens):
            self._require_head()
        request: PreparedRequest = self._backend.prepare_reading(request_id, inputs, readout)
        return request

    def _require_head(self) -> None:
        if not self._has_head:
            raise CheckpointError(
                f"{self.processor.checkpoint.name} has no language head, so it can only embed"
            )

    def _limit(self, processor_options: Mapping[str, Any]) -> int:
        """The engine's context, or the call's if that is shorter."""
        own = processor_options.get("max_model_len")
        limit = self._backend.max_model_len
        return limit if own is None else min(limit, checks.count("max_model_len", own))

    def _stream(self, request: PreparedRequest) -> Generator[str, None, GenerationResult]:
        outbox = Outbox()
        try:
            self._dispatcher.add(request, outbox)
            while True:
                for output in self._dispatcher.step(outbox):
                    if output.text:
                        yield output.text
                    if output.result and output.result.error:
                        raise output.result.error
                    if output.result:
                        return output.result
        finally:
            self._dispatcher.drop(outbox)

    def _prepare(
        self,
        prompt: Conversation,
        config: GenerationConfig,
        processor_options: Mapping[str, Any],
        request_id: Hashable | None = None,
    ) -> PreparedRequest:
        """Preprocess and check a request whose config is resolved. It takes no turn at the back end."""
        self._dispatcher.require_open()
        refuse_unknown(processor_options, _CALL_OPTIONS)
        if request_id is None:
            request_id = uuid.uuid4().hex
        elif not isinstance(request_id, Hashable):
            raise RequestError(f"request_id must be hashable, such as a string; got {request_id!r}")
        self._require_head()
        limit = self._limit(processor_options)

        if config.tools is None and isinstance(tools := processor_options.get("tools"), list | tuple):
            config = config.with_defaults(GenerationConfig(tools=tools))  # the parser needs their schemas
        inputs = self._inputs(prompt, config, processor_options, limit)
        max_new_tokens = answer_limit(len(inputs), limit, config)
        assert max_new_tokens is not None
        request: PreparedRequest = self._backend.prepare(request_id, inputs, config, max_new_tokens)
        return request

    def _inputs(
        self, prompt: Conversation, config: GenerationConfig, processor_options: Mapping[str, Any], limit: int
    ) -> ModelInputs:
        if isinstance(prompt, ModelInputs):
            if processor_options:
                raise OptionError(f"{', '.join(processor_options)} cannot apply to ready ModelInputs")
            inputs = prompt
        else:
            max_model_len = prompt_limit(limit, processor_options.get("overflow", "error"), config)
            options = {"tools": prompt_tools(config), **processor_options, "max_model_len": max_model_len}
            options.setdefault("return_text_layers", self.info.drafts)
            inputs = self.processor(prompt, **options)
        require_family(inputs, self._family)
        if len(inputs) == 0 and config.bos_token_id is not None:
            return inputs.with_tokens([config.bos_token_id])
        return inputs


def _parsers(family: str) -> dict[str, Any]:
    """The family's own parsers, as engine options."""
    if family not in ENCODINGS:
        return {}
    encoding = ENCODINGS.get(family)
    return {"reasoning_parser": encoding.reasoning_parser, "tool_parser": encoding.tool_parser}


def _conversation_list(prompts: Any, method: str = "generate") -> list[Conversation]:
    """Refuses one conversation in place of a list of them, which is the usual mistake."""
    if isinstance(prompts, ModelInputs | Mapping | str) or not isinstance(prompts, Iterable):
        raise RequestError(f"{method} takes a list of conversations, got {type(prompts).__name__}")
    conversations = list(prompts)
    if conversations and all(isinstance(entry, Mapping) for entry in conversations):
        raise RequestError(f"{method} takes a list of conversations; for one, pass [messages]")
    return conversations


def _all_or_raise(name: str, results: Sequence[GenerationResult]) -> list[ReadoutResult]:
    """An array has no place for an error, so the first one is raised, with its index."""
    for index, result in enumerate(results):
        if result.error:
            with located(f"{name}[{index}]"):
                raise result.error
    return [result for result in results if isinstance(result, ReadoutResult)]


def _config_list(config: Any, count: int) -> list[GenerationConfig]:
    """A config for each of `count` conversations, from one config or a list."""
    given = config if isinstance(config, list | tuple) else [config] * count
    configs = [checks.instance_or_default("config", entry, GenerationConfig) for entry in given]
    if len(configs) != count:
        raise OptionError(f"got {len(configs)} configs for {count} conversations")
    return configs
