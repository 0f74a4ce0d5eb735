"""Joins the commands. Each imports its heavy parts when it runs, so that `--help` is quick."""

from __future__ import annotations

import sys
import warnings
from typing import Annotated

import typer

from mmproc.cli import batch, cache, generate, inspect, report, serve
from mmproc.cli.commands import with_plain_help
from mmproc.errors import MMProcError, format_warning, one_line

app = typer.Typer(
    help="Exact, fast inputs for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.add_typer(with_plain_help(generate.app))
app.add_typer(with_plain_help(inspect.app))
app.add_typer(with_plain_help(batch.app))
app.add_typer(with_plain_help(report.app))
app.add_typer(with_plain_help(serve.app))
app.add_typer(with_plain_help(cache.app), name="cache")


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"mmproc {version('mmproc')}")
        raise typer.Exit


@app.callback()
def _global_flags(
    version: Annotated[
        bool,
        typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True),
    ] = False,
) -> None:
    pass


def main() -> None:
    warnings.formatwarning = format_warning
    try:
        app(prog_name="mmproc")
    except MMProcError as error:
        print(f"error: {one_line(error)}", file=sys.stderr)
        sys.exit(1)
