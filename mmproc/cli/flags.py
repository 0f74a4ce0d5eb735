"""Flags that several commands share."""

from __future__ import annotations

import json
import os
from typing import Annotated, Any

import typer

from mmproc.errors import OptionError

_PANEL = "Processor"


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
        rich_help_panel=_PANEL,
    ),
]
System = Annotated[str | None, typer.Option("--system", help="System message.")]
MmProcessorKwargs = Annotated[
    str | None,
    typer.Option(
        "--mm-processor-kwargs",
        metavar="JSON",
        help='Media options, such as {"max_pixels": 1003520, "fps": 1}.',
        rich_help_panel=_PANEL,
    ),
]
LimitMmPerPrompt = Annotated[
    str | None,
    typer.Option(
        "--limit-mm-per-prompt",
        metavar="JSON",
        help='Most items in a prompt, such as {"image": 8, "video": 1}.',
        rich_help_panel=_PANEL,
    ),
]
Cache = Annotated[
    str | None,
    typer.Option("--cache", metavar="ENDPOINT", help="Cache server to share.", rich_help_panel=_PANEL),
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
) -> list[dict[str, Any]]:
    """One user turn: the images, the documents, the videos, then the prompt."""
    reading = {name: value for name, value in (("pages", pages), ("dpi", dpi)) if value is not None}
    if reading and not documents:
        raise OptionError(f"--{min(reading)} applies to a --document, and none was given")
    parts: list[dict[str, Any]] = [{"type": "image", "image": source} for source in images or ()]
    parts += [{"type": "document", "document": source, **reading} for source in documents or ()]
    parts += [{"type": "video", "video": source} for source in videos or ()]
    if prompt:
        parts.append({"type": "text", "text": prompt})

    messages: list[dict[str, Any]] = []
    if system is not None:
        messages.append({"role": "system", "content": system})
    messages.append({"role": "user", "content": parts})
    return messages
