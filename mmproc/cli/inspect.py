"""`mmproc inspect`: what the model will see."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mmproc.cli import flags
from mmproc.cli.flags import Adapter, ProcessorBase, fine_tune_options
from mmproc.errors import NotNativeError, OptionError

if TYPE_CHECKING:
    from mmproc.processing.request import PlannedItem

app = typer.Typer()
_TIMES_LISTED = 12
_TIMES_AT_EACH_END = 3


@app.command()
def inspect(
    model: flags.Model,
    prompt: Annotated[str, typer.Argument(help="Text that follows the media.", show_default=False)] = "",
    adapter: Adapter = None,
    processor_base: ProcessorBase = None,
    images: flags.Images = None,
    videos: flags.Videos = None,
    sounds: flags.Sounds = None,
    documents: flags.Documents = None,
    pages: flags.Pages = None,
    dpi: flags.Dpi = None,
    pdf_password: flags.PdfPassword = None,
    system: flags.System = None,
    max_model_len: Annotated[int | None, typer.Option(help="Fit the prompt into this many tokens.")] = None,
    overflow: Annotated[str, typer.Option(help="How to fit it: error, shrink or truncate.")] = "error",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    picture: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw the resized images and frames with their token grid."),
    ] = None,
    mm_processor_kwargs: flags.MmProcessorKwargs = None,
    limit_mm_per_prompt: flags.LimitMmPerPrompt = None,
) -> None:
    """Show each item's sizes, grid, frame times and token cost. Loads no weights."""
    from mmproc.processor import MultiModalProcessor

    sources = [*(images or ()), *(documents or ()), *(videos or ())]
    if picture and not sources:
        raise OptionError("give an --image, a --video or a --document to draw")
    if not sources and not sounds and not prompt:
        raise OptionError("give an --image, a --video or a --document, or a prompt")
    settings = flags.processor_options(mm_processor_kwargs, limit_mm_per_prompt)
    settings |= fine_tune_options(adapter, processor_base)
    processor = MultiModalProcessor.from_pretrained(model, cache=False, **settings)
    messages = flags.conversation(prompt, images, videos, system, documents, pages, dpi, sounds)
    options: dict[str, Any] = {"max_model_len": max_model_len, "overflow": overflow}
    if picture and not processor.is_native:
        raise NotNativeError.of("--picture", processor.model_type)
    plan = processor.plan(messages, **options)
    if picture is not None:
        from mmproc.cli.drawing import save_sheet

        save_sheet(
            [item for item in processor(messages, **options).items if item.is_picture], picture, sources
        )
    report: dict[str, Any] = {
        "model_type": processor.model_type,
        "total_tokens": len(plan),
        "text_tokens": int((plan.token_type_ids == 0).sum()),
        "items": [_describe(item) for item in plan.items],
        "changes": list(plan.changes),
    }
    print(json.dumps(report) if as_json else _lines(report))


def _describe(item: PlannedItem) -> dict[str, Any]:
    return {
        "modality": item.modality,
        "source": item.source,
        "source_size": item.source_size,
        "resized_size": item.resized_size,
        "grid_thw": item.grid_thw,
        "tokens": item.num_tokens,
        "fps": item.fps,
        "timestamps": item.timestamps,
        **({"seconds": item.seconds} if item.seconds else {}),
    }


def _lines(report: dict[str, Any]) -> str:
    lines = []
    for item in report["items"]:
        lines.append(f"{item['modality']} {item['source']}")
        if "seconds" in item:
            lines.append("  heard   from {:.2f} s to {:.2f} s".format(*item["seconds"]))
        else:
            for label, key in (("source", "source_size"), ("resized", "resized_size"), ("grid", "grid_thw")):
                lines.append(f"  {label:<8}{'x'.join(map(str, item[key]))}")
        if times := item["timestamps"]:
            lines.append(f"  frames  {len(times)} at {item['fps']:.3g} fps: {_summary(times)}")
        lines.append(f"  tokens  {item['tokens']}")
    lines += report["changes"]
    lines.append(f"total {report['total_tokens']} tokens, {report['text_tokens']} of them text")
    return "\n".join(lines)


def _summary(times: Sequence[float]) -> str:
    """Every time if there are few, and else the first and last ones."""
    listed = [f"{seconds:.2f}" for seconds in times]
    if len(listed) > _TIMES_LISTED:
        listed[_TIMES_AT_EACH_END:-_TIMES_AT_EACH_END] = ["..."]
    return " ".join(listed)
