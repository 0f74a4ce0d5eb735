"""What stands between a client and the routes: who may ask, the bounds, and a client that goes."""

from __future__ import annotations

import asyncio

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmproc.server.budget import Budget, Share
from mmproc.server.errors import HttpError
from mmproc.server.intake import hold_source
from mmproc.server.metrics import Metrics
from mmproc.server.options import ServerOptions

_OPEN_PATHS = ("/health", "/metrics")
_SMALL_BODY_BYTES = 256 << 10  # these are not counted, so that a queue full of media still takes text
_BODY_SECONDS = 120  # or a client that stalls would keep its place for ever
READING_SECONDS = 30
"""How long a client may leave its response unread, once the buffers between are full."""


class Gate:
    """ASGI middleware. A route finds the body of a POST in `request.state.body`."""

    def __init__(self, app: ASGIApp, options: ServerOptions, metrics: Metrics, sources: Budget) -> None:
        self._sources = sources
        self._app = app
        self._options = options
        self._metrics = metrics
        self._num_admitted = 0
        metrics.in_flight.set_function(lambda: self._num_admitted)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._metrics.responses.labels(message["status"]).inc()
            try:
                async with asyncio.timeout(READING_SECONDS):
                    await send(message)
            except TimeoutError:
                raise ClientDisconnect from None

        try:
            self._check_site(Headers(scope=scope))
            if scope["path"] in _OPEN_PATHS:
                await self._app(scope, receive, send)
                return
            self._check_key(Headers(scope=scope))
            if scope["method"] == "POST":
                await self._admit(Request(scope, receive), send_and_count)
            else:
                await self._app(scope, receive, send_and_count)
        except HttpError as error:
            await error.response()(scope, receive, send_and_count)
        except ClientDisconnect:
            self._metrics.disconnects.inc()

    def _check_site(self, headers: Headers) -> None:
        """Browsers always send a `Host`, and an `Origin` with every POST."""
        host, origin = headers.get("host", "localhost"), headers.get("origin")
        if not self._options.access.allows_host(host):
            message = f"this server has no key, and does not answer to the name {host!r:.200} (--allow-host)"
            raise HttpError(403, "host_forbidden", message)
        if origin is not None and not self._options.access.allows_origin(origin, host):
            message = f"this server has no key, and does not answer pages of {origin!r:.200} (--allow-origin)"
            raise HttpError(403, "origin_forbidden", message)

    def _check_key(self, headers: Headers) -> None:
        if not self._options.access.allows_key(headers.get("authorization", "")):
            message = "the API key is missing or wrong; send 'Authorization: Bearer KEY'"
            raise HttpError(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})

    async def _admit(self, request: Request, send: Send) -> None:
        """A request has its place from before its body is read until its response ends."""
        if self._num_admitted >= self._options.max_requests:
            message = f"the server has {self._num_admitted} requests, which is its limit (--max-requests)"
            raise HttpError(429, "rate_limit_exceeded", message, {"Retry-After": "1"})
        self._num_admitted += 1
        try:
            with self._sources.share() as share:
                request.state.body = await self._read_body(request, share)
                await self._respond_while_connected(request, send)
        finally:
            self._num_admitted -= 1

    async def _read_body(self, request: Request, share: Share) -> bytearray:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    self._check_size(len(body))
                    if len(body) > _SMALL_BODY_BYTES:
                        hold_source(self._sources, share, len(body))
        except TimeoutError:
            raise HttpError(408, "timeout", f"the body took over {_BODY_SECONDS} s to arrive") from None
        return body

    def _check_size(self, size: int) -> None:
        if size > self._options.max_body_bytes:
            message = f"the body is over {self._options.max_body_bytes:,} bytes (--max-body-bytes)"
            raise HttpError(413, "limit_exceeded", message)

    async def _respond_while_connected(self, request: Request, send: Send) -> None:
        """Once the body is read, the only message that can come is the end of the connection."""
        responding = asyncio.ensure_future(self._app(request.scope, request.receive, send))
        leaving = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([responding, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            responding.cancel()
        await asyncio.wait([responding])
        if responding.cancelled():
            raise ClientDisconnect
        responding.result()
