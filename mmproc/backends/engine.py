"""Answers with mmproc's own engine: the paged one, or transformers for a model that it cannot run."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Hashable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from mmproc.backends.base import Backend, Gauge, Outcome, Prepared
from mmproc.errors import DeviceError
from mmproc.generation.events import Event
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.openai.readouts import job_body
from mmproc.protocols.openai.responses import Failure, chat_completion
from mmproc.protocols.readouts import ReadoutResult


class EngineBackend(Backend):
    """An `Engine` in this process. Its options are those of `Engine.from_pretrained`."""

    gives_readouts = True

    def __init__(self, model: str | MultiModalProcessor, options: Mapping[str, Any]) -> None:
        from mmproc.generation.engine import Engine  # imports torch

        self._engine = Engine.from_pretrained(model, **options)
        self.processor = self._engine.processor
        self._tokens_by_row: dict[Hashable, int] = {}
        info = self._engine.info
        self.context_length = info.max_model_len
        self.is_on_cpu = info.device == "cpu"
        self._settings = {
            "backend": info.backend,
            "dtype": info.dtype,
            "quantization": options.get("quantization"),
        }

    @property
    def settings(self) -> Mapping[str, Any]:
        return self._settings

    def gauges(self) -> Iterator[Gauge]:
        engine = self._engine

        def pages_in_use() -> int:
            info = engine.info
            return info.num_pages - info.free_pages - info.cached_pages

        yield Gauge("kv_pages", "Pages in the KV pool.", lambda: engine.info.num_pages)
        yield Gauge("kv_pages_in_use", "Pages that requests hold.", pages_in_use)
        yield Gauge("preemptions", "Times that a request gave up its pages.", lambda: engine.info.preemptions)

    @property
    def wants_rows(self) -> bool:
        return self._engine.wants_requests

    @property
    def tokens_so_far(self) -> int:
        return sum(self._tokens_by_row.values())

    def add(self, request_id: int, row: Prepared) -> None:
        assert row.inputs is not None
        if row.readout is None:
            self._engine.add_request(row.inputs, row.config, request_id=request_id)
        else:
            self._engine.add_reading(row.inputs, row.readout, request_id)

    def step(self) -> Iterator[tuple[int, Outcome]]:
        for output in self._engine.step():
            if output.result is None:
                self._tokens_by_row[output.request_id] = output.num_tokens
                continue
            self._tokens_by_row.pop(output.request_id, None)
            assert isinstance(output.request_id, int)
            if isinstance(output.result.error, DeviceError):  # no fault of this row
                raise output.result.error
            if output.result.error:
                yield output.request_id, Failure.of(output.result.error)
            elif isinstance(output.result, ReadoutResult):
                yield output.request_id, job_body(output.result, self.processor.checkpoint.name)
            else:
                yield output.request_id, chat_completion(output.result, self.processor.checkpoint.name)

    def stream(self, request: Prepared) -> AsyncGenerator[Event]:
        assert request.inputs is not None
        if request.readout is not None:
            return self._engine.astream_reading(request.inputs, request.readout)
        return self._engine.astream(request.inputs, request.config)

    def close(self) -> None:
        with suppress(RuntimeError):  # a device that has failed fails again, and would hide the first error
            self._engine.close()
        del self._engine
