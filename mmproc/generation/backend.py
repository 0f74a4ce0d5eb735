"""The interface between `Engine` and whatever computes its answers. It needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

from mmproc.generation.events import StepOutput
from mmproc.inputs import ModelInputs
from mmproc.protocols.config.generation_config import GenerationConfig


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


class PreparedRequest(Protocol):
    """A back end's own record of a request."""

    wants_events: bool
    """Set before `add` by a caller that streams. The request's outputs must then carry `events`."""

    @property
    def id(self) -> Hashable: ...


RequestT = TypeVar("RequestT", bound=PreparedRequest)


class Backend(ABC, Generic[RequestT]):
    """Turns model inputs into answers, a step at a time.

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

    @abstractmethod
    def add(self, request: RequestT) -> None:
        """Queue a prepared request."""

    @abstractmethod
    def abort(self, request: RequestT) -> None:
        """Drop a request, and free what it holds.

        After an interrupt it may be one that the back end does not have. It is ignored, and may be added.
        """

    @abstractmethod
    def step(self) -> Iterable[StepOutput]:
        """Do a bounded amount of work, and give what is new.

        Each request gets exactly one output with a result, after which the back end forgets it. A request's
        own failure is such a result, and is not raised. After an interrupt, the last output may come again.
        """

    def clear_caches(self) -> None:
        """Forget all that was computed with the weights as they were, so that no later request reuses it."""

    def close(self) -> None:
        """Free what it holds, and give the model back as it came. It is idle, and only `info` may follow."""

    @property
    @abstractmethod
    def idle(self) -> bool:
        """Whether there is no request to work on."""

    @property
    @abstractmethod
    def wants_requests(self) -> bool:
        """Whether too few requests wait to fill the next step."""

    @property
    @abstractmethod
    def info(self) -> EngineInfo:
        """A snapshot of sizes and counters."""
