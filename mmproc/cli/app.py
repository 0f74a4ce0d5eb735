"""Joins the commands. Each imports its heavy parts when it runs, so that `--help` is quick."""

from __future__ import annotations

import sys
import warnings

import typer

from mmproc.cli import batch, cache, generate, inspect
from mmproc.errors import MMProcError

app = typer.Typer(
    help="Exact, fast inputs for vision-language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.add_typer(generate.app)
app.add_typer(inspect.app)
app.add_typer(batch.app)
app.add_typer(cache.app, name="cache")


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="mmproc")
    except MMProcError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
