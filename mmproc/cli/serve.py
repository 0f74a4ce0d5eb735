"""`mmproc serve`: an OpenAI-compatible endpoint."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mmproc.cli import flags
from mmproc.cli.cache import parse_size
from mmproc.cli.commands import flag_group
from mmproc.cli.flags import EngineFlags, ProcessorFlags, quiet_loading
from mmproc.cores import available_cores
from mmproc.errors import OptionError

if TYPE_CHECKING:
    from mmproc.backends.base import Backend, Packer
    from mmproc.media import MediaPolicy
    from mmproc.server.options import Access, ServerOptions

app = typer.Typer()

_ACCESS = "Who may ask"
_MEDIA = "What requests may read"
_WORKERS_CACHE_BYTES = 128 << 20  # each has its own: twenty 1080p pictures


@dataclass(frozen=True)
class _AccessFlags:
    """With none of these, only programs on this machine may ask, and no web page."""

    api_key: Annotated[
        str | None,
        typer.Option(
            metavar="KEY", envvar="MMPROC_API_KEY", help="What clients must send.", rich_help_panel=_ACCESS
        ),
    ] = None
    no_api_key: Annotated[
        bool,
        typer.Option("--no-api-key", help="Listen beyond loopback with no key.", rich_help_panel=_ACCESS),
    ] = False
    allow_origin: Annotated[
        list[str] | None, flags.option(_ACCESS, "URL", "Web pages of this origin. Repeat for more.")
    ] = None
    allow_host: Annotated[
        list[str] | None,
        flags.option(_ACCESS, "NAME", "A name that clients call a server with no key by. Repeat for more."),
    ] = None

    def rules(self, host: str) -> Access:
        from mmproc.server.options import Access

        own_name = [host] if re.fullmatch(r"[\w.-]+", host) else []  # an IPv6 address needs no mention
        return Access(
            self.api_key, self.no_api_key, self.allow_origin or (), [*own_name, *(self.allow_host or ())]
        )


@dataclass(frozen=True)
class _MediaFlags:
    """With none of these, a request may bring data URLs and name public hosts."""

    allow_dir: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FOLDER",
            help="Local files under this folder. Repeat for more.",
            exists=True,
            file_okay=False,
            rich_help_panel=_MEDIA,
        ),
    ] = None
    allow_private_addresses: Annotated[
        bool,
        typer.Option(
            "--allow-private-addresses",
            help="URLs that lead to private, loopback and link-local addresses.",
            rich_help_panel=_MEDIA,
        ),
    ] = False
    only_host: Annotated[
        list[str] | None, flags.option(_MEDIA, "HOST", "URLs of this host and no other. Repeat for more.")
    ] = None
    allow_bucket: Annotated[
        list[str] | None, flags.option(_MEDIA, "URL", "Objects under s3://bucket/folder. Repeat for more.")
    ] = None

    def policy(self) -> MediaPolicy:
        from mmproc.media import MediaPolicy

        return MediaPolicy(
            allow_files=bool(self.allow_dir),
            allowed_dirs=self.allow_dir or None,
            allow_private_addresses=self.allow_private_addresses,
            allowed_hosts=self.only_host or None,
            allowed_buckets=self.allow_bucket or (),
        )


@app.command()
@flag_group("access", _AccessFlags)
@flag_group("media", _MediaFlags)
@flag_group("processor", ProcessorFlags)
@flag_group("engine", EngineFlags)
def serve(
    model: flags.Model,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8000,
    served_model_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="What requests call the model.", show_default="--model")
    ] = None,
    backend: Annotated[str, typer.Option(metavar="NAME", help="The engine: mmproc or vllm.")] = "mmproc",
    max_body_bytes: Annotated[int, typer.Option(metavar="N", help="A larger request gets 413.")] = 64 << 20,
    max_requests: Annotated[
        int, typer.Option(metavar="N", help="Waiting and running together. One more gets 429.")
    ] = 256,
    queue_size: Annotated[
        str, typer.Option(metavar="SIZE", help="For the requests' files, and as much again for their pixels.")
    ] = "512MiB",
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Processes that read media.", show_default="half the cores, 2 to 8"),
    ] = None,
    worker_memory: Annotated[
        str, typer.Option(metavar="SIZE", help="What decoding one request may take, beside its pixels.")
    ] = "1GiB",
    drain_seconds: Annotated[
        int, typer.Option(metavar="S", help="How long requests may go on after SIGTERM.")
    ] = 120,
    shared_uuids: Annotated[
        bool, typer.Option("--shared-uuids", help="Take uuids. Every client can use and replace any of them.")
    ] = False,
    *,
    access: _AccessFlags,
    media: _MediaFlags,
    processor: ProcessorFlags,
    engine: EngineFlags,
) -> None:
    """Serve a model through OpenAI's Chat Completions and Responses APIs. --dtype is auto unless given."""
    from mmproc.server import process
    from mmproc.server.options import ServerOptions

    prompt = processor.prompt_options()
    options = ServerOptions(
        model_name=served_model_name or model,
        access=access.rules(host),
        shared_uuids=shared_uuids,
        max_body_bytes=max_body_bytes,
        max_requests=max_requests,
        drain_seconds=drain_seconds,
        overflow=prompt["overflow"] or "error",
        chat_template_kwargs=prompt["chat_template_kwargs"] or {},
        workers=min(max(2, available_cores() // 2), 8) if workers is None else workers,
        queue_bytes=parse_size("--queue-size", queue_size),
        worker_bytes=parse_size("--worker-memory", worker_memory),
    )
    loading = _processor_options(processor, media, options)

    def load() -> tuple[Backend, Packer | None]:
        from mmproc.backends import backend_spec
        from mmproc.processor import MultiModalProcessor
        from mmproc.protocols.config.generation_config import GenerationConfig

        spec = backend_spec(backend, _engine_options(engine, processor))
        loaded = MultiModalProcessor.from_pretrained(model, **loading)
        # A variable that the template does not know would fail every request.
        loaded.count_tokens(
            flags.conversation("Hi", None, None), chat_template_kwargs=options.chat_template_kwargs
        )

        quiet_loading()
        packer = spec.kind.packer(loaded, spec.options, GenerationConfig(), loading)
        return spec.start(loaded), packer

    process.serve(load, host, port, options)


def _processor_options(
    processor: ProcessorFlags, media: _MediaFlags, server: ServerOptions
) -> dict[str, Any]:
    from mmproc.cache import MemoryCache
    from mmproc.server.options import server_limits

    options = processor.loading_options()
    if "media_policy" in options:  # its own defaults allow everything
        raise OptionError("a server's media_policy is set by --allow-dir and the flags beside it")
    options.setdefault("num_threads", max(1, available_cores() // server.workers))
    if not server.shared_uuids:  # whose pictures need the room of the usual cache
        options.setdefault("cache", MemoryCache(_WORKERS_CACHE_BYTES))
    return options | {"media_policy": media.policy(), "limits": server_limits(options.get("limits"))}


def _engine_options(engine: EngineFlags, processor: ProcessorFlags) -> dict[str, Any]:
    named = {"device": engine.device, "dtype": engine.dtype, "max_model_len": processor.max_model_len}
    given = {name: value for name, value in named.items() if value is not None}
    return {"dtype": "auto", **engine.other_options(), **given}
