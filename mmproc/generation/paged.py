"""The paged back end: continuous batching over a pool of KV pages."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from mmproc.errors import OptionError
from mmproc.generation.backend import Backend, EngineInfo
from mmproc.generation.decoding.completions import CompletionBuilder
from mmproc.generation.decoding.factory import SequenceFactory
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.device.runner import Runner
from mmproc.generation.engine_options import EngineOptions
from mmproc.generation.events import StepOutput
from mmproc.generation.loop import StepLoop
from mmproc.generation.scheduling.journal import JournalledRequest
from mmproc.inputs import ModelInputs
from mmproc.models import AttentionLayer, ModelAdapter
from mmproc.processing.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.settings import RequestSettings, num_sequences


class PagedBackend(Backend[JournalledRequest]):
    """Joins the scheduler, the runner and the decoding rules for one model on one device.

    It raises `CannotPageError` for a model that it cannot serve, which it leaves as it was.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        processor: MultiModalProcessor,
        options: EngineOptions,
        context_length: int,
        may_change: bool = True,
    ) -> None:
        self.adapter = adapter
        if adapter.rope_limit and context_length > adapter.rope_limit:
            if options.max_model_len:
                raise OptionError(
                    f"max_model_len={options.max_model_len} is more than {adapter.rope_limit}, beyond which "
                    "this model's RoPE would change with the other sequences in a step"
                )
            context_length = adapter.rope_limit
        self.loop = StepLoop(Runner(adapter, options, context_length, may_change))
        capacity = self.loop.runner.capacity
        self.max_model_len = min(context_length, capacity.num_pages * capacity.page_size)
        self._two_way = any(isinstance(spec, AttentionLayer) and spec.two_way for spec in adapter.layer_specs)
        self._tokenizer = tokenizer = processor.tokenizer
        self._prefix_cache = options.prefix_cache
        self._sequences = SequenceFactory(
            processor, adapter.vocab_size, options.reasoning_parser, options.tool_parser
        )
        self._completions = CompletionBuilder(tokenizer, options.reasoning_parser, options.tool_parser)

    def prepare(
        self, request_id: Hashable, inputs: ModelInputs, config: GenerationConfig, max_new_tokens: int
    ) -> JournalledRequest:
        runner, vocab_size = self.loop.runner, self.adapter.vocab_size
        prompt = PromptTable(inputs, self.adapter.token_extras, vocab_size, self._two_way)
        room_in_pool = runner.capacity.max_new_tokens(prompt, num_sequences(config), runner.max_tokens)
        settings = RequestSettings(
            config, self._tokenizer, vocab_size, prompt.length, min(max_new_tokens, room_in_pool)
        )

        def start() -> EngineRequest:
            sequences = self._sequences.start(prompt, settings)
            return EngineRequest(request_id, sequences, self._completions, reuses_pages=self._prefix_cache)

        return JournalledRequest(start)

    def add(self, request: JournalledRequest) -> None:
        self.loop.add(request)

    def abort(self, request: JournalledRequest) -> None:
        self.loop.abort(request)

    def step(self) -> Iterable[StepOutput]:
        return self.loop.step()

    def clear_caches(self) -> None:
        self.loop.take_new_weights()

    def close(self) -> None:
        self.loop.start_afresh()
        self.loop.runner.close()

    @property
    def idle(self) -> bool:
        return self.loop.idle

    @property
    def wants_requests(self) -> bool:
        return self.loop.wants_requests

    @property
    def info(self) -> EngineInfo:
        runner, scheduler = self.loop.runner, self.loop.scheduler
        pool = scheduler.pool
        return EngineInfo(
            dtype=str(self.adapter.dtype).removeprefix("torch."),
            device=str(self.adapter.device),
            accelerations=tuple(runner.accelerations),
            max_model_len=self.max_model_len,
            max_num_seqs=runner.max_seqs,
            max_step_tokens=runner.max_tokens,
            kv_cache_tokens=pool.num_pages * pool.page_size,
            page_size=pool.page_size,
            num_pages=pool.num_pages,
            free_pages=len(pool.free),
            cached_pages=len(pool.cached),
            vision_cache_bytes=runner.vision.max_bytes,
            items_encoded=runner.vision.num_encoded,
            preemptions=scheduler.preemptions,
        )
