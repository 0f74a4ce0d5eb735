"""Lets the requests of an event loop share a vLLM engine, which takes calls from one thread at a time."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from mmproc.errors import DeviceError
from mmproc.interop.vllm.launch import as_our_errors


class Streams:
    """One task steps the engine while it has requests, and hands each output to its own."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "mmproc-vllm")
        self._queues: dict[str, asyncio.Queue[Any]] = {}
        self._stepping: asyncio.Task[None] | None = None

    async def outputs(self, prompt: dict[str, Any], params: Any) -> AsyncGenerator[Any]:
        """A request's `RequestOutput`s. Closing this ends the request."""
        request_id = uuid.uuid4().hex
        self._queues[request_id] = queue = asyncio.Queue[Any]()
        try:
            with as_our_errors():
                await asyncio.wrap_future(
                    self._thread.submit(self._engine.add_request, request_id, prompt, params)
                )
            del prompt  # the engine has its own copy of the tensors
            if self._stepping is None or self._stepping.done():
                self._stepping = asyncio.create_task(self._step_while_busy())
            while not isinstance(output := await queue.get(), DeviceError):
                yield output
                if output.finished:
                    return
            raise output
        finally:
            del self._queues[request_id]
            with suppress(RuntimeError):  # it is closed
                self._thread.submit(self._engine.abort_request, [request_id])

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    async def _step_while_busy(self) -> None:
        try:
            while (outputs := await asyncio.wrap_future(self._thread.submit(self._step))) is not None:
                for output in outputs:
                    if queue := self._queues.get(output.request_id):
                        queue.put_nowait(output)
        except Exception as error:
            for queue in self._queues.values():
                queue.put_nowait(DeviceError(f"vLLM failed: {type(error).__name__}: {error}"))

    def _step(self) -> list[Any] | None:
        """None if the engine is idle, when a step would wait for ever."""
        return self._engine.step() if self._engine.has_unfinished_requests() else None
