"""From a request's body to what the back end takes, within what the operator allows.

A request of text alone is prepared on a thread. One with media has its URLs downloaded, and goes to a worker
process, which plans it and decodes it only if there is room for its pixels. If there is none, it waits as it
came, and goes to a worker again.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any, TypeVar

from mmproc import checks
from mmproc.backends.base import Backend, Gauge, Packer, Prepared
from mmproc.cache import MemoryCache
from mmproc.errors import DecodeError, LimitError, MMProcError, RequestError
from mmproc.media import Source, is_remote, open_source
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.transfer import FailedDownload
from mmproc.processing.kinds import MEDIA_KINDS
from mmproc.processing.messages import media_parts, parse_messages
from mmproc.processing.parts import DocumentPart, MediaPart
from mmproc.protocols.config.room import prompt_limit
from mmproc.protocols.openai.requests import ChatRequest
from mmproc.protocols.openai.responses import Failure
from mmproc.server.body import check_lists, content_parts, parse_json, with_downloads
from mmproc.server.budget import Budget, Share
from mmproc.server.errors import HttpError, as_http_error
from mmproc.server.options import ServerOptions
from mmproc.server.preparing import Needs, Order, RequestPreparer
from mmproc.server.workers import MediaWorkers

T = TypeVar("T")

_PLAIN_KEYS = {
    *("type", "uuid", "url", "detail", "cache_control"),
    *("text", "refusal", "annotations", "logprobs"),  # an earlier answer, as a client sends it back
    *("input_audio", "data", "format"),
    *(key for name in MEDIA_KINDS for key in (name, f"{name}_url")),
}
_TEXT_THREADS = 8
_DOWNLOADS_AT_ONCE = 32
_LARGEST_DOWNLOAD_BYTES = 16 << 20  # a worker fetches a larger file itself, to disk
_GRACE_SECONDS = 2  # for a decoder to notice its own deadline, since its error names the item
_log = logging.getLogger("mmproc")


def hold_source(sources: Budget, share: Share, nbytes: int) -> None:
    """Count a body or a download against the queue, or refuse it."""
    if not sources.fits(share, nbytes):
        message = f"the server holds {sources.used:,} bytes of requests, and has no room (--queue-size)"
        raise HttpError(429, "rate_limit_exceeded", message, {"Retry-After": "1"})
    sources.resize(share, nbytes)


class Intake:
    """Reads requests for one back end, from one event loop. Its workers run until `close`."""

    def __init__(self, backend: Backend, packer: Packer | None, options: ServerOptions) -> None:
        assert backend.context_length is not None
        self.sources = Budget(options.queue_bytes)
        self._pixels = Budget(options.queue_bytes)
        self._processor = backend.processor
        self._options = options
        self._preparer = RequestPreparer(backend.processor, packer)
        self._max_model_len = backend.context_length
        self._threads = ThreadPoolExecutor(_TEXT_THREADS, "mmproc-intake")
        self._downloaders = ThreadPoolExecutor(_DOWNLOADS_AT_ONCE, "mmproc-download")
        self._workers = self._uuid_workers = MediaWorkers(self._preparer, options.workers)
        if options.shared_uuids and isinstance(backend.processor.cache, MemoryCache):
            self._uuid_workers = MediaWorkers(self._preparer, 1)  # a uuid is known only where it was sent

    @property
    def fault(self) -> str | None:
        """Why no request with media can be answered now, if that is so."""
        return self._workers.fault

    def gauges(self) -> Iterator[Gauge]:
        yield Gauge("source_bytes", "Large bodies and downloads that are held.", lambda: self.sources.used)
        yield Gauge("pixel_bytes", "Pixels that are held or being decoded.", lambda: self._pixels.used)

    def close(self) -> None:
        for threads in (self._threads, self._downloaders):
            threads.shutdown(wait=False, cancel_futures=True)
        for workers in {self._workers, self._uuid_workers}:
            workers.close()

    def check_model(self, name: Any) -> None:
        if name != self._options.model_name:
            message = f"there is no model {name!r:.200}; this server has {self._options.model_name!r}"
            raise HttpError(404, "model_not_found", message, param="model")

    async def read(self, body: bytearray, parse: Callable[[Any], T]) -> T:
        """What `parse` makes of a body's JSON. The body is emptied, so that its files are held only once."""

        def work() -> T:
            fields = parse_json(body)
            body.clear()
            if isinstance(fields, dict) and fields.get("model"):
                self.check_model(fields["model"])
            return parse(fields)

        return await self._in_thread(work)

    @asynccontextmanager
    async def prepared(self, request: ChatRequest) -> AsyncIterator[Prepared]:
        """The request, ready for the back end. Its pixels are counted until the block ends.

        Entering may wait for other requests' blocks to end, so never enter one inside another.
        """
        options = self._call_options(request)
        limit = prompt_limit(self._max_model_len, options["overflow"], request.config)
        with self._pixels.share() as pixels:
            yield await self._prepare(request, options | {"max_model_len": limit}, pixels)

    async def count_tokens(self, request: ChatRequest) -> int:
        """A prompt that is too long is counted as it is, unless an overflow policy would fit it."""
        options = self._call_options(request)
        if options["overflow"] != "error":
            limit = prompt_limit(self._max_model_len, options["overflow"], request.config)
            options["max_model_len"] = limit
        return (await self._prepare(request, options, None)).num_tokens

    async def _prepare(self, request: ChatRequest, options: dict[str, Any], pixels: Share | None) -> Prepared:
        """Without a share for its pixels, the request is only counted."""

        def prepare_unless_media() -> Prepared | tuple[list[MediaPart], bool]:
            has_options = _has_media_options(request)
            if parts := self._checked_media(request, has_options):
                return parts, has_options
            return (self._preparer.prepare if pixels else self._preparer.count)(request, options)

        outcome = await self._in_thread(prepare_unless_media)
        if isinstance(outcome, Prepared):
            return outcome
        parts, has_options = outcome
        workers = self._uuid_workers if any(part.uuid for part in parts) else self._workers
        seconds, urls = self._processor.limits.max_decode_seconds + _GRACE_SECONDS, _urls(parts)
        with self.sources.share() as held:
            if downloads := await self._download(urls, held):
                request = replace(request, messages=with_downloads(request.messages, downloads))
            if len(downloads) < len(urls):
                seconds += self._processor.limits.max_download_seconds
            return await self._decode(Order(request, options, has_options), workers, seconds, pixels)

    async def _decode(
        self, order: Order, workers: MediaWorkers[Any], seconds: float, pixels: Share | None
    ) -> Prepared:
        def with_allowance() -> tuple[Order, float]:
            if pixels is None:
                return order, self._options.worker_bytes
            if not pixels.nbytes:  # its plan is not known yet: most fit in this, and so need only one visit
                self._pixels.resize(
                    pixels, min(self._pixels.free, self._pixels.capacity // (4 * workers.count))
                )
            # A worker has the pixels twice while it sends them.
            return order._replace(allowance=pixels.nbytes), self._options.worker_bytes + 2 * pixels.nbytes

        while isinstance(reply := await workers.run(with_allowance, seconds), Needs):
            assert pixels is not None
            await self._pixels.wait_for(pixels, reply.nbytes)
        if isinstance(reply, Failure):
            raise self._error(reply)
        if isinstance(reply, MMProcError):
            raise reply
        assert isinstance(reply, Prepared)
        if pixels is not None:
            self._pixels.resize(pixels, reply.nbytes)
        return reply

    def _error(self, failure: Failure) -> Exception:
        if failure.code == "timeout":
            seconds = self._processor.limits.max_decode_seconds
            return LimitError(f"reading the media took over {seconds:g} s (Limits.max_decode_seconds)")
        if failure.code == "out_of_memory":
            most = self._options.worker_bytes
            return LimitError(f"reading the media took over {most:,} bytes of memory (--worker-memory)")
        _log.error("a worker failed on a request: %s", failure.message)
        if failure.code == "worker_crashed":
            return DecodeError("the media crashed their decoder")
        return HttpError(500, "internal_error", "the server failed; its log has the cause")

    async def _download(self, urls: Mapping[str, bool], held: Share) -> dict[str, Source | FailedDownload]:
        """Fetch the small files here, so that a slow host holds a thread and not a worker."""
        limits, policy = self._processor.limits, self._processor.media_policy
        limits = replace(limits, max_download_bytes=min(limits.max_download_bytes, _LARGEST_DOWNLOAD_BYTES))
        downloads: dict[str, Source | FailedDownload] = {}
        turns = asyncio.Semaphore(_DOWNLOADS_AT_ONCE // 4)  # so that one request cannot take every thread

        async def fetch(url: str) -> None:
            async with turns:
                if any(isinstance(each, FailedDownload) for each in downloads.values()):
                    return
                try:
                    downloads[url] = source = await asyncio.get_running_loop().run_in_executor(
                        self._downloaders, open_source, url, policy, limits
                    )
                except LimitError:  # the worker holds it to the server's own limits
                    return
                except MMProcError as error:  # the worker raises it, and says which part it is
                    downloads[url] = FailedDownload(error)
                    return
                assert isinstance(source, Encoded)
                hold_source(self.sources, held, held.nbytes + source.size)

        tasks = [asyncio.ensure_future(fetch(url)) for url, is_replaceable in urls.items() if is_replaceable]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return downloads

    async def _in_thread(self, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        except Exception as error:
            raise as_http_error(error) from None

    def _checked_media(self, request: ChatRequest, has_options: bool) -> list[MediaPart]:
        """Refuse what this server does not allow, and give the request's media parts."""
        if request.messages is None:
            raise RequestError("a request needs 'messages'")
        check_lists(request.config)
        parts = media_parts(parse_messages(request.messages, self._processor.limits))
        for part in parts:
            if part.uuid is not None and not self._options.shared_uuids:
                raise RequestError(
                    f"{part.where}: this server takes no uuid, since any client could then use or replace "
                    "another's media; leave it out, or start the server with --shared-uuids"
                )
        if has_options and not self._processor.is_native:
            raise RequestError(  # nothing could bound their cost before transformers had paid it
                "transformers preprocesses this model, so a request cannot bring media options; "
                "start the server with --mm-processor-kwargs"
            )
        return parts

    def _call_options(self, request: ChatRequest) -> dict[str, Any]:
        """The keywords for the processor's call: the request's own, over the server's."""
        own = request.processor_options
        variables = checks.mapping("chat_template_kwargs", own.get("chat_template_kwargs"))
        if "chat_template" in own or "chat_template" in variables:  # it is a program, and may never end
            raise RequestError(
                "a request cannot bring a chat_template; start the server with --chat-template"
            )
        variables = {**self._options.chat_template_kwargs, **variables}
        return {"overflow": self._options.overflow, **own, "chat_template_kwargs": variables}


def _urls(parts: Sequence[MediaPart]) -> dict[str, bool]:
    """The parts' URLs, and whether its content can stand for each: not if only its name says what it is."""
    return {
        source: not (isinstance(part, DocumentPart) and part.is_named_as_video)
        for part in parts
        for source in (part.source if isinstance(part.source, list | tuple) else [part.source])
        if isinstance(source, str) and is_remote(source)
    }


def _has_media_options(request: ChatRequest) -> bool:
    parts = [part for part in content_parts(request.messages) if isinstance(part, Mapping)]
    parts += [value for part in parts for value in part.values() if isinstance(value, Mapping)]
    has_own = any(part.keys() - _PLAIN_KEYS for part in parts)
    return has_own or bool(request.processor_options.get("mm_processor_kwargs"))
