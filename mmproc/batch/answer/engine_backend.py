"""Answers rows with mmproc's own engine."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from mmproc.batch.answer.answering import Backend, Outcome
from mmproc.batch.prepare.preparing import Prepared
from mmproc.errors import DeviceError
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.openai.responses import Failure, chat_completion


class EngineBackend(Backend):
    """An `Engine` in this process. Its options are those of `Engine.from_pretrained`."""

    def __init__(self, model: str | MultiModalProcessor, options: Mapping[str, Any]) -> None:
        from mmproc.generation.engine import Engine  # imports torch

        self._engine = Engine.from_pretrained(model, **options)
        self._model_name = self._engine.processor.checkpoint.name
        info = self._engine.info
        self.context_length = info.max_model_len
        self._settings = {
            "backend": info.backend,
            "dtype": info.dtype,
            "quantization": options.get("quantization"),
        }

    @property
    def settings(self) -> Mapping[str, Any]:
        return self._settings

    @property
    def wants_rows(self) -> bool:
        return self._engine.wants_requests

    def add(self, request_id: int, row: Prepared) -> None:
        assert row.inputs is not None
        self._engine.add_request(row.inputs, row.config, request_id=request_id)

    def step(self) -> Iterator[tuple[int, Outcome]]:
        for output in self._engine.step():
            if output.result is None:
                continue
            assert isinstance(output.request_id, int)
            if isinstance(output.result.error, DeviceError):  # no fault of this row
                raise output.result.error
            if output.result.error:
                yield output.request_id, Failure.of(output.result.error)
            else:
                yield output.request_id, chat_completion(output.result, self._model_name)

    def close(self) -> None:
        del self._engine
