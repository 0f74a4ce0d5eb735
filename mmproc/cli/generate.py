"""`mmproc generate`: one question, with the answer streamed to standard output."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from mmproc.cli import flags
from mmproc.cli.flags import (
    Adapter,
    ChatTemplate,
    Device,
    Dtype,
    ProcessorBase,
    Quantization,
    fine_tune_options,
    quiet_loading,
    template_text,
)
from mmproc.cli.sampling import sampling_flags
from mmproc.errors import OptionError
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.room import prompt_limit

if TYPE_CHECKING:
    from mmproc.generation.engine import Engine
    from mmproc.protocols.results import GenerationResult

app = typer.Typer()

_NOT_WHOLE = 3
_EXIT_CODES = "Exit code: 0 answered, 3 cut (other than prose at your own limit), 1 refused, 2 wrong usage."


@app.command(epilog=_EXIT_CODES)
@sampling_flags
def generate(
    prompt: Annotated[str, typer.Argument(help="The question or instruction.")],
    model: flags.Model,
    adapter: Adapter = None,
    processor_base: ProcessorBase = None,
    image: flags.Images = None,
    video: flags.Videos = None,
    audio: flags.Sounds = None,
    document: flags.Documents = None,
    pages: flags.Pages = None,
    dpi: flags.Dpi = None,
    pdf_password: flags.PdfPassword = None,
    system: flags.System = None,
    prefill: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The start of the answer, for the model to continue.")
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save the picture with the answer's boxes and points.")
    ] = None,
    chat_template: ChatTemplate = None,
    chat_template_kwargs: Annotated[
        str, typer.Option(metavar="JSON", help='Such as {"enable_thinking": false}.', show_default=False)
    ] = "{}",
    overflow: Annotated[
        Literal["error", "shrink"],
        typer.Option(help="What to do with a prompt that is too long for the model."),
    ] = "error",
    device: Device = None,
    dtype: Dtype = None,
    quantization: Quantization = None,
    mm_processor_kwargs: flags.MmProcessorKwargs = None,
    limit_mm_per_prompt: flags.LimitMmPerPrompt = None,
    cache: flags.Cache = None,
    *,
    config: GenerationConfig,
) -> None:
    """Answer a prompt about images, videos, audio and documents, streaming to standard output."""
    from mmproc.cli.drawing import Drawing
    from mmproc.generation.decoding.grammar import check_response_format
    from mmproc.processor import MultiModalProcessor

    # All that can be wrong with the request shows before torch and the weights load.
    if (config.num_return_sequences or 1) > 1:
        raise OptionError("mmproc generate prints one answer; use mmproc batch for num_return_sequences")
    check_response_format(config.response_format)
    settings = flags.processor_options(mm_processor_kwargs, limit_mm_per_prompt, cache)
    settings |= fine_tune_options(adapter, processor_base)
    if chat_template is not None:
        settings["chat_template"] = template_text(chat_template)
    processor = MultiModalProcessor.from_pretrained(model, **settings)
    messages = flags.conversation(prompt, image, video, system, document, pages, dpi, audio)
    drawing = None
    if draw is not None:
        drawing = Drawing.open(draw, messages[-1], processor)
        messages[-1] = drawing.question
    if prefill:
        messages.append({"role": "assistant", "content": prefill})
    inputs = processor(
        messages,
        add_generation_prompt=not prefill,
        continue_final_message=bool(prefill),
        chat_template_kwargs=flags.json_object("--chat-template-kwargs", chat_template_kwargs),
        max_model_len=prompt_limit(processor.context_length, overflow, config),
        overflow=overflow,
    )
    for change in inputs.changes:
        print(f"note: {change}", file=sys.stderr)

    from mmproc.generation.engine import Engine

    quiet_loading()
    engine = Engine.from_pretrained(
        processor, device, dtype, quantization=quantization, max_num_seqs=config.num_beams or 1
    )
    engine.add_request(inputs, config)
    result = _print_answer(engine)
    if drawing:
        drawing.save(inputs.items[0], result, prefill or "")
    _report_cut(result, config)


def _print_answer(engine: Engine) -> GenerationResult:
    """Step the engine's one request to its end, printing each piece as it comes."""
    result = None
    while result is None:
        for output in engine.step():
            print(output.text, end="", flush=True)
            result = output.result
    print(flush=True)
    if result.error:
        raise result.error
    return result


def _report_cut(result: GenerationResult, config: GenerationConfig) -> None:
    """Say so if the answer is not whole, and exit as a job with that row would."""
    from mmproc.batch.answer import cut_failure, loop_failure
    from mmproc.protocols.openai.responses import chat_completion

    completion = chat_completion(result, model="")
    if failure := loop_failure(completion, config):
        print(f"error: {failure.message}", file=sys.stderr)
        raise typer.Exit(_NOT_WHOLE)
    if failure := cut_failure(completion, config):
        print(f"error: {failure.message}; see --max-new-tokens", file=sys.stderr)
        raise typer.Exit(_NOT_WHOLE)
    if result.finish_reason == "length":
        count = len(result.token_ids)
        print(f"note: the answer was cut at {count} tokens; see --max-new-tokens", file=sys.stderr)
