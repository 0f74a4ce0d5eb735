"""The paged back end: continuous batching over a pool of KV pages. A step schedules, runs and records."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any

import torch

from mmproc.errors import (
    ContextLengthError,
    DeviceError,
    GenerationError,
    MMProcError,
    OptionError,
)
from mmproc.generation.backend import EngineInfo, ModelBackend, as_mmproc_error, failed_output
from mmproc.generation.decoding.drafts import Drafter, share_rows
from mmproc.generation.decoding.prompt import PromptTable
from mmproc.generation.decoding.reading import NO_DECODING, LabelRequest, VectorRequest, checked_depth
from mmproc.generation.decoding.request import EngineRequest, SequenceFactory
from mmproc.generation.decoding.transcript import CompletionBuilder
from mmproc.generation.device.devices import device_fault, is_out_of_memory
from mmproc.generation.device.runner import Runner, RunResult
from mmproc.generation.engine_options import EngineOptions
from mmproc.generation.events import StepOutput
from mmproc.generation.scheduling.plan import StepPlan
from mmproc.generation.scheduling.scheduler import FEWEST_TOKENS, Scheduler, StepBudget
from mmproc.inputs import ModelInputs
from mmproc.models import AttentionLayer, ModelAdapter
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.settings import RequestSettings, num_sequences
from mmproc.protocols.readouts import Pooling, Readout

_TRIES_ALONE = 3
_OVERLAP_GAIN = 0.15  # a guess at the host's share of a decode step: half a millisecond beside three
_STEPS_QUEUED = 4  # prompts may be mostly cached, so their lengths overstate the work that they hold


class PagedBackend(ModelBackend[EngineRequest]):
    """Joins the scheduler, the runner and the decoding rules for one model on one device.

    A failed step is halved until it gets through, or until the request at fault is alone in it and fails.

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
        self.runner = Runner(adapter, options, context_length, may_change)
        capacity = self.runner.capacity
        self.scheduler = Scheduler(capacity)
        self._budget = StepBudget(self.runner.max_tokens, self.runner.max_seqs)
        self._ahead: StepPlan | None = None  # the step that the device has already been given
        self._has_new_requests = False
        self._device_fault: str | None = None
        self.max_model_len = min(context_length, capacity.num_pages * capacity.page_size)
        self._two_way = any(isinstance(spec, AttentionLayer) and spec.two_way for spec in adapter.layer_specs)
        self._tokenizer = tokenizer = processor.tokenizer
        self._prefix_cache = options.prefix_cache
        self._drafts = options.drafts and not capacity.num_states
        self._num_drafted = self._num_accepted = 0
        self._sequences = SequenceFactory(
            processor, adapter.vocab_size, options.reasoning_parser, options.tool_parser
        )
        self._completions = CompletionBuilder(tokenizer, options.reasoning_parser, options.tool_parser)

    def prepare(
        self, request_id: Hashable, inputs: ModelInputs, config: GenerationConfig, max_new_tokens: int
    ) -> EngineRequest:
        runner, vocab_size = self.runner, self.adapter.vocab_size
        prompt = PromptTable(inputs, self.adapter.token_extras, vocab_size, self._two_way)
        room_in_pool = runner.capacity.max_new_tokens(prompt, num_sequences(config), runner.max_tokens)
        settings = RequestSettings(
            config, self._tokenizer, vocab_size, prompt.length, min(max_new_tokens, room_in_pool)
        )
        sequences = self._sequences.start(prompt, settings)
        request = EngineRequest(request_id, sequences, self._completions, reuses_pages=self._prefix_cache)
        if self._drafts and request.width == 1:  # several sequences gain their tokens together
            request.drafter = Drafter(sequences[0], self._tokenizer, vocab_size)
        return request

    def prepare_reading(self, request_id: Hashable, inputs: ModelInputs, readout: Readout) -> EngineRequest:
        vocab_size, reuses = self.adapter.vocab_size, self._prefix_cache
        prompt = PromptTable(inputs, self.adapter.token_extras, vocab_size, self._two_way)
        depth = checked_depth(readout, prompt, vocab_size, self.max_model_len)
        width = self._widest(prompt, depth)
        settings = RequestSettings(NO_DECODING, self._tokenizer, vocab_size, prompt.length, depth)
        (root,) = self._sequences.start(prompt, settings)
        if isinstance(readout, Pooling):
            return VectorRequest(request_id, root, self._completions, readout, reuses_pages=reuses)
        return LabelRequest(request_id, root, self._completions, readout, width, reuses_pages=reuses)

    def _widest(self, prompt: PromptTable, new_tokens: int) -> int:
        """How many sequences of this prompt may run at once, if each grows by so many tokens."""
        runner, width = self.runner, self.runner.max_seqs
        while width:
            with suppress(ContextLengthError):
                if runner.capacity.max_new_tokens(prompt, width, runner.max_tokens) >= new_tokens:
                    return width
            width //= 2
        raise ContextLengthError(f"this prompt of {prompt.length} tokens needs a larger kv_cache_tokens")

    def add(self, request: EngineRequest) -> None:
        self.scheduler.add(request)
        self._has_new_requests = True

    def abort(self, request: EngineRequest) -> None:
        self.scheduler.remove(request)

    def step(self) -> list[StepOutput]:
        """Schedule the next tokens, run the model on them, and record each request's new tokens."""
        if self._device_fault:
            raise DeviceError(self._device_fault)
        if self.runner.watch and self.runner.watch.has_changed(compare_values=self._has_new_requests):
            self.clear_caches()
        self._has_new_requests = False

        plan, ahead = self._plan()
        if not plan.chunks:
            return []
        try:
            result = self.runner.run(plan, ahead)
        except Exception as error:
            return self._recover(plan, error)
        self._ahead = ahead
        self.scheduler.commit(plan)
        self._budget.record_success()
        choices = iter(result.choices)
        outputs = {
            each: self._record(each, result.readings.get(each) or list(islice(choices, len(each.live))))
            for each in plan.ready
        }
        if plan.drafts:
            self._check_drafts(plan, result, outputs)
        return [output for output in outputs.values() if output]

    def _plan(self) -> tuple[StepPlan, StepPlan | None]:
        """This step, and the next if it can be launched ahead, to run while the host records this one.

        A draft needs the last token on the host, so a step has either drafts or a step ahead. One that was
        itself launched ahead is too late for its drafts, and makes way for the next to have some.
        """
        scheduler, budget, has_graphs = self.scheduler, self._budget, self.runner.graphs is not None
        launched, self._ahead = self._ahead, None
        plan = scheduler.take_up(launched) if launched else StepPlan()
        if not plan.chunks:
            plan = scheduler.plan(budget.max_tokens, budget.max_seqs)
        drafts = self._guess(plan, least_gain=_OVERLAP_GAIN if has_graphs else 0.0)
        if plan.rows_ahead is None:
            scheduler.add_drafts(plan, drafts)
        return plan, scheduler.plan_ahead(plan, budget.max_seqs) if has_graphs and not drafts else None

    def _guess(self, plan: StepPlan, least_gain: float) -> dict[EngineRequest, list[int]]:
        drafters = {
            request: request.drafter
            for request, sequence, start, _ in plan.chunks
            if request.drafter and start == sequence.length - 1 >= request.prompt.length
        }
        most_rows = min(self.runner.most_decode_rows, self._budget.max_tokens)
        return share_rows(drafters, plan.num_tokens, most_rows, self.runner.fixed_cost, least_gain)

    def _check_drafts(
        self, plan: StepPlan, result: RunResult, outputs: dict[EngineRequest, StepOutput | None]
    ) -> None:
        """While a request's new token is its draft's next, choose another from the logits after that one.

        Each is chosen and recorded as in a step of its own, so no rule or stream has anything to take back.
        """
        lengths = [len(draft) for draft in plan.drafts.values()]
        first_rows = dict(zip(plan.drafts, accumulate(lengths, initial=0), strict=False))
        self._num_drafted += sum(lengths)
        requests = list(plan.drafts)
        for index in range(max(lengths)):
            unspent = [request for request in requests if index < len(plan.drafts[request])]
            requests = [each for each in unspent if self.scheduler.accept(each, plan.drafts[each][index])]
            if not requests:
                break
            self._num_accepted += len(requests)
            rows = [first_rows[request] + index for request in requests]
            try:
                choices = self.runner.choose_after_drafts(result, rows, [each.live[0] for each in requests])
            except Exception:  # they start again, so that a step of its own finds out whose fault it is
                for request in requests:
                    request.drafter = None
                    self.scheduler.restart(request)
                break
            for request, own in zip(requests, choices, strict=True):
                outputs[request] = _joined(outputs[request], self._record(request, [own]))
        self.scheduler.drop_drafts(plan)

    def _record(self, request: EngineRequest, choices: list[list[Any]]) -> StepOutput | None:
        """Give a request the choices or readings of its live sequences, and return what is new, if any."""
        request.features.clear()
        if not all(choices):
            # Perhaps from a NaN, which spreads to the earlier tokens of its chunk and to all who reuse them.
            self.scheduler.withdraw_pages(request)
            if request.cached_tokens:
                self.scheduler.restart_without_reuse(request)
                return None
        before = request.live
        try:
            output = request.advance(choices)
        except Exception as error:  # no possible token, the request's own grammar, or a plugged-in parser
            refusal = _as_refusal(error)
            if not all(choices) and self.adapter.dtype == torch.float16:
                refusal = GenerationError(f"{refusal}. float16 may have overflowed: try dtype='float32'")
            output = failed_output(request.id, refusal)
        if output and output.result:
            request.live = before  # the sequences that hold pages
            self.scheduler.remove(request)
        elif request.live is not before:
            self.scheduler.replace(before, request.live)
            if not request.live[0].computed:  # it goes back to its prompt, for more labels
                self.scheduler.restart(request)
        return output

    def _recover(self, plan: StepPlan, error: Exception) -> list[StepOutput]:
        """After the runner raised: try again with less, end the request at fault, or give up the device."""
        self.scheduler.roll_back(plan)
        if fault := device_fault(error, self.adapter.device):
            self._device_fault = str(fault)
            raise fault from error
        refusal = self._back_off(plan, error)
        if refusal is None:
            return []
        request = plan.chunks[0].request
        self._budget.reset()
        self.scheduler.remove(request)
        return [failed_output(request.id, refusal)]

    def _back_off(self, plan: StepPlan, error: Exception) -> MMProcError | None:
        """Shrink the next step, or return the error that ends this one's only request."""
        requests = {chunk.request for chunk in plan.chunks}
        first, is_alone = plan.chunks[0].request, len(requests) == 1
        if is_out_of_memory(error):
            self.runner.vision.clear()
            tokens = min(plan.num_tokens, self._budget.max_tokens)  # an uncut image may be over the budget
            self._budget.halve_tokens(tokens)
            if is_alone and tokens <= max(FEWEST_TOKENS, first.width):
                first.memory_failures += 1
                if first.memory_failures >= _TRIES_ALONE:
                    return GenerationError(
                        f"out of memory on {self.adapter.device} even with this request alone; "
                        "lower max_pixels, the number of frames, or kv_cache_tokens"
                    )
        elif is_alone:
            return _as_refusal(error)
        self._budget.halve_sequences(sum(request.width for request in requests))
        return None

    def clear_caches(self) -> None:
        """Unfinished requests compute their tokens again."""
        unfinished = [*self.scheduler.running, *self.scheduler.waiting]
        self.reset()
        for request in unfinished:
            request.features.clear()
            self.scheduler.add(request)
        self.runner.take_new_weights()

    def reset(self) -> None:
        scheduler = Scheduler(self.runner.capacity)
        scheduler.preemptions = self.scheduler.preemptions
        self.scheduler, self._ahead = scheduler, None
        self.runner.vision.reset()

    def close(self) -> None:
        self.reset()
        self.runner.close()

    @property
    def wants_requests(self) -> bool:
        budget = self._budget
        waiting = list(islice(self.scheduler.waiting, budget.max_seqs))
        tokens = sum(request.prompt.length for request in waiting)
        return len(waiting) < budget.max_seqs and tokens < _STEPS_QUEUED * budget.max_tokens

    @property
    def info(self) -> EngineInfo:
        runner, scheduler = self.runner, self.scheduler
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
            drafts=self._drafts,
            drafted_tokens=self._num_drafted,
            accepted_tokens=self._num_accepted,
        )


def _joined(first: StepOutput | None, second: StepOutput | None) -> StepOutput | None:
    """What two tokens of one request brought, as one output."""
    if first is None or second is None:
        return first or second
    return replace(second, text=first.text + second.text, events=first.events + second.events)


def _as_refusal(error: Exception) -> MMProcError:
    """The error as one of ours, and without a traceback, whose frames would keep the step's tensors alive."""
    return as_mmproc_error(error).with_traceback(None)
