"""Writes the answers for a recording's windows as subtitles: SRT or WebVTT."""

from __future__ import annotations

import html
import re
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from mmproc.batch.output.results import Results, as_text
from mmproc.batch.rows.fingerprints import WINDOW_ID
from mmproc.errors import OptionError

_SRT_MARKUP = re.compile(r"<(?=/?[A-Za-z])|\{(?=\\|\w:)")
_WORD_JOINER = "\u2060"


def check_one_recording(row_ids: Iterable[str]) -> None:
    """Subtitles have one time line, so refuse the windows of several recordings, or of none."""
    first = None
    for window in filter(None, map(WINDOW_ID.fullmatch, row_ids)):
        first = first or window["file"]
        if window["file"] != first:
            raise OptionError(
                f"subtitles are for one recording, and the job has {first!r} and {window['file']!r}; "
                "run a job for each, or export a table, which has the columns file, start and end"
            )
    if first is None:
        raise OptionError("subtitles need the windows of a recording, which --every makes; the job has none")


def write_srt(results: Results, file: BinaryIO) -> None:
    """SRT has no escapes, so an invisible character keeps a player from taking text for a tag."""
    for number, (start, end, text) in enumerate(_cues(results), 1):
        plain = _SRT_MARKUP.sub(rf"\g<0>{_WORD_JOINER}", text).replace("-->", f"--{_WORD_JOINER}>")
        file.write(f"{number}\n{_clock(start, ',')} --> {_clock(end, ',')}\n{plain}\n\n".encode())


def write_vtt(results: Results, file: BinaryIO) -> None:
    file.write(b"WEBVTT\n\n")
    for start, end, text in _cues(results):
        file.write(
            f"{_clock(start, '.')} --> {_clock(end, '.')}\n{html.escape(text, quote=False)}\n\n".encode()
        )


def _cues(results: Results) -> Iterator[tuple[float, float, str]]:
    """The start, end and text of each window that succeeded and says something."""
    check_one_recording(row["custom_id"] for row in results.rows())
    for row in results.rows():
        window = WINDOW_ID.fullmatch(row["custom_id"])
        lines = as_text(row["label" if results.has_readouts else "text"] or "").replace("\0", "").splitlines()
        text = "\n".join(filter(None, map(str.strip, lines)))  # an empty line would end the cue
        if window and text and not row["error_code"]:
            yield float(window["start"]), float(window["end"]), text


def _clock(seconds: float, decimal_mark: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{decimal_mark}{milliseconds:03}"
