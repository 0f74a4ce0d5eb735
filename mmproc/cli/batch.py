"""The commands that are jobs: `batch`, `convert`, `embed` and `preprocess`."""

from __future__ import annotations

import csv
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from mmproc.cli import flags
from mmproc.cli.cache import parse_size
from mmproc.cli.commands import SectionedCommand, flag_group
from mmproc.cli.flags import EngineFlags, ProcessorFlags, quiet_loading
from mmproc.cli.sampling import sampling_flags
from mmproc.errors import one_line
from mmproc.protocols.config.generation_config import GenerationConfig

if TYPE_CHECKING:
    from mmproc.batch import Summary

app = typer.Typer()

_SOME_FAILED = 3
_INTERRUPTED = 130
_EXIT_CODES = "Exit code: 0 complete, 3 complete with failed rows, 1 aborted, 2 wrong usage, 130 interrupted."
_JOB = "Job"
_ROWS = "Rows"
_READING = "Reading"
_VECTORS = "Vectors"
_STORAGE = "What rows from object storage may name"

Input = Annotated[
    str,
    typer.Argument(
        metavar="INPUT",
        help="JSON rows, a table, an archive, a PDF or an image; a folder or pattern; or - for stdin.",
    ),
]
Ray = Annotated[
    str | None, flags.option(_JOB, "[ADDRESS]", "Run on Ray: a private local one, or the cluster at ADDRESS.")
]
Sample = Annotated[
    int | None, flags.option(_JOB, "N", "Run only N rows, spread over the input, and project the rest.")
]
RetryTruncated = Annotated[
    bool,
    typer.Option(
        "--retry-truncated", help="Run again the rows that a token limit cut.", rich_help_panel=_JOB
    ),
]
BackendName = Annotated[
    str | None, flags.option(_JOB, "NAME", "The engine: mmproc or vllm.", default="mmproc")
]
BaseUrl = Annotated[
    str | None, flags.option(_JOB, "URL", "Ask this OpenAI-compatible server, with MMPROC_API_KEY.")
]
ServedModelName = Annotated[
    str | None, flags.option(_JOB, "NAME", "What that server calls the model.", default="--model")
]


@dataclass(frozen=True)
class RowFlags:
    """How the input becomes rows. The fields are named as the jobs' keywords are."""

    prompt: Annotated[
        str | None, flags.option(_ROWS, "TEXT", "The question for each file, page or row without one.")
    ] = None
    prompt_template: Annotated[
        str | None, flags.option(_ROWS, "TEXT", "A question in which {column} stands for a row's cell.")
    ] = None
    system: Annotated[str | None, flags.option(_ROWS, "TEXT", "System message for rows without one.")] = None
    image_column: Annotated[
        str | None, flags.option(_ROWS, "NAME", "The column of images.", default="the obvious one")
    ] = None
    video_column: Annotated[str | None, flags.option(_ROWS, "NAME", "The column of videos.")] = None
    audio_column: Annotated[str | None, flags.option(_ROWS, "NAME", "The column of sound files.")] = None
    id_column: Annotated[
        str | None, flags.option(_ROWS, "NAME", "The column of ids.", default="custom_id or id")
    ] = None
    keep: Annotated[
        list[str] | None, flags.option(_ROWS, "NAME,NAME", "Columns to carry into the results.")
    ] = None
    pages: Annotated[
        str | None, flags.option(_ROWS, "1-3,7", "The pages of each document, from 1.", default="all")
    ] = None
    dpi: Annotated[float | None, flags.option(_ROWS, "N", "Resolution to draw a PDF at.", default="200")] = (
        None
    )
    per: Annotated[
        str | None, flags.option(_ROWS, "page|file", "What one row holds of a document.", default="page")
    ] = None
    every: Annotated[
        float | None, flags.option(_ROWS, "SECONDS", "Cut each recording into rows of this length.")
    ] = None
    allow_text_only: Annotated[
        bool,
        typer.Option(
            "--allow-text-only", help="Run rows whose media are empty or not found.", rich_help_panel=_ROWS
        ),
    ] = False
    plain_files: Annotated[
        bool,
        typer.Option(
            "--plain-files",
            help="Read a folder's files as they lie, not as a dataset.",
            rich_help_panel=_ROWS,
        ),
    ] = False
    sheet: Annotated[str | None, flags.option(_ROWS, "NAME", "The one sheet of a workbook to read.")] = None
    hidden: Annotated[
        str | None, flags.option(_ROWS, "read|skip", "What to do with a workbook's hidden rows and sheets.")
    ] = None
    quotes: Annotated[
        str | None,
        flags.option(_ROWS, "csv|text", "Whether quotes in a CSV or TSV enclose cells, or are text."),
    ] = None
    allow_dir: Annotated[
        list[str] | None, flags.option(_STORAGE, "FOLDER", "Local files under this folder. Repeat for more.")
    ] = None
    allow_bucket: Annotated[
        list[str] | None, flags.option(_STORAGE, "URL", "Objects under another bucket. Repeat for more.")
    ] = None
    allow_private_addresses: Annotated[
        bool,
        typer.Option(
            "--allow-private-addresses",
            help="URLs that lead to private, loopback and link-local addresses.",
            rich_help_panel=_STORAGE,
        ),
    ] = False


@dataclass(frozen=True)
class JobFlags:
    """The flags that every kind of job takes."""

    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Run the error rows again.", rich_help_panel=_JOB)
    ] = False
    workers: Annotated[
        int | None, flags.option(_JOB, "N", "Processes that prepare rows.", default="by the cores")
    ] = None
    queue_size: Annotated[
        str | None, flags.option(_JOB, "SIZE", "Most prepared data to hold.", default="256MiB")
    ] = None
    downloads_per_host: Annotated[
        int | None, flags.option(_JOB, "N", "Most downloads at once from one host.", default="32")
    ] = None
    row_timeout: Annotated[
        float | None, flags.option(_JOB, "SECONDS", "Longest to prepare a row.", default="600")
    ] = None


class _CommandWithRayFlag(SectionedCommand):
    """Lets `--ray` stand without an address, even before a file name."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        words = list(args)
        for index, word in enumerate(words):
            following = words[index + 1] if index + 1 < len(words) else ""
            if word == "--ray" and not _is_ray_address(following):
                words[index] = "--ray=local"
        return super().parse_args(ctx, words)


def _is_ray_address(word: str) -> bool:
    ends_in_a_port = ":" in word and word.rpartition(":")[2].isdigit()
    return word in ("auto", "local") or "://" in word or ends_in_a_port


@app.command(cls=_CommandWithRayFlag, epilog=_EXIT_CODES)
@sampling_flags
@flag_group("engine", EngineFlags)
@flag_group("processor", ProcessorFlags)
@flag_group("job", JobFlags)
@flag_group("reading", RowFlags)
def batch(
    model: flags.Model,
    rows: Input,
    output: Annotated[
        str | None, typer.Argument(metavar="OUTPUT", help="JSON Lines in OpenAI's Batch format.")
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Only check the rows and total their prompt tokens.", rich_help_panel=_JOB
        ),
    ] = False,
    sample: Sample = None,
    export: Annotated[
        str | None,
        flags.option(_JOB, "TABLE", "Also write .parquet, .csv, .xlsx or .jsonl; or .srt or .vtt."),
    ] = None,
    labels: Annotated[
        str | None, flags.option(_JOB, "A,B,C", "Give each row the probabilities of these, and no answer.")
    ] = None,
    retry_truncated: RetryTruncated = False,
    ray: Ray = None,
    backend: BackendName = None,
    base_url: BaseUrl = None,
    served_model_name: ServedModelName = None,
    *,
    reading: RowFlags,
    job: JobFlags,
    processor: ProcessorFlags,
    engine: EngineFlags,
    config: GenerationConfig,
) -> None:
    """Answer every row of a table, or a prompt for every file or page. Run it again to resume."""
    if output is None and not dry_run:
        raise typer.BadParameter("give an output file, or --dry-run", param_hint="OUTPUT")
    if dry_run and sample is not None:
        raise typer.BadParameter("a dry run checks every row, and answers none", param_hint="--sample")

    with _stopping_cleanly(resumable=not dry_run):
        from mmproc import batch as jobs

        keywords = _job_keywords(reading, job, processor)
        if labels is not None:  # as in CSV, quotes enclose a label that has a comma
            keywords["labels"] = next(csv.reader([" ".join(labels.splitlines())], skipinitialspace=True), [])
        engine_options = engine.other_options()
        if dry_run or output is None:
            summary = jobs.dry_run(model, rows, config=config, **keywords)
        else:
            if base_url is None:
                quiet_loading()
            summary = jobs.run_batch(
                model,
                rows,
                output,
                config,
                retry_failed=job.retry_failed,
                retry_truncated=retry_truncated,
                sample=sample,
                export=export,
                ray=ray or False,
                backend=backend,
                base_url=base_url,
                served_model_name=served_model_name,
                device=engine.device,
                dtype=engine.dtype,
                engine_options=engine_options,
                **keywords,
            )
    _report_and_exit(summary, error_rows_at=None if dry_run else output)


@app.command(cls=_CommandWithRayFlag, epilog=_EXIT_CODES.replace("failed rows", "suspect or failed pages"))
@sampling_flags
@flag_group("engine", EngineFlags)
@flag_group("processor", ProcessorFlags)
@flag_group("job", JobFlags)
@flag_group("reading", RowFlags)
def convert(
    source: Annotated[
        str, typer.Argument(metavar="INPUT", help="A PDF or a scan; or a folder, archive or table of them.")
    ],
    folder: Annotated[
        str, typer.Argument(metavar="OUT_DIR", help="Folder for the Markdown, pages.jsonl and report.html.")
    ],
    model: Annotated[
        str | None,
        typer.Option("--model", "-m", help="Hub id or checkpoint folder. Default: granite-docling-258M."),
    ] = None,
    recipe: Annotated[
        str | None, flags.option(_READING, "NAME", "How the model reads a page.", default="its family's")
    ] = None,
    layout_model: Annotated[
        str | None, flags.option(_READING, "MODEL", "What finds a page's regions.", default="the recipe's")
    ] = None,
    sample: Sample = None,
    retry_truncated: RetryTruncated = False,
    ray: Ray = None,
    backend: BackendName = None,
    base_url: BaseUrl = None,
    served_model_name: ServedModelName = None,
    *,
    reading: RowFlags,
    job: JobFlags,
    processor: ProcessorFlags,
    engine: EngineFlags,
    config: GenerationConfig,
) -> None:
    """Turn documents into Markdown, and say which pages not to trust. Run it again to resume."""
    with _stopping_cleanly(resumable=True):
        from mmproc import documents

        if base_url is None:
            quiet_loading()
        summary = documents.convert(
            source,
            folder,
            model,
            config,
            recipe=recipe,
            layout_model=layout_model,
            retry_failed=job.retry_failed,
            retry_truncated=retry_truncated,
            sample=sample,
            ray=ray or False,
            backend=backend,
            base_url=base_url,
            served_model_name=served_model_name,
            device=engine.device,
            dtype=engine.dtype,
            engine_options=engine.other_options(),
            **_job_keywords(reading, job, processor),
        )
    print(summary)
    print(f"{one_line(os.path.join(folder, 'report.html'))} shows each page beside its result.")
    _print_advice(summary, error_rows_at=os.path.join(folder, "pages.jsonl"))
    raise typer.Exit(_SOME_FAILED if summary.failed or summary.suspect else 0)


@app.command(cls=_CommandWithRayFlag, epilog=_EXIT_CODES)
@flag_group("engine", EngineFlags)
@flag_group("processor", ProcessorFlags)
@flag_group("job", JobFlags)
@flag_group("reading", RowFlags)
def embed(
    model: flags.Model,
    rows: Input,
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="JSON Lines, with a vector in each.")],
    pooling: Annotated[
        str | None, flags.option(_VECTORS, "last|mean", "Which tokens count.", default="the checkpoint's")
    ] = None,
    instruction: Annotated[
        str | None, flags.option(_VECTORS, "TEXT", "What the vectors are for.", default="the checkpoint's")
    ] = None,
    prompt_name: Annotated[
        str | None, flags.option(_VECTORS, "NAME", "One of the checkpoint's instructions, such as query.")
    ] = None,
    dimensions: Annotated[
        int | None, flags.option(_VECTORS, "N", "Keep each vector's first N values.", default="all")
    ] = None,
    export: Annotated[
        str | None, flags.option(_JOB, "TABLE", "Also write the vectors as a table, such as .parquet.")
    ] = None,
    ray: Ray = None,
    *,
    reading: RowFlags,
    job: JobFlags,
    processor: ProcessorFlags,
    engine: EngineFlags,
) -> None:
    """Make a vector for search of every text, file or page. Run it again to resume."""
    with _stopping_cleanly(resumable=True):
        from mmproc import batch as jobs

        quiet_loading()
        summary = jobs.embed(
            model,
            rows,
            output,
            pooling=pooling,
            instruction=instruction,
            prompt_name=prompt_name,
            dimensions=dimensions,
            retry_failed=job.retry_failed,
            export=export,
            ray=ray or False,
            device=engine.device,
            dtype=engine.dtype,
            engine_options=engine.other_options(),
            **_job_keywords(reading, job, processor),
        )
    _report_and_exit(summary, error_rows_at=output)


@app.command(epilog=_EXIT_CODES)
@flag_group("processor", ProcessorFlags)
@flag_group("job", JobFlags)
@flag_group("reading", RowFlags)
def preprocess(
    model: flags.Model,
    rows: Input,
    output: Annotated[str, typer.Argument(metavar="OUT_DIR", help="Folder for the shards and their index.")],
    *,
    reading: RowFlags,
    job: JobFlags,
    processor: ProcessorFlags,
) -> None:
    """Write every row's model inputs to safetensors shards, with no model. Run it again to resume."""
    with _stopping_cleanly(resumable=True):
        from mmproc import batch as jobs

        keywords = _job_keywords(reading, job, processor)
        summary = jobs.preprocess(model, rows, output, retry_failed=job.retry_failed, **keywords)
    _report_and_exit(summary, error_rows_at=f"index.jsonl of {output}")


def _job_keywords(reading: RowFlags, job: JobFlags, processor: ProcessorFlags) -> dict[str, Any]:
    """The keyword arguments that `run_batch`, `preprocess` and `dry_run` all take."""
    return {
        **asdict(reading),
        "keep": ",".join(reading.keep) if reading.keep else None,
        "progress": True,
        "workers": job.workers,
        "queue_bytes": None if job.queue_size is None else parse_size("--queue-size", job.queue_size),
        "downloads_per_host": job.downloads_per_host,
        "row_timeout": job.row_timeout,
        **processor.prompt_options(),
        **processor.loading_options(),
    }


@contextmanager
def _stopping_cleanly(resumable: bool) -> Iterator[None]:
    """Treat SIGTERM as Ctrl-C, and end on either with a line of text and an exit code."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print(
            "interrupted; the same command resumes the job" if resumable else "interrupted", file=sys.stderr
        )
        raise typer.Exit(_INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, previous)


def _report_and_exit(summary: Summary, error_rows_at: str | None) -> NoReturn:
    for message in summary.failures.values():
        print(one_line(message))
    print(summary)
    _print_advice(summary, error_rows_at)
    raise typer.Exit(_SOME_FAILED if summary.failed else 0)


def _print_advice(summary: Summary, error_rows_at: str | None) -> None:
    if summary.failed and error_rows_at:
        print(f"The error rows are in {one_line(error_rows_at)}; --retry-failed runs them again.")
    if summary.errors["media_forbidden"]:
        print("For rows from object storage, see --allow-dir, --allow-bucket and --allow-private-addresses.")
    if summary.errors["answer_looped"]:
        print("A --temperature or --repetition-penalty may avoid a loop; --allow-loops accepts one.")
    if summary.cut_short:
        print("With a higher --max-tokens, --retry-truncated runs the cut rows again.")
