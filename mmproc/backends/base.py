"""The interface to whatever answers requests, and what goes in and out of it. It needs no torch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from mmproc.errors import OptionError
from mmproc.generation.events import Event
from mmproc.inputs import ModelInputs
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.openai.requests import ChatRequest
from mmproc.protocols.openai.responses import ChatCompletion, Failure
from mmproc.protocols.readouts import Readout

Outcome = ChatCompletion | Failure


class Packed(NamedTuple):
    """A prompt for a back end that has a processor of its own, in that back end's form."""

    data: bytes
    changes: tuple[str, ...]
    """As in `ModelInputs`."""
    noticeable_tokens: int | None = None
    """A server that counts this many fewer prompt tokens has lost a picture or frames."""


class Prepared(NamedTuple):
    """A job's row or a server's request, ready for the model."""

    num_tokens: int
    config: GenerationConfig
    """Its generation options, over the job's."""
    inputs: ModelInputs | None = None
    """None in a dry run, and where the prompt is `packed` instead."""
    packed: Packed | None = None
    as_function_call: bool = False
    """As in `ChatRequest`."""
    provenance: Mapping[str, Any] = {}
    """What a job's output is to say of the files that it was made from."""
    readout: Readout | None = None
    """What to read off the prompt, in place of an answer."""

    @property
    def changes(self) -> tuple[str, ...]:
        prompt = self.packed or self.inputs
        return () if prompt is None else prompt.changes

    @property
    def nbytes(self) -> int:
        """Roughly the memory that it holds."""
        if self.packed is not None:
            return len(self.packed.data)
        return 0 if self.inputs is None else self.inputs.nbytes


Packer = Callable[[ChatRequest, GenerationConfig, Mapping[str, Any]], Prepared]
"""Stands in for the processor's call. It takes the request, its whole config, and that call's keywords."""


class Gauge(NamedTuple):
    """A number that a back end reports while it runs."""

    name: str
    meaning: str
    read: Callable[[], float]


class Backend(ABC):
    """Something that answers many requests at once.

    A job drives it from one thread, with `add` and `step`. A server calls `stream` from its event loop.
    The class methods say what must be known before one starts, perhaps on another machine.
    """

    gives_readouts: ClassVar[bool] = False
    """Whether it takes rows with a `readout`: labels, vectors and reranking."""
    processor: MultiModalProcessor
    context_length: int | None = None
    """The most tokens of a prompt and its answer together, where it knows that."""
    is_on_cpu: bool = False
    """Whether it is known to compute on a CPU."""

    @classmethod
    def packer(
        cls,
        processor: MultiModalProcessor,
        options: Mapping[str, Any],
        config: GenerationConfig,
        processor_options: Mapping[str, Any],
    ) -> Packer | None:
        """How its prompts are to be packed, or None if it takes `ModelInputs`.

        `config` and `processor_options` hold for every request. What it cannot honour in them is refused now.
        """
        return None

    @classmethod
    def digested(cls, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Those of its options that may shape an answer, so that a job must not resume with others."""
        return options

    @classmethod
    def gpus(cls, options: Mapping[str, Any]) -> int:
        """How many GPUs one of them takes on Ray."""
        return 1

    @abstractmethod
    def __init__(self, model: str | MultiModalProcessor, options: Mapping[str, Any]) -> None:
        """Get ready, or raise `MMProcError`. `model` is the caller's processor; in a Ray pipeline, a name."""

    @property
    def settings(self) -> Mapping[str, Any]:
        """What a job records of it: its `backend`, and its `dtype` and `quantization` where known."""
        return {"backend": type(self).__name__}

    @property
    def fault(self) -> str | None:
        """Why it can answer nothing more, if it knows that without being asked to. Any thread may read it."""
        return None

    def gauges(self) -> Iterable[Gauge]:
        """What a server's metrics show of it. Any thread may read them."""
        return ()

    @property
    @abstractmethod
    def wants_rows(self) -> bool:
        """Whether one more row would help to keep it busy."""

    @abstractmethod
    def add(self, request_id: int, row: Prepared) -> None:
        """Start on a row, without waiting. Any exception but `DeviceError` fails this row alone."""

    @abstractmethod
    def step(self) -> Iterable[tuple[int, Outcome]]:
        """Work or wait for a moment, and give the rows that ended, by id. An exception aborts the job."""

    @property
    def tokens_so_far(self) -> int:
        """How many tokens it has written for the rows that have not ended, as far as it knows."""
        return 0

    def stream(self, request: Prepared) -> AsyncGenerator[Event]:
        """One answer's events, and last its result. A failure is raised, and closing it ends the request."""
        raise OptionError(f"the {self.settings['backend']} back end cannot stream")

    @abstractmethod
    def close(self) -> None:
        """Free what it holds. Unfinished requests are dropped."""


@dataclass(frozen=True)
class BackendSpec:
    """Which back end to use, and with what options. It pickles, so a Ray actor can start one from it."""

    kind: type[Backend]
    options: Mapping[str, Any] = field(repr=False)  # one may be a token or a key
    processor_options: Mapping[str, Any] | None = field(default=None, repr=False)
    """For an actor, which has only the model's name: how to load the processor that the job has."""

    def start(self, model: str | MultiModalProcessor) -> Backend:
        if isinstance(model, str) and self.processor_options is not None:
            model = MultiModalProcessor.from_pretrained(model, **self.processor_options)
        return self.kind(model, self.options)
