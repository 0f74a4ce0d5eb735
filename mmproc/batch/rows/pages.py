"""Turns a row whose image is a PDF or a multi-page TIFF into a row for each page, or one for all."""

from __future__ import annotations

import io
import os
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from blake3 import blake3

from mmproc.batch.rows.kinds import kind_of_content, media_kind
from mmproc.batch.rows.row import PageOfDocument, RawRow, own_id
from mmproc.batch.rows.row_options import RowOptions
from mmproc.batch.scratch import DiskDict
from mmproc.errors import MMProcError, OptionError
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy, choose_pages, count_pages, is_pdf, is_remote, open_source
from mmproc.media.formats import HEAD_BYTES
from mmproc.media.sources.base import Encoded
from mmproc.processing.spellings import file_source
from mmproc.protocols.openai.responses import Failure
from mmproc.worker import Worker

Counted = Callable[[str], tuple[int, bool, bool] | None]
"""Given the id of a file that an earlier run worked on: its count of pages, whether it is a PDF, and whether
it is known not to have changed. For `ID#t`, the count is of a recording's milliseconds."""

_PAGED_KINDS = ("pdf", "tiff")
_PDF_IN_URL = re.compile(r"(?<![a-z0-9])pdfs?(?![a-z0-9])", re.IGNORECASE)  # /pdf/2409.12191, ?format=pdf
MOST_BYTES_TO_COPY = 2**18  # a longer file in memory is shared by its pages' rows


class _Document(NamedTuple):
    pages: int
    is_pdf: bool


_PICTURE = _Document(1, is_pdf=False)


@dataclass(frozen=True)
class _PageCounter:
    policy: MediaPolicy
    limits: Limits
    decoding: DecodeOptions

    def __call__(self, value: Any) -> _Document:
        with open_source(value, self.policy, self.limits, "image") as source:
            return _Document(count_pages(source, self.decoding, self.limits), is_pdf(source))


class Pager:
    """Counts each document's pages once, in a process of its own, so that a crash costs one file."""

    def __init__(
        self,
        options: RowOptions,
        policy: MediaPolicy,
        limits: Limits,
        decoding: DecodeOptions,
        timeout: float,
        counted: Counted,
    ) -> None:
        self._options = options
        self._counted = counted
        self._may_open_any_file = policy.allow_files and policy.allowed_dirs is None
        self._base_dir = os.fspath(policy.base_dir or "")
        self._open = partial(open_source, policy=policy, limits=limits, modality="image")
        self._worker = Worker(_PageCounter(policy, limits, decoding), timeout)
        self._documents = DiskDict[_Document | Failure]()  # by the row's number in the input
        self._unused = {name for name in ("pages", "dpi") if getattr(options, name) is not None}
        self._expects_documents = bool(self._unused)
        self._has_seen_all = False

    def close(self) -> None:
        self._worker.close()

    def rows(self, rows: Iterable[RawRow], is_table: bool) -> Iterator[RawRow]:
        """The rows with the job's `pages` and `dpi` applied. `is_table` is false for JSON rows."""
        archived_names = DiskDict[bool]()
        for number, raw in enumerate(rows):
            fields = raw.value if isinstance(raw.value, Mapping) and not raw.failure else {}
            if fields.get("document") is not None:
                self._unused.clear()
                raw = raw._replace(value=self._options.with_document_defaults(fields))
                yield from (
                    self._of_document(str(number), raw, archived_names)
                    if self._options.per == "page"
                    else [raw]
                )
                continue
            source = _lone_image(fields)
            document = _PICTURE if source is None else self._document(str(number), raw, source)
            if isinstance(document, Failure):
                self._unused.clear()
                yield raw._replace(failure=document)
            elif document.pages == 1 and not (document.is_pdf and (is_table or self._expects_documents)):
                yield raw
            elif not (indices := choose_pages(self._options.pages, document.pages, clip=True)):
                yield raw._replace(failure=_no_pages(document))
            elif self._options.per == "file":
                pages = ",".join(str(index + 1) for index in indices)
                yield raw._replace(value={**self._as_document(fields, source, document), "pages": pages})
            else:
                whole = raw._replace(value=self._as_document(fields, source, document))
                for index, row in zip(
                    indices, self._split(whole, file_id(raw, archived_names), indices), strict=True
                ):
                    yield row._replace(page=PageOfDocument(raw, index + 1, document.is_pdf, is_table))
        self.close()
        self._has_seen_all = True
        if self._unused:
            what = "PDF" if "dpi" in self._unused else "PDF or multi-page TIFF"
            raise OptionError(f"--{min(self._unused)} has nothing to apply to: the input gives no {what}")

    def _document(self, key: str, raw: RawRow, source: Any) -> _Document | Failure:
        """What the first pass over the input found, so that every pass gives the same rows."""
        document = self._documents.get(key)
        if document is None and not self._has_seen_all and (document := self._count(raw, source)):
            self._documents.add(key, document)
        if isinstance(document, _Document):
            self._unused -= {"pages", "dpi"} if document.is_pdf else {"pages"}
        return document or _PICTURE

    def _count(self, raw: RawRow, source: Any) -> _Document | Failure | None:
        """None for what is plainly no document. One that is gone has the pages that it had."""
        earlier, is_unchanged = None, False
        if counted := self._counted(own_id(raw.value) or raw.default_id):
            earlier, is_unchanged = _Document(*counted[:2]), counted[2]
        # A row that was finished whole is not known from a PDF of one page, which `dpi` would apply to.
        if is_unchanged and not (earlier == _PICTURE and self._expects_documents):
            return None if earlier == _PICTURE else earlier
        try:
            if not self._may_have_pages(source):
                return None
        except MMProcError as error:  # for a picture, the row's worker reports it
            found = Failure.of(error) if _is_plainly_paged(source) else None
        else:
            document = self._worker.run(pickle.dumps(source, protocol=5))
            if not isinstance(document, Failure):
                return document
            found = document
        return found if isinstance(source, bytes) else earlier or found  # bytes are not gone, but damaged

    def _may_have_pages(self, source: Any) -> bool:
        """Told by its first bytes, but a URL by its name, or every picture would be downloaded twice."""
        if isinstance(source, bytes):
            return kind_of_content(source) in _PAGED_KINDS
        if is_remote(source):
            kind = media_kind(source)
            is_suspect = self._expects_documents or _PDF_IN_URL.search(source) is not None
            return kind in _PAGED_KINDS or (kind is None and is_suspect)
        if self._may_open_any_file and isinstance(source, str):  # several times quicker than `open_source`
            path = os.path.join(self._base_dir, source)
            if os.path.isfile(path):
                with suppress(OSError), open(path, "rb", buffering=0) as plain:
                    return kind_of_content(plain.read(HEAD_BYTES)) in _PAGED_KINDS
        with self._open(source) as opened:
            assert isinstance(opened, Encoded)
            with opened.open() as file:
                return kind_of_content(file.read(HEAD_BYTES)) in _PAGED_KINDS

    def _as_document(self, fields: Mapping[str, Any], source: Any, document: _Document) -> dict[str, Any]:
        """The fields of a row, with its image as its `document`."""
        others = {name: cell for name, cell in fields.items() if name != _image_field(fields)}
        dpi = {"dpi": self._options.dpi} if document.is_pdf and self._options.dpi is not None else {}
        return {**others, "document": source, **dpi}

    def _of_document(self, key: str, raw: RawRow, archived_names: DiskDict[bool]) -> Iterable[RawRow]:
        """A row for each page of a row's own `document`, which only `--per page` asks for."""
        source = _file_in(raw.value["document"])
        document = _PICTURE if source is None else self._document(key, raw, source)
        if isinstance(document, Failure) or document == _PICTURE:
            return [raw]
        pages = raw.value.get("pages")
        try:
            indices = choose_pages(pages, document.pages, clip=pages == self._options.pages)
        except OptionError as error:
            return [raw._replace(failure=Failure.of(error))]
        if not indices:
            return [raw._replace(failure=_no_pages(document))]
        whole = raw._replace(value={**raw.value, "document": source}, table_row=None)
        return self._split(whole, file_id(raw, archived_names), indices)

    def _split(self, whole: RawRow, name: str, indices: list[int]) -> Iterator[RawRow]:
        shared = {field: cell for field, cell in whole.value.items() if field != "id"}
        shared["document"], content = self._shared(shared["document"])
        for number in (index + 1 for index in indices):
            value = {**shared, "custom_id": f"{name}#page={number}", "pages": str(number)}
            yield whole._replace(value=value, document=content)

    def _shared(self, source: Any) -> tuple[Any, bytes | None]:
        """What a page's row names as its document, and the file's bytes if that is only their hash.

        Bytes count in a row's digest by this same hash, so the digest is that of a row which holds them.
        """
        if isinstance(source, io.BytesIO):
            source = source.getvalue()
        elif isinstance(source, str) and len(source) > MOST_BYTES_TO_COPY:  # a data URL
            with self._open(source) as opened:
                assert isinstance(opened, Encoded)
                source = opened.read()
        if isinstance(source, bytes) and len(source) > MOST_BYTES_TO_COPY:
            return blake3(source).hexdigest(), source
        return source, None


def _no_pages(document: _Document) -> Failure:
    return Failure(
        "invalid_request", f"the file has {document.pages} page(s), and --pages names none of them"
    )


def file_id(raw: RawRow, archived_names: DiskDict[bool]) -> str:
    """What its parts' ids start with: `b.zip#report.pdf`, if an earlier archive had a `report.pdf`."""
    if name := own_id(raw.value):
        return name
    return raw.spare_id if raw.spare_id and not archived_names.add(raw.default_id, True) else raw.default_id


def _image_field(fields: Mapping[str, Any]) -> str:
    return "image" if fields.get("image") is not None else "images"


def _lone_image(fields: Mapping[str, Any]) -> Any:
    """The file that is a row's image, or the only one of its images. None for pixels."""
    return _file_in(fields.get(_image_field(fields)))


def _file_in(source: Any) -> Any:
    if isinstance(source, list | tuple) and len(source) == 1:
        (source,) = source
    source = file_source(source)
    return source if isinstance(source, str | os.PathLike | bytes | io.BytesIO) else None


def _is_plainly_paged(source: Any) -> bool:
    return not isinstance(source, list | tuple) and media_kind(source) in _PAGED_KINDS
