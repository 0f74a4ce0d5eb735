"""Reads a job's input again, and draws small pictures of what each row showed the model."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from mmproc.batch.job_options import JobOptions
from mmproc.batch.output.provenance import RecordedInput, changed_files, recorded_input
from mmproc.batch.output.records import Record
from mmproc.batch.pool import WorkerPool
from mmproc.batch.rows.fingerprints import PAGE_ID
from mmproc.batch.rows.inputs import ALLOW_OPTIONS, Rows, open_rows, with_media_policy
from mmproc.batch.rows.kinds import field_for, kind_of_name
from mmproc.batch.rows.requests import parse_row
from mmproc.batch.rows.row import Row, digest_of
from mmproc.batch.rows.row_options import ROW_OPTIONS, RowOptions
from mmproc.batch.rows.windows import KeptDownloads
from mmproc.batch.scratch import DiskDict, writing
from mmproc.cores import available_cores
from mmproc.errors import MMProcError
from mmproc.frames import Clip
from mmproc.generation.engine_options import refuse_unknown
from mmproc.kernel.layout import Pixels, Size
from mmproc.media import (
    DecodeOptions,
    MediaPolicy,
    Source,
    choose_pages,
    count_pages,
    is_pdf,
    open_image,
    open_source,
    open_video,
)
from mmproc.media.formats import VIDEO
from mmproc.media.sources.base import Encoded
from mmproc.processing.messages import media_parts, parse_messages
from mmproc.processing.parts import DocumentPart, MediaPart
from mmproc.protocols.openai.responses import Failure

_MOST_PICTURES = 4  # of one row
_PAGE_SIDE, _FRAME_SIDE = 1400, 480  # pixels. On an A4 page that is 120 dpi, at which small print can be read
_LONGEST_QUESTION = 500
_FILE_NAME = re.compile(r"[0-9a-f]{16}\.jpg")
_DECODING = DecodeOptions(allow_damaged=True, fast_decode=True)


class Thumbnail(NamedTuple):
    name: str
    """Of its file in the gallery's folder."""
    size: Size
    caption: str


class Exhibit(NamedTuple):
    """What is shown beside one row's result."""

    pictures: Sequence[Thumbnail] = ()
    question: str = ""
    remark: str = ""
    """What is not shown, and why."""

    @property
    def nbytes(self) -> int:
        return len(self.question)


class Gallery:
    """The pictures of one report. A file is named by what it shows, so that it is drawn only once."""

    def __init__(self, output: Path, report: Path) -> None:
        self.folder = report.with_name(f"{report.stem}_files")
        self._output = output
        self._input: RecordedInput | None = None
        self._expected = DiskDict[Record]()
        self._exhibits = DiskDict[Exhibit]()
        self._num_shown = 0
        self._why_missing = "the job's input was not found"

    @property
    def num_missing(self) -> int:
        return len(self._expected) - self._num_shown

    def expect(self, record: Record) -> None:
        """Take in a line. A row that never reached the model is not opened: its file may be forbidden."""
        self._input = recorded_input(record, self._output) or self._input
        if record.completion:
            self._expected.add(
                record.row.id, Record(record.stamp, record.row, None, {"provenance": record.provenance})
            )

    def exhibit(self, record: Record) -> Exhibit:
        missing = Exhibit(remark=f"No picture: {self._why_missing}.") if record.completion else Exhibit()
        return self._exhibits.get(record.row.id) or missing

    def draw(self, rows: Rows | None, keywords: Mapping[str, Any]) -> None:
        """Draw the rows of the given input, else of the recorded one, else the files that the lines name."""
        refuse_unknown(keywords, [*ROW_OPTIONS, *ALLOW_OPTIONS])
        given = {name: value for name, value in keywords.items() if value is not None and value is not False}
        if rows is not None:
            self._draw_input(rows, given)
        elif self._input is None:
            self._draw(self._rows_of_files(), _job_options({}), Path.cwd())
        else:
            try:
                self._draw_input(self._input.location, given)
            except MMProcError as error:  # the results are still worth reading
                self._why_missing = str(error)

    def remove_unused(self) -> None:
        """Delete the pictures that only an earlier report had."""
        used = DiskDict[bool]()
        for _, exhibit in self._exhibits.items():
            for picture in exhibit.pictures:
                used.add(picture.name, True)
        with writing(self.folder):
            for path in self.folder.glob("*.jpg"):
                if _FILE_NAME.fullmatch(path.name) and not used.get(path.name):
                    path.unlink()

    def _draw_input(self, rows: Rows, given: Mapping[str, Any]) -> None:
        keywords = {**(self._input.options if self._input else {}), **given}
        if self._input is None and keywords.keys().isdisjoint(("prompt", "prompt_template")):
            keywords["prompt"] = ""  # a folder's files are rows only with a question
        job = _job_options(with_media_policy(rows, {name: keywords.get(name) for name in ALLOW_OPTIONS}))
        with open_rows(rows, RowOptions.from_keywords(keywords), job) as source:
            self._why_missing = "the input no longer has this row as it was"
            is_as_read = self._input is not None and not self._input.is_redacted and not given
            self._draw(source, job, source.base_dir, compares=is_as_read)

    def _draw(self, rows: Iterable[Row], job: JobOptions, base_dir: Path, compares: bool = False) -> None:
        """With `compares`, the rows are read just as the job read them, so their digests must agree."""
        if self.folder.resolve().is_relative_to(base_dir.resolve()) and self._is_of_a_folder():
            self.folder = self.folder.with_name(f".{self.folder.name}")  # or the job would take them for rows

        def unchanged(row: Row) -> bool:
            record = self._expected.get(row.id)
            if record is None or (compares and record.provenance and record.row.digest != row.digest):
                return False
            return next(changed_files(record, base_dir), None) is None

        painter = _Painter(job, job.media_policy(base_dir), self.folder.absolute())
        with WorkerPool(painter, filter(unchanged, rows)) as pool:
            for row, exhibit in pool:
                if isinstance(exhibit, Failure):
                    self._exhibits.put(row.id, Exhibit(remark=f"No picture: {exhibit.message}"))
                else:
                    self._exhibits.put(row.id, exhibit)
                    self._num_shown += 1

    def _is_of_a_folder(self) -> bool:
        return self._input is None or not os.path.isfile(self._input.location)

    def _rows_of_files(self) -> Iterator[Row]:
        """A row for each line that names local files, as those of a job on a list in Python do."""
        for row_id, record in self._expected.items():
            parts = []
            for file in record.provenance.get("files", ()):
                kind = kind_of_name(file["path"])
                field = "document" if kind in ("pdf", "tiff") else field_for(kind)
                page = PAGE_ID.fullmatch(row_id) if field == "document" else None
                parts.append({"type": field, field: file["path"], "pages": page and page["number"]})
            if parts:
                yield record.row._replace(
                    payload=pickle.dumps({"messages": [{"role": "user", "content": parts}]})
                )


def _job_options(keywords: Mapping[str, Any]) -> JobOptions:
    return JobOptions.from_keywords({**keywords, "allow_damaged": True}, min(available_cores(), 8))


@dataclass
class _Painter:
    """The work that a worker does on one row of a report."""

    options: JobOptions
    media_policy: MediaPolicy
    folder: Path

    def __post_init__(self) -> None:
        self._downloads = KeptDownloads(self.media_policy, self.options.limits)

    def __call__(self, row: Any) -> Exhibit:
        messages = parse_messages(self._downloads.put_in(parse_row(row).messages), self.options.limits)
        parts = [
            part
            for part in media_parts(messages)
            if part.modality in ("image", "video") and part.source is not None
        ]
        pictures: list[Thumbnail] = []
        not_shown = 0
        for part in parts:
            if len(pictures) >= _MOST_PICTURES:
                not_shown += 1
                continue
            with open_source(part.source, self.media_policy, self.options.limits) as source:
                is_video = isinstance(source, Encoded) and source.kind() == VIDEO
                if part.modality == "video" or is_video:
                    pictures += self._frames(source, part)
                    continue
                pages = self._pages(source, part)
                shown = pages[: _MOST_PICTURES - len(pictures)]
                pictures += [self._page(source, page, is_captioned=len(pages) > 1) for page in shown]
                not_shown += len(pages) - len(shown)

        asked = next((message for message in reversed(messages) if message.role == "user"), messages[-1])
        question = " ".join(part for part in asked.parts if isinstance(part, str))
        if len(question) > _LONGEST_QUESTION:
            question = question[:_LONGEST_QUESTION] + "…"
        return Exhibit(pictures, question, f"And {not_shown:,} more." if not_shown else "")

    def _pages(self, source: Source, part: MediaPart) -> list[int]:
        if isinstance(part, DocumentPart):
            return choose_pages(part.pages, count_pages(source, _DECODING, self.options.limits))
        return [part.options.get("page") or 0]

    def _page(self, source: Source, page: int, is_captioned: bool) -> Thumbnail:
        image = open_image(source, _DECODING, self.options.limits, page, 600 if is_pdf(source) else None)
        picture = _picture(source, page, image.size, _PAGE_SIDE, f"Page {page + 1}" if is_captioned else "")
        if not (self.folder / picture.name).exists():
            self._save(image.decode(at_least=picture.size), picture)
        return picture

    def _frames(self, source: Source, part: MediaPart) -> list[Thumbnail]:
        video = open_video(source, DecodeOptions(allow_damaged=True), self.options.limits)
        clip = Clip(video.times, video.fps, video.duration, video.constant_rate)
        clip = clip.between(part.options.get("start_time"), part.options.get("end_time"))
        frames = clip.evenly(min(_MOST_PICTURES, len(clip)))
        pictures = [
            _picture(source, int(index), video.size, _FRAME_SIDE, f"{time:.1f} s")
            for index, time in zip(frames.indices, frames.times, strict=True)
        ]
        if not all((self.folder / picture.name).exists() for picture in pictures):
            for pixels, picture in zip(video.frames(frames.indices), pictures, strict=True):
                self._save(pixels, picture)
        return pictures

    def _save(self, pixels: Pixels, picture: Thumbnail) -> None:
        """It gets its name only once it is whole, since a file of that name is never drawn again."""
        draft = self.folder / f".{os.getpid()}.mmproc-draft"
        with writing(self.folder):
            self.folder.mkdir(exist_ok=True)
            small = Image.fromarray(pixels).resize(picture.size, Image.Resampling.BICUBIC, reducing_gap=2)
            small.save(draft, "JPEG", quality=80)
            draft.replace(self.folder / picture.name)


def _picture(source: Source, index: int, size: Size, longest_side: int, caption: str) -> Thumbnail:
    """For the page or frame at `index`."""
    scale = min(1, longest_side / max(size))
    width, height = (max(1, round(side * scale)) for side in size)
    return Thumbnail(f"{digest_of([source.digest(), index, width, height])}.jpg", (width, height), caption)
