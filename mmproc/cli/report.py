"""`mmproc report`."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from mmproc.cli.batch import RowFlags
from mmproc.cli.commands import flag_group
from mmproc.errors import one_line

app = typer.Typer()


@app.command()
@flag_group("reading", RowFlags)
def report(
    output: Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's JSON Lines, finished or not.")],
    page: Annotated[str, typer.Argument(metavar="REPORT", help="The .html file to write.")],
    rows: Annotated[
        str | None,
        typer.Option(
            "--input", metavar="INPUT", help="The job's input. Default: where the output says it was."
        ),
    ] = None,
    *,
    reading: RowFlags,
) -> None:
    """Write a web page with each row's picture beside its result, and the suspect rows first.

    The flags for rows are needed only where the output does not say how its input was read.
    """
    from mmproc.batch import write_report

    keywords = {**asdict(reading), "keep": ",".join(reading.keep) if reading.keep else None}
    written = write_report(output, page, rows, **keywords)
    print(f"{one_line(page)}: {written}")
