"""Writes the output folder from pages.jsonl: a Markdown file for each document, and its figures."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, urlsplit

from blake3 import blake3

from mmproc.batch.output.records import ANSWER_KIND, parse_line, read_records
from mmproc.batch.rows.fingerprints import PAGE_ID
from mmproc.batch.rows.kinds import kind_of_name
from mmproc.batch.scratch import DiskDict, writing
from mmproc.documents import stored
from mmproc.documents.assembly import Numbered, flow
from mmproc.documents.markdown import markdown
from mmproc.documents.stored import Page
from mmproc.errors import BatchError
from mmproc.recipes import Block

_OUR_OPENING = b"<!-- page"
_UNFIT_FOR_A_NAME = re.compile(r'[\x00-\x1f\\:*?"<>|]|^\.+')
_LONGEST_NAME = 200  # bytes; file systems take 255, and endings are added
_PNG = b"\x89PNG"


@dataclass
class Tally:
    """What the folder holds."""

    documents: int = 0
    blank: int = 0
    unchecked: int = 0
    suspect: dict[str, str] = field(default_factory=dict)


def write_documents(pages: Path) -> Tally:
    """Write every document that the file has pages of, into the file's folder."""
    index = DiskDict[tuple[str, int, int]]()  # sorted by document and page
    page_counts = DiskDict[int]()
    for offset, record in read_records(pages, ANSWER_KIND):
        if not record.failure:
            stored.check_version(record.fields.get("page"), record.row.id)  # before any file is replaced
        page = PAGE_ID.fullmatch(record.row.id)
        name, number = (page["file"], int(page["number"])) if page else (record.row.id, 1)
        index.add(f"{name}\0{number:06} {offset}", (name, number, offset))
        if page and (document := record.provenance.get("document")):
            page_counts.put(name, document["pages"])

    tally, taken = Tally(), DiskDict[bool]()
    with pages.open("rb") as file:
        for name, entries in itertools.groupby((entry for _, entry in index.items()), lambda entry: entry[0]):
            numbered = ((number, _read_page(file, offset, tally)) for _, number, offset in entries)
            _write_document(_free_path(pages.parent, name, taken), numbered, page_counts.get(name) or 0)
            tally.documents += 1
    return tally


def _read_page(file: BinaryIO, offset: int, tally: Tally) -> Page:
    file.seek(offset)
    record = parse_line(file.readline(), ANSWER_KIND)
    if record is None:
        raise BatchError(f"{file.name} changed while it was being read")
    if record.failure:
        cause = re.sub(r"^line \d+: ", "", record.failure.message)
        return Page(version=stored.VERSION, doubts=(f"It could not be read: {cause}.",))
    page = stored.from_json(record.fields.get("page"), record.row.id)
    tally.blank += page.blank
    tally.unchecked += not page.blank and page.check is None
    if page.doubts:
        tally.suspect[record.row.id] = " ".join(page.doubts)
    return page


def _free_path(folder: Path, name: str, taken: DiskDict[bool]) -> Path:
    """`a/report.md` for `a/report.pdf`. An id may be any text, and still its path lies in the folder.

    If another document has that path, or a file that `convert` did not write, it is `a/report.pdf.md`.
    """
    if "://" in name:
        name = "".join(urlsplit(name)[1:3]).rpartition("@")[2]
    parts = [_UNFIT_FOR_A_NAME.sub("_", part) for part in name.split("/") if part not in ("", ".", "..")]
    whole = "/".join(map(_shortened, parts)) or "document"
    stem = posixpath.splitext(whole)[0] if kind_of_name(whole) else whole
    for candidate in itertools.chain([stem, whole], (f"{whole}-{number}" for number in itertools.count(2))):
        path = folder / f"{candidate}.md"
        if _is_ours_to_write(path) and taken.add(candidate.casefold(), True):
            break
    return path


def _shortened(name: str) -> str:
    data = name.encode(errors="backslashreplace")
    return data[-_LONGEST_NAME:].decode(errors="ignore")


def _is_ours_to_write(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with writing(path), path.open("rb") as file:
        return file.read(len(_OUR_OPENING)) in (_OUR_OPENING, b"")


def _write_document(path: Path, pages: Iterable[Numbered], num_pages: int) -> None:
    def link(figure: Block) -> str:
        """A figure is named by its content, so its link holds however many pages come before it."""
        ending = "png" if figure.picture.startswith(_PNG) else "jpg"
        name = f"{path.stem}_figures/{blake3(figure.picture).hexdigest(6)}.{ending}"
        (path.parent / name).parent.mkdir(exist_ok=True)
        (path.parent / name).write_bytes(figure.picture)
        return f"![Figure]({quote(name)})"

    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8", errors="replace") as file:
            file.writelines(markdown(flow(pages, num_pages), link))
