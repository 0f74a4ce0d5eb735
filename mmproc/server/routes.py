"""The server's routes."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import Executor
from contextlib import aclosing
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from mmproc.backends.base import Backend
from mmproc.errors import DeviceError
from mmproc.generation.events import Event
from mmproc.protocols.openai.responses import chat_completion
from mmproc.protocols.results import GenerationResult
from mmproc.server.chunks import ChunkWriter
from mmproc.server.errors import HttpError, as_http_error, json_response
from mmproc.server.gate import Gate
from mmproc.server.intake import Intake, PreparedChat
from mmproc.server.metrics import Metrics
from mmproc.server.options import ServerOptions

T = TypeVar("T")


def create_app(backend: Backend, options: ServerOptions, threads: Executor) -> FastAPI:
    """The ASGI application. `threads` parse and preprocess the requests."""
    metrics = Metrics(backend)
    routes = _Routes(backend, options, threads, metrics)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, options=options, metrics=metrics)
    if options.access.origins:  # outside the gate: a preflight has no key, and a page must see refusals too
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    app.add_exception_handler(HTTPException, _unknown_route)
    app.add_route("/v1/chat/completions", routes.chat_completions, ["POST"])
    app.add_route("/v1/count_tokens", routes.count_tokens, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{name:path}", routes.model, ["GET"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    return app


class _Routes:
    def __init__(self, backend: Backend, options: ServerOptions, threads: Executor, metrics: Metrics) -> None:
        assert backend.context_length is not None
        self._backend = backend
        self._name = options.model_name
        self._threads = threads
        self._metrics = metrics
        self._intake = Intake(backend.processor, backend.context_length, options)
        self._device_fault: str | None = None
        self._card = {
            "id": options.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "mmproc",
            "max_model_len": backend.context_length,
        }

    async def chat_completions(self, request: Request) -> Response:
        started = time.monotonic()
        chat = await self._in_thread(self._intake.prepare, request)
        events = self._events(chat, started)
        as_function_call = chat.prepared.as_function_call
        if chat.stream:
            writer = ChunkWriter(self._name, as_function_call, chat.include_usage)
            return _EventStream(events, writer, chat.prepared.config.num_return_sequences or 1)
        async with aclosing(events):
            (result,) = [event async for event in events if isinstance(event, GenerationResult)]
        return json_response(chat_completion(result, self._name, as_function_call))

    async def count_tokens(self, request: Request) -> Response:
        count = await self._in_thread(self._intake.count_tokens, request)
        return json_response({"prompt_tokens": count, "max_model_len": self._card["max_model_len"]})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._intake.check_model(request.path_params["name"])
        return json_response(self._card)

    async def health(self, request: Request) -> Response:
        if self._device_fault:
            return HttpError(503, "generation_failed", self._device_fault).response()
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _in_thread(self, read: Callable[[bytearray], T], request: Request) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, read, request.state.body)
        except Exception as error:
            raise as_http_error(error) from None

    async def _events(self, chat: PreparedChat, started: float) -> AsyncGenerator[Event]:
        """The back end's events, counted. Any failure is an `HttpError`."""
        is_first = True
        try:
            async with aclosing(self._backend.stream(chat.prepared)) as events:
                async for event in events:
                    if is_first:
                        self._metrics.first_event.observe(time.monotonic() - started)
                        is_first = False
                    if isinstance(event, GenerationResult):
                        self._metrics.duration.observe(time.monotonic() - started)
                        self._metrics.count(event.usage)
                    yield event
        except Exception as error:
            if isinstance(error, DeviceError):
                self._device_fault = str(error)
            raise as_http_error(error) from None


class _EventStream(Response):
    """Server-sent events. The status waits for the first, so that a refusal still gets its own."""

    def __init__(self, events: AsyncGenerator[Event], writer: ChunkWriter, num_choices: int) -> None:
        self._events = events
        self._writer = writer
        self._num_choices = num_choices

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events) as events:
            first = await anext(events)
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await _send_data(send, self._writer.opening(self._num_choices) + self._writer.chunks(first))
            try:
                async for event in events:
                    await _send_data(send, self._writer.chunks(event))
            except HttpError as error:
                await _send_data(send, [error.body])
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})


async def _send_data(send: Send, objects: list[Any]) -> None:
    body = "".join(f"data: {json.dumps(each)}\n\n" for each in objects).encode()
    await send({"type": "http.response.body", "body": body, "more_body": True})


async def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.url.path}: {error.detail}"
    return HttpError(error.status_code, "unknown_url", message, error.headers).response()
