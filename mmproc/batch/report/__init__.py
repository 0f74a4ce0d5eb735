"""A job's output as a web page: each row's pictures beside its result, and the suspect rows first."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, NamedTuple

from mmproc import checks
from mmproc.batch.output.export import check_destination, replacing
from mmproc.batch.output.records import ANSWER_KIND, Record, parse_line, read_records, sort_key
from mmproc.batch.report.page import doubts_about, render
from mmproc.batch.report.pictures import Gallery
from mmproc.batch.rows.inputs import Rows, StrPath
from mmproc.batch.scratch import DiskDict
from mmproc.errors import BatchError


class Report(NamedTuple):
    """What `write_report` wrote."""

    rows: int
    suspect: int
    without_pictures: int
    """Rows that the model saw, but whose pictures could not be drawn."""

    def __str__(self) -> str:
        text = f"{self.rows:,} rows, {self.suspect:,} suspect"
        if self.without_pictures:
            text += f", {self.without_pictures:,} without pictures (if the input has moved, give --input)"
        return text


def write_report(output: StrPath, report: StrPath, rows: Rows | None = None, **row_options: Any) -> Report:
    """Write the page for the output of a job, which need not have finished. docs/batch.md describes it.

    The pictures are drawn from the job's input, into a folder beside `report`. The output says where that
    input was and how it was read, unless it was in memory or on a pipe. `rows` and `row_options` overrule it.
    """
    if not isinstance(report, str | os.PathLike) or Path(report).suffix.lower() not in (".html", ".htm"):
        raise checks.refusal("report", "the path of a file that ends in .html", report)
    output, report = Path(output).expanduser(), Path(report).expanduser()
    check_destination(report, output)

    offsets, suspect = DiskDict[int](), 0
    gallery = Gallery(output, report)
    for number, (offset, record) in enumerate(read_records(output, ANSWER_KIND)):
        is_suspect = bool(doubts_about(record))
        suspect += is_suspect
        offsets.add(f"{0 if is_suspect else 1} {sort_key(record.row, number)}", offset)
        gallery.expect(record)
    gallery.draw(rows, row_options)

    with output.open("rb") as lines, replacing(report) as file:

        def record_at(offset: int) -> Record:
            lines.seek(offset)
            if (record := parse_line(lines.readline(), ANSWER_KIND)) is None:
                raise BatchError(f"{output} changed while it was being read")
            return record

        records = (record_at(offset) for _, offset in offsets.items())
        for piece in render(output.name, records, len(offsets), suspect, gallery):
            file.write(piece.encode(errors="backslashreplace"))
    gallery.remove_unused()
    return Report(len(offsets), suspect, gallery.num_missing)
