"""The flags that set up a processor and an engine."""

from __future__ import annotations

import importlib.util
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from mmproc import checks
from mmproc.cli import flags
from mmproc.errors import OptionError, located

_PROCESSOR = "Processor"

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
Lender = Annotated[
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


def fine_tune_options(adapter: str | None, lender: str | None) -> dict[str, Any]:
    """The keyword arguments for `from_pretrained` that --adapter and --processor stand for."""
    return {name: value for name, value in (("adapter", adapter), ("processor", lender)) if value is not None}


@dataclass(frozen=True)
class ProcessorFlags:
    """How the processor is loaded, and the defaults for each request's prompt."""

    revision: Annotated[str | None, typer.Option(help="Branch, tag or commit of a hub model.")] = None
    adapter: Adapter = None
    lender: Lender = None
    max_model_len: Annotated[
        int | None, flags.option(_PROCESSOR, "N", "Most tokens in a row.", default="the model's context")
    ] = None
    overflow: Annotated[
        str | None,
        flags.option(
            _PROCESSOR, "HOW", "For a longer prompt: error, shrink, drop_turns or truncate.", default="error"
        ),
    ] = None
    chat_template: ChatTemplate = None
    chat_template_kwargs: Annotated[
        str | None, flags.option(_PROCESSOR, "JSON", 'Such as {"enable_thinking": false}.')
    ] = None
    mm_processor_kwargs: flags.MmProcessorKwargs = None
    limit_mm_per_prompt: flags.LimitMmPerPrompt = None
    cache: flags.Cache = None
    pdf_password: flags.PdfPassword = None
    processor_options: Annotated[
        str | None, flags.option(_PROCESSOR, "JSON", 'Any others, such as {"limits": {"max_frames": 64}}.')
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
        options |= flags.processor_options(self.mm_processor_kwargs, self.limit_mm_per_prompt, self.cache)
        return options | fine_tune_options(self.adapter, self.lender)

    def prompt_options(self) -> dict[str, Any]:
        """Keyword arguments for the processor's call. One that was not given is None."""
        template_kwargs = None
        if self.chat_template_kwargs is not None:
            template_kwargs = flags.json_object("--chat-template-kwargs", self.chat_template_kwargs)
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
            options = flags.json_object("--engine-options", self.engine_options)
        if self.quantization is not None:
            options["quantization"] = self.quantization
        return options


def _parse_processor_options(text: str) -> dict[str, Any]:
    """The options in a JSON object, with `limits` and `media_policy` built from objects of their own."""
    from mmproc import Limits, MediaPolicy, MultiModalProcessor

    options = flags.json_object("--processor-options", text)
    with located("--processor-options"):
        checks.known_names(options, checks.keywords(MultiModalProcessor))
        for name, kind in (("limits", Limits), ("media_policy", MediaPolicy)):
            if name in options:
                fields = checks.mapping(name, options[name])
                checks.known_names(fields, checks.keywords(kind), f"field of {name}")
                options[name] = kind(**fields)
    return options
