"""Flags that several commands share, and those that set up a processor and an engine."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from mmproc import checks
from mmproc.errors import OptionError, located

_PROCESSOR = "Processor"


def _export_pdf_password(password: str | None) -> None:
    """Workers inherit it from the environment. The command itself gets None, so nothing can store it."""
    if password is not None:
        from mmproc.media.decode_options import PDF_PASSWORD

        os.environ[PDF_PASSWORD] = password


Model = Annotated[str, typer.Option("--model", "-m", help="Hub id or checkpoint folder.")]
Images = Annotated[
    list[str] | None, typer.Option("--image", metavar="FILE", help="Image path or URL. Repeat for more.")
]
Videos = Annotated[
    list[str] | None, typer.Option("--video", metavar="FILE", help="Video path or URL. Repeat for more.")
]
Sounds = Annotated[
    list[str] | None, typer.Option("--audio", metavar="FILE", help="Audio path or URL. Repeat for more.")
]
Documents = Annotated[
    list[str] | None,
    typer.Option(
        "--document", metavar="FILE", help="PDF or multi-page TIFF, as a path or URL. Repeat for more."
    ),
]
Pages = Annotated[
    str | None,
    typer.Option("--pages", metavar="1-3,7", help="The pages of each document, from 1.", show_default="all"),
]
Dpi = Annotated[
    float | None, typer.Option("--dpi", metavar="N", help="Resolution to draw a PDF at.", show_default="200")
]
PdfPassword = Annotated[
    str | None,
    typer.Option(
        "--pdf-password",
        metavar="TEXT",
        help="Opens encrypted PDFs. MMPROC_PDF_PASSWORD does too, and other users cannot see it in `ps`.",
        callback=_export_pdf_password,
        rich_help_panel=_PROCESSOR,
    ),
]
System = Annotated[str | None, typer.Option("--system", help="System message.")]
MmProcessorKwargs = Annotated[
    str | None,
    typer.Option(
        "--mm-processor-kwargs",
        metavar="JSON",
        help='Media options, such as {"max_pixels": 1003520, "fps": 1}.',
        rich_help_panel=_PROCESSOR,
    ),
]
LimitMmPerPrompt = Annotated[
    str | None,
    typer.Option(
        "--limit-mm-per-prompt",
        metavar="JSON",
        help='Most items in a prompt, such as {"image": 8, "video": 1}.',
        rich_help_panel=_PROCESSOR,
    ),
]
Cache = Annotated[
    str | None,
    typer.Option("--cache", metavar="ENDPOINT", help="Cache server to share.", rich_help_panel=_PROCESSOR),
]


def option(panel: str, metavar: str, text: str, default: str | None = None) -> Any:
    """A flag that takes a value, for one panel of the help. `default` says in words what holds without it."""
    return typer.Option(metavar=metavar, help=text, show_default=default or False, rich_help_panel=panel)


def json_object(flag: str, text: str) -> dict[str, Any]:
    """Read a flag whose value is a JSON object."""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise OptionError(f"{flag} is not valid JSON ({error}): {text}") from None
    if not isinstance(value, dict):
        raise OptionError(f"{flag} must be a JSON object, got {text}")
    return value


def processor_options(
    mm_processor_kwargs: str | None, limit_mm_per_prompt: str | None, cache: str | None = None
) -> dict[str, Any]:
    """The keyword arguments for `from_pretrained` that the given flags stand for."""
    options: dict[str, Any] = {}
    if mm_processor_kwargs is not None:
        options["mm_processor_kwargs"] = json_object("--mm-processor-kwargs", mm_processor_kwargs)
    if limit_mm_per_prompt is not None:
        options["limit_mm_per_prompt"] = json_object("--limit-mm-per-prompt", limit_mm_per_prompt)
    if cache is not None:
        options["cache"] = cache
    return options


def conversation(
    prompt: str,
    images: list[str] | None,
    videos: list[str] | None,
    system: str | None = None,
    documents: list[str] | None = None,
    pages: str | None = None,
    dpi: float | None = None,
    sounds: list[str] | None = None,
) -> list[dict[str, Any]]:
    """One user turn: the images, the documents, the videos, the sounds, then the prompt."""
    reading = {name: value for name, value in (("pages", pages), ("dpi", dpi)) if value is not None}
    if reading and not documents:
        raise OptionError(f"--{min(reading)} applies to a --document, and none was given")
    parts: list[dict[str, Any]] = [{"type": "image", "image": source} for source in images or ()]
    parts += [{"type": "document", "document": source, **reading} for source in documents or ()]
    parts += [{"type": "video", "video": source} for source in videos or ()]
    parts += [{"type": "audio", "audio": source} for source in sounds or ()]
    if prompt:
        parts.append({"type": "text", "text": prompt})

    messages: list[dict[str, Any]] = []
    if system is not None:
        messages.append({"role": "system", "content": system})
    messages.append({"role": "user", "content": parts})
    return messages


Device = Annotated[
    str | None,
    typer.Option("--device", help="Such as cpu or cuda:1. Default: CUDA if present, else the CPU."),
]
Dtype = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        help="float32, bfloat16, float16, or auto for the fastest that suits the device. "
        "Default: bfloat16 on a GPU, else float32.",
    ),
]
Quantization = Annotated[
    str | None, typer.Option("--quantization", metavar="int8", help="Keep the decoder's weights in 8 bits.")
]
ChatTemplate = Annotated[
    Path | None,
    typer.Option("--chat-template", metavar="FILE", help="A Jinja template in place of the checkpoint's."),
]
Adapter = Annotated[
    str | None,
    typer.Option("--adapter", metavar="FOLDER", help="A PEFT adapter for the model: a folder or hub id."),
]
ProcessorBase = Annotated[
    str | None,
    typer.Option("--processor", metavar="BASE", help="Borrow the processor files of this folder or hub id."),
]


def quiet_loading() -> None:
    """Silence transformers' notices, and its progress bars too unless they go to a terminal."""
    if not importlib.util.find_spec("torch"):  # transformers would say so before the engine names the extra
        return
    from transformers import logging

    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()


def template_text(path: Path) -> str:
    """The template that --chat-template names."""
    try:
        return path.expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise OptionError(f"--chat-template: cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise OptionError(f"--chat-template: {path} is not UTF-8 text") from None


def fine_tune_options(adapter: str | None, processor_base: str | None) -> dict[str, Any]:
    """The keyword arguments for `from_pretrained` that --adapter and --processor stand for."""
    return {
        name: value
        for name, value in (("adapter", adapter), ("processor", processor_base))
        if value is not None
    }


@dataclass(frozen=True)
class ProcessorFlags:
    """How the processor is loaded, and the defaults for each request's prompt."""

    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit of a hub model.")] = None
    adapter: Adapter = None
    processor_base: ProcessorBase = None
    max_model_len: Annotated[
        int | None, option(_PROCESSOR, "N", "Most tokens in a row.", default="the model's context")
    ] = None
    overflow: Annotated[
        str | None,
        option(
            _PROCESSOR, "HOW", "For a longer prompt: error, shrink, drop_turns or truncate.", default="error"
        ),
    ] = None
    chat_template: ChatTemplate = None
    chat_template_kwargs: Annotated[
        str | None, option(_PROCESSOR, "JSON", 'Such as {"enable_thinking": false}.')
    ] = None
    mm_processor_kwargs: MmProcessorKwargs = None
    limit_mm_per_prompt: LimitMmPerPrompt = None
    cache: Cache = None
    pdf_password: PdfPassword = None
    processor_options: Annotated[
        str | None, option(_PROCESSOR, "JSON", 'Any others, such as {"limits": {"max_frames": 64}}.')
    ] = None

    def loading_options(self) -> dict[str, Any]:
        """Keyword arguments for `MultiModalProcessor.from_pretrained`."""
        options = {}
        if self.processor_options is not None:
            options = _parse_processor_options(self.processor_options)
        if self.revision is not None:
            options["revision"] = self.revision
        if self.chat_template is not None:
            options["chat_template"] = template_text(self.chat_template)
        options |= processor_options(self.mm_processor_kwargs, self.limit_mm_per_prompt, self.cache)
        return options | fine_tune_options(self.adapter, self.processor_base)

    def prompt_options(self) -> dict[str, Any]:
        """Keyword arguments for the processor's call. One that was not given is None."""
        template_kwargs = None
        if self.chat_template_kwargs is not None:
            template_kwargs = json_object("--chat-template-kwargs", self.chat_template_kwargs)
        return {
            "max_model_len": self.max_model_len,
            "overflow": self.overflow,
            "chat_template_kwargs": template_kwargs,
        }


@dataclass(frozen=True)
class EngineFlags:
    """Where the model runs, and how much the engine does at once."""

    device: Device = None
    dtype: Dtype = None
    quantization: Quantization = None
    engine_options: Annotated[
        str | None, typer.Option(metavar="JSON", help='Any other option, such as {"max_num_seqs": 64}.')
    ] = None

    def other_options(self) -> dict[str, Any]:
        """Keyword arguments for `Engine.from_pretrained`, beside `device` and `dtype`."""
        options = {}
        if self.engine_options is not None:
            options = json_object("--engine-options", self.engine_options)
        if self.quantization is not None:
            options["quantization"] = self.quantization
        return options


def _parse_processor_options(text: str) -> dict[str, Any]:
    """The options in a JSON object, with `limits` and `media_policy` built from objects of their own."""
    from mmproc import Limits, MediaPolicy, MultiModalProcessor

    options = json_object("--processor-options", text)
    with located("--processor-options"):
        checks.known_names(options, checks.keywords(MultiModalProcessor))
        for name, kind in (("limits", Limits), ("media_policy", MediaPolicy)):
            if name in options:
                fields = checks.mapping(name, options[name])
                checks.known_names(fields, checks.keywords(kind), f"field of {name}")
                options[name] = kind(**fields)
    return options
