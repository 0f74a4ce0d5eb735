"""The server's routes."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from mmproc import checks
from mmproc.backends.base import Backend
from mmproc.errors import DeviceError, MMProcError
from mmproc.generation.events import Event
from mmproc.protocols.openai.requests import ChatRequest, non_null_fields, parse_chat_request
from mmproc.protocols.openai.responses import chat_completion
from mmproc.protocols.openai.responses_api import parse_responses_request
from mmproc.protocols.results import GenerationResult
from mmproc.server.chunks import ChunkWriter
from mmproc.server.errors import HttpError, as_http_error, json_response
from mmproc.server.gate import Gate
from mmproc.server.intake import Intake
from mmproc.server.metrics import Metrics
from mmproc.server.options import ServerOptions
from mmproc.server.response_events import ResponseWriter
from mmproc.server.retrieval import RetrievalRoutes

_STALLED_SECONDS = 600  # more than a CPU takes to read a long prompt


def create_app(backend: Backend, intake: Intake, options: ServerOptions) -> FastAPI:
    """The ASGI application."""
    metrics = Metrics([*backend.gauges(), *intake.gauges()])
    routes = _Routes(backend, intake, options, metrics)
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.add_middleware(Gate, options=options, metrics=metrics, sources=intake.sources)
    if options.access.origins:  # outside the gate: a preflight has no key, and a page must see refusals too
        app.add_middleware(
            CORSMiddleware,
            allow_origins=options.access.origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After"],
        )
    app.add_exception_handler(HTTPException, _unknown_route)
    app.add_exception_handler(MMProcError, _refusal)
    app.add_route("/v1/chat/completions", routes.chat_completions, ["POST"])
    app.add_route("/v1/responses", routes.responses, ["POST"])
    app.add_route("/v1/embeddings", routes.retrieval.embeddings, ["POST"])
    app.add_route("/v1/rerank", routes.retrieval.rerank, ["POST"])
    app.add_route("/v1/count_tokens", routes.count_tokens, ["POST"])
    app.add_route("/v1/models", routes.models, ["GET"])
    app.add_route("/v1/models/{name:path}", routes.model, ["GET"])
    app.add_route("/health", routes.health, ["GET"])
    app.add_route("/metrics", routes.metrics, ["GET"])
    return app


class _Routes:
    def __init__(self, backend: Backend, intake: Intake, options: ServerOptions, metrics: Metrics) -> None:
        self._backend = backend
        self._name = options.model_name
        self._metrics = metrics
        self._intake = intake
        self.retrieval = RetrievalRoutes(backend, intake, self._name, self._events)
        self._device_fault: str | None = None
        self._num_answering = 0
        self._last_progress = 0.0
        self._card = {
            "id": options.model_name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "mmproc",
            "max_model_len": backend.context_length,
        }

    async def chat_completions(self, request: Request) -> Response:
        started = time.monotonic()
        chat, writer = await self._intake.read(request.state.body, self._parse_chat)
        if writer:
            return _EventStream(self._events(chat, started), writer)
        async with aclosing(self._events(chat, started)) as events:
            (result,) = [event async for event in events if isinstance(event, GenerationResult)]
        return json_response(chat_completion(result, self._name, chat.as_function_call))

    async def responses(self, request: Request) -> Response:
        started = time.monotonic()
        chat, writer, is_streamed = await self._intake.read(request.state.body, self._parse_responses)
        if is_streamed:
            return _EventStream(self._events(chat, started), writer)
        async with aclosing(self._events(chat, started)) as events:
            async for event in events:
                writer.write(event)
        return json_response(writer.response)

    async def count_tokens(self, request: Request) -> Response:
        chat, _ = await self._intake.read(request.state.body, self._parse_chat)
        count = await self._intake.count_tokens(chat)
        return json_response({"prompt_tokens": count, "max_model_len": self._card["max_model_len"]})

    async def models(self, request: Request) -> Response:
        return json_response({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._intake.check_model(request.path_params["name"])
        return json_response(self._card)

    async def health(self, request: Request) -> Response:
        if self._device_fault:
            return HttpError(503, "generation_failed", self._device_fault).response()
        if fault := self._backend.fault or self._intake.fault or self._stall():
            return HttpError(503, "unavailable", fault).response()
        return json_response({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _stall(self) -> str | None:
        if self._num_answering and time.monotonic() - self._last_progress > _STALLED_SECONDS:
            return f"the model has given no request anything for {_STALLED_SECONDS} s"
        return None

    def _parse_chat(self, body: Any) -> tuple[ChatRequest, ChunkWriter | None]:
        """The request, and a writer if it asks for a stream."""
        chat = parse_chat_request(body, callers_fields=["stream"])
        fields = non_null_fields(body, "a request")
        options = non_null_fields(checks.mapping("stream_options", fields.get("stream_options")), "options")
        include_usage = checks.flag("include_usage", options.get("include_usage", False))
        is_streamed = checks.flag("stream", fields.get("stream", False))
        return chat, ChunkWriter(self._name, chat, include_usage) if is_streamed else None

    def _parse_responses(self, body: Any) -> tuple[ChatRequest, ResponseWriter, bool]:
        chat, fields = parse_responses_request(body), non_null_fields(body, "a request")
        return chat, ResponseWriter(self._name, fields), checks.flag("stream", fields.get("stream", False))

    async def _events(self, chat: ChatRequest, started: float) -> AsyncGenerator[Event]:
        """The answer's events, counted. Any failure is an `HttpError`."""
        is_first = True
        try:
            async with self._intake.prepared(chat) as prepared:
                with self._answering():
                    async with aclosing(self._backend.stream(prepared)) as events:
                        async for event in events:
                            self._count(event, started, is_first)
                            is_first = False
                            yield event
        except Exception as error:
            if isinstance(error, DeviceError):
                self._device_fault = str(error)
            raise as_http_error(error) from None

    @contextmanager
    def _answering(self) -> Iterator[None]:
        if not self._num_answering:
            self._last_progress = time.monotonic()
        self._num_answering += 1
        try:
            yield
        finally:
            self._num_answering -= 1

    def _count(self, event: Event, started: float, is_first: bool) -> None:
        self._last_progress = now = time.monotonic()
        if is_first:
            self._metrics.first_event.observe(now - started)
        if isinstance(event, GenerationResult):
            self._metrics.duration.observe(now - started)
            self._metrics.count(event.usage)


class _StreamWriter(Protocol):
    """Gives the text of one request's server-sent events. A result or a failure ends the stream."""

    def opening(self) -> str: ...
    def write(self, event: Event) -> str: ...
    def failure(self, body: dict[str, Any]) -> str: ...


class _EventStream(Response):
    """Server-sent events. The status waits for the first, so that a refusal still gets its own."""

    def __init__(self, events: AsyncGenerator[Event], writer: _StreamWriter) -> None:
        self._events = events
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_text(text: str) -> None:
            await send({"type": "http.response.body", "body": text.encode(), "more_body": True})

        async with aclosing(self._events) as events:
            first = await anext(events)
            headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            await send_text(self._writer.opening() + self._writer.write(first))
            try:
                async for event in events:
                    await send_text(self._writer.write(event))
            except HttpError as error:
                await send_text(self._writer.failure(error.body))
        await send({"type": "http.response.body", "body": b""})


async def _refusal(request: Request, error: Exception) -> Response:
    return as_http_error(error).response()


async def _unknown_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    message = f"{request.method} {request.url.path}: {error.detail}"
    return HttpError(error.status_code, "unknown_url", message, error.headers).response()
