"""From a checked request to what the back end takes. Workers import this, so it imports no web framework."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from mmproc.backends.base import Packer, Prepared
from mmproc.errors import LimitError, MMProcError, OptionWarning
from mmproc.processing.request import Plan
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.openai.requests import ChatRequest
from mmproc.readouts.retrieval import Embedder, EmbedOptions, Reranker, RerankOptions

# Without a family, planning is decoding, so a request is taken to be one 1080p picture in float32.
_UNPLANNED_BYTES = 1920 * 1080 * 3 * 4


@dataclass(frozen=True, kw_only=True)
class ReadoutRequest(ChatRequest):
    """One input of a request for vectors or reranking."""

    task: EmbedOptions | RerankOptions


class Order(NamedTuple):
    """What is asked of a `RequestPreparer`."""

    request: ChatRequest
    call_options: Mapping[str, Any]
    has_media_options: bool = False
    allowance: int | None = None
    """The bytes that its result may hold. None asks only for its count of tokens."""


class Needs(NamedTuple):
    """The plan is past the order's allowance, so nothing was decoded."""

    nbytes: int


@dataclass(frozen=True)
class RequestPreparer:
    """A server's processor and its back end's packer. It pickles, and each worker gets a copy."""

    processor: MultiModalProcessor
    packer: Packer | None

    def __call__(self, order: Order) -> Prepared | Needs | MMProcError:
        """A worker's task. A refusal is returned, so that it reaches the server with its class."""
        request, options = order.request, order.call_options
        try:
            with warnings.catch_warnings(action="ignore", category=OptionWarning):
                if order.allowance is None:
                    return self.count(request, options)
                nbytes = self._planned_bytes(order)
                return Needs(nbytes) if nbytes > order.allowance else self.prepare(request, options)
        except MMProcError as error:
            return error

    def count(self, request: ChatRequest, options: Mapping[str, Any]) -> Prepared:
        return Prepared(self.processor.count_tokens(request.messages, **options), request.config)

    def prepare(self, request: ChatRequest, options: Mapping[str, Any]) -> Prepared:
        if isinstance(request, ReadoutRequest):
            inputs, readout = self._reader(request).prepare(request.messages, **options)
            return Prepared(len(inputs), request.config, inputs, readout=readout)
        if self.packer is not None:
            return self.packer(request, request.config, options)
        inputs = self.processor(request.messages, return_text_layers=True, **options)
        return Prepared(len(inputs), request.config, inputs)

    def _reader(self, request: ReadoutRequest) -> Embedder | Reranker:
        if isinstance(request.task, EmbedOptions):
            return Embedder(self.processor, request.task)
        return Reranker(self.processor, request.task)

    def _planned_bytes(self, order: Order) -> int:
        if not self.processor.is_native:
            return _UNPLANNED_BYTES
        request, options = order.request, order.call_options
        if isinstance(request, ReadoutRequest):
            options = self._reader(request).call_options(options)
        plan = self.processor.plan(request.messages, **options)
        if order.has_media_options:  # without any, an odd shape may pass the usual size
            self._check_item_sizes(plan)
        return plan.nbytes

    def _check_item_sizes(self, plan: Plan) -> None:
        """A request's media options may make an item smaller than the server's own would, and not larger."""
        for item in plan.items:
            most = self.processor.max_item_tokens(item.modality)
            if most is not None and item.num_tokens > most:
                raise LimitError(
                    f"the request's options give one {item.modality} {item.num_tokens:,} tokens, and this "
                    f"server allows {most:,} (--mm-processor-kwargs)"
                )
