"""The interface between `Engine` and whatever runs its model. It needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from mmproc.errors import GenerationError, MMProcError, OptionError
from mmproc.generation.events import StepOutput
from mmproc.inputs import ModelInputs
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.readouts import Readout
from mmproc.protocols.results import GenerationResult


@dataclass(frozen=True)
class EngineInfo:
    """What the engine runs on, how much it can hold, and what it holds now."""

    dtype: str
    device: str
    accelerations: tuple[str, ...]
    """The fast paths that passed their start-up checks."""
    max_model_len: int
    """The most tokens of a prompt and its answer together."""
    max_num_seqs: int
    max_step_tokens: int
    kv_cache_tokens: int
    page_size: int
    num_pages: int
    free_pages: int
    cached_pages: int
    """Pages that no request uses, kept for a prompt that starts the same way."""
    vision_cache_bytes: int
    items_encoded: int
    """How many images and videos have passed the vision tower."""
    preemptions: int
    backend: str = "paged"
    """What computes the answers: "paged", or "transformers", which has no pages or caches to report."""
    drafts: bool = False
    """Whether steps check drafts. A model with recurrent layers goes without."""
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """Those of `drafted_tokens` that the model chose too. Each saved its request a step."""


class PreparedRequest(Protocol):
    """A back end's own record of a request."""

    wants_events: bool
    """Set before `add` by a caller that streams. The request's outputs must then carry `events`."""

    @property
    def id(self) -> Hashable: ...


RequestT = TypeVar("RequestT", bound=PreparedRequest)


class ModelBackend(ABC, Generic[RequestT]):
    """Runs a model for an engine, a step at a time: the paged back end, or transformers' `generate`.

    Any thread may use `prepare`, `info` and `max_model_len`, even during a step. The dispatcher makes all the
    other calls, one at a time.
    """

    max_model_len: int
    """The most tokens of a prompt and its answer together."""

    @abstractmethod
    def prepare(
        self, request_id: Hashable, inputs: ModelInputs, config: GenerationConfig, max_new_tokens: int
    ) -> RequestT:
        """Build a request, or raise if this back end cannot serve it. Nothing is held until `add`.

        `config` has the checkpoint's defaults under it. `max_new_tokens` stands for all its limits on length.
        """

    def prepare_reading(self, request_id: Hashable, inputs: ModelInputs, readout: Readout) -> RequestT:
        """Like `prepare`, for a request that ends in a `ReadoutResult`."""
        raise OptionError(f"the {self.info.backend} back end cannot give labels or vectors")

    @abstractmethod
    def add(self, request: RequestT) -> None:
        """Queue a prepared request."""

    @abstractmethod
    def abort(self, request: RequestT) -> None:
        """Drop an unfinished request, and free what it holds."""

    @abstractmethod
    def step(self) -> Iterable[StepOutput]:
        """Do a bounded amount of work, and give what is new.

        Each request gets exactly one output with a result, after which the back end forgets it. A request's
        own failure is such a result, and is not raised. A `DeviceError` is, and it ends no request.
        """

    @abstractmethod
    def reset(self) -> None:
        """Drop every request, and trust nothing that is cached: an exception has cut another call short."""

    def clear_caches(self) -> None:
        """Forget all that was computed with the weights as they were, so that no later request reuses it."""

    def close(self) -> None:
        """Free what it holds, and give the model back as it came. Only `info` may follow."""

    @property
    @abstractmethod
    def wants_requests(self) -> bool:
        """Whether too few requests wait to fill the next step."""

    @property
    @abstractmethod
    def info(self) -> EngineInfo:
        """A snapshot of sizes and counters."""


def as_mmproc_error(error: Exception) -> MMProcError:
    """The error itself if it is one of mmproc's, and else a `GenerationError` that names it."""
    if isinstance(error, MMProcError):
        return error
    return GenerationError(f"generation failed with {type(error).__name__}: {error}")


def failed_output(request_id: Hashable, error: MMProcError) -> StepOutput:
    """The output that ends a request with this error."""
    return StepOutput(request_id, "", GenerationResult.failure(request_id, error))
