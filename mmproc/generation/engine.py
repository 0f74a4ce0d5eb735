"""The engine's public face: requests in, text out."""

from __future__ import annotations

import logging
import os
import uuid
from collections.abc import AsyncGenerator, Generator, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from mmproc import checks
from mmproc.checkpoint.files import FINE_TUNE_OPTIONS
from mmproc.checkpoint.hub import HUB_OPTIONS
from mmproc.errors import OptionError, RequestError
from mmproc.generation.backend import EngineInfo, PreparedRequest
from mmproc.generation.dispatch import Dispatcher, Outbox
from mmproc.generation.engine_options import ENGINE_OPTIONS, EngineOptions, refuse_unknown
from mmproc.generation.events import Event, StepOutput
from mmproc.generation.feeding import Streamer, answer_all
from mmproc.generation.loading import load_model, open_backend
from mmproc.inputs import ModelInputs, require_family
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig, checkpoint_defaults, resolve
from mmproc.protocols.config.room import answer_limit, prompt_limit
from mmproc.protocols.config.tools import prompt_tools
from mmproc.protocols.results import GenerationResult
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
        limit = self._backend.max_model_len
        if processor_options.get("max_model_len") is not None:
            limit = min(limit, checks.count("max_model_len", processor_options["max_model_len"]))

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


def _conversation_list(prompts: Any) -> list[Conversation]:
    """Refuses one conversation in place of a list of them, which is the usual mistake."""
    if isinstance(prompts, ModelInputs | Mapping | str) or not isinstance(prompts, Iterable):
        raise RequestError(f"generate takes a list of conversations, got {type(prompts).__name__}")
    conversations = list(prompts)
    if conversations and all(isinstance(entry, Mapping) for entry in conversations):
        raise RequestError("generate takes a list of conversations; for one, pass [messages]")
    return conversations


def _config_list(config: Any, count: int) -> list[GenerationConfig]:
    """A config for each of `count` conversations, from one config or a list."""
    given = config if isinstance(config, list | tuple) else [config] * count
    configs = [checks.instance_or_default("config", entry, GenerationConfig) for entry in given]
    if len(configs) != count:
        raise OptionError(f"got {len(configs)} configs for {count} conversations")
    return configs
