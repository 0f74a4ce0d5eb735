"""One step of the paged back end: plan, run, record. A failed step is tried again with less in it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from itertools import islice

import torch

from mmproc.errors import DeviceError, GenerationError, MMProcError
from mmproc.generation.decoding.request import EngineRequest
from mmproc.generation.decoding.sequence import Choice
from mmproc.generation.device.devices import is_out_of_memory
from mmproc.generation.device.faults import device_fault
from mmproc.generation.device.runner import Runner
from mmproc.generation.events import StepOutput
from mmproc.generation.failures import as_mmproc_error, failed_output
from mmproc.generation.scheduling.budget import FEWEST_TOKENS, StepBudget
from mmproc.generation.scheduling.journal import JournalledRequest
from mmproc.generation.scheduling.plan import StepPlan
from mmproc.generation.scheduling.scheduler import Scheduler

_TRIES_ALONE = 3
_STEPS_QUEUED = 4  # prompts may be mostly cached, so their lengths overstate the work that they hold


class StepLoop:
    """Has the scheduler plan a step and the runner compute it, and gives each request its new tokens.

    A failed step is halved until it gets through, or until the request at fault is alone in it and fails.

    An interrupt can leave the scheduler and the caches in any state. Only the requests' journals and their
    undelivered outputs are trusted after one, and all else is made again from those.
    """

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.capacity)
        self._budget = StepBudget(runner.max_tokens, runner.max_seqs)
        self._journals: dict[Hashable, JournalledRequest] = {}  # of the unfinished requests, by id
        self._outputs: dict[JournalledRequest, StepOutput] = {}
        self._is_consistent = True
        self._has_new_requests = False
        self._device_fault: str | None = None

    @property
    def idle(self) -> bool:
        return not self._journals and not self._outputs

    @property
    def wants_requests(self) -> bool:
        """Whether too few requests wait to fill the next step."""
        budget = self._budget
        waiting = list(islice(self.scheduler.waiting, budget.max_seqs))
        tokens = sum(request.prompt.length for request in waiting)
        return len(waiting) < budget.max_seqs and tokens < _STEPS_QUEUED * budget.max_tokens

    def add(self, journal: JournalledRequest) -> None:
        def queue() -> None:
            self._journals[journal.id] = journal
            self.scheduler.add(journal.request)
            self._has_new_requests = True

        self._guarded(queue)

    def abort(self, journal: JournalledRequest) -> None:
        """Forget a request and its undelivered output, if it is still here."""

        def remove() -> None:
            if self._journals.get(journal.id) is journal:
                del self._journals[journal.id]
                self.scheduler.remove(journal.request)
            self._outputs.pop(journal, None)

        self._guarded(remove)

    def start_afresh(self) -> None:
        """Empty the caches. Unfinished requests compute their tokens again."""
        self._guarded(self._rebuild)

    def take_new_weights(self) -> None:
        """Start afresh, with all that the runner derives from the weights."""
        self.start_afresh()
        self.runner.take_new_weights()

    def step(self) -> Iterator[StepOutput]:
        """Run the model once, and yield what is new. An output is forgotten when the caller comes back."""
        watch = self.runner.watch
        if watch and watch.has_changed(compare_values=self._has_new_requests):
            self.take_new_weights()
        self._has_new_requests = False
        self._guarded(self._run)
        for journal, output in list(self._outputs.items()):
            yield output
            self._outputs.pop(journal, None)

    def _guarded(self, change: Callable[[], None]) -> None:
        if not self._is_consistent:  # a second interrupt cut the last rebuild short
            self._rebuild()
        try:
            self._is_consistent = False
            change()
            self._is_consistent = True
        except BaseException:
            self._rebuild()
            raise

    def _rebuild(self) -> None:
        self._is_consistent = False
        scheduler = Scheduler(self.runner.capacity)
        scheduler.preemptions = self.scheduler.preemptions
        for journal in list(self._journals.values()):
            if journal.has_open_step:
                journal.rewind()
                self._take_step(journal)
            if self._has_result(journal):
                self._journals.pop(journal.id, None)
            else:
                journal.request.features.clear()
                scheduler.add(journal.request)
        self.scheduler = scheduler
        self.runner.vision.reset()
        self._is_consistent = True

    def _run(self) -> None:
        if self._outputs:  # their delivery was interrupted
            return
        if self._device_fault:
            raise DeviceError(self._device_fault)
        plan = self.scheduler.plan(self._budget.max_tokens, self._budget.max_seqs)
        if not plan.chunks:
            return
        try:
            choices = iter(self.runner.run(plan))
        except Exception as error:
            self._recover(plan, error)
            return
        self.scheduler.commit(plan)
        for request in plan.ready:
            self._advance(request, list(islice(choices, len(request.live))))
        self._budget.record_success()

    def _advance(self, request: EngineRequest, choices: list[list[Choice]]) -> None:
        request.features.clear()
        if not all(choices):
            # Perhaps from a NaN, which spreads to the earlier tokens of its chunk and to all who reuse them.
            self.scheduler.withdraw_pages(request)
            if request.cached_tokens:
                self.scheduler.restart_without_reuse(request)
                return
        journal, before = self._journals[request.id], request.live
        journal.open_step(choices)
        self._take_step(journal, lacks_choices=not all(choices))
        if self._has_result(journal):
            request.live = before  # the sequences that hold pages
            self._retire(journal)
        elif request.live is not before:
            self.scheduler.replace(before, request.live)

    def _take_step(self, journal: JournalledRequest, lacks_choices: bool = False) -> None:
        try:
            output = journal.take_step()
        except Exception as error:  # no possible token, the request's own grammar, or a plugged-in parser
            refusal = _as_refusal(error)
            if lacks_choices and self.runner.adapter.dtype == torch.float16:
                refusal = GenerationError(f"{refusal}. float16 may have overflowed: try dtype='float32'")
            output = failed_output(journal.id, refusal)
        if output:
            self._outputs[journal] = output
        journal.close_step()

    def _recover(self, plan: StepPlan, error: Exception) -> None:
        """After the runner raised: try again with less, end the request at fault, or give up the device."""
        if fault := device_fault(error, self.runner.adapter.device):
            self._device_fault = str(fault)
            raise fault from error
        self.scheduler.roll_back(plan)
        if refusal := self._back_off(plan, error):
            self._budget.reset()
            journal = self._journals[plan.chunks[0].request.id]
            self._outputs[journal] = failed_output(journal.id, refusal)
            self._retire(journal)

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
                        f"out of memory on {self.runner.adapter.device} even with this request alone; "
                        "lower max_pixels, the number of frames, or kv_cache_tokens"
                    )
        elif is_alone:
            return _as_refusal(error)
        self._budget.halve_sequences(sum(request.width for request in requests))
        return None

    def _has_result(self, journal: JournalledRequest) -> bool:
        return journal in self._outputs and self._outputs[journal].result is not None

    def _retire(self, journal: JournalledRequest) -> None:
        del self._journals[journal.id]
        self.scheduler.remove(journal.request)


def _as_refusal(error: Exception) -> MMProcError:
    """The error as one of ours, and without a traceback, whose frames would keep the step's tensors alive."""
    return as_mmproc_error(error).with_traceback(None)
