"""Finds each part's source and reads its header."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from mmproc.errors import located
from mmproc.image_processors import MediaOptions
from mmproc.limits import Limits
from mmproc.media import (
    DecodeOptions,
    MediaPolicy,
    Source,
    choose_pages,
    count_pages,
    is_remote,
)
from mmproc.media.sources.base import Encoded
from mmproc.processing.kinds.base import Reader, SourceHeader
from mmproc.processing.parts import DocumentPart, MediaPart
from mmproc.threads import in_threads

_DOWNLOADS_AT_ONCE = 16


@dataclass(eq=False)
class Item:
    """A part whose header is known. One that has only a uuid has its record's digest, and no source."""

    part: MediaPart
    options: MediaOptions
    header: SourceHeader
    known_digest: bytes | None = None
    source: Source | None = None
    reader: Reader | None = None

    def digest(self) -> bytes:
        """A hash of the source's content. It is taken on first use, since counting tokens needs none."""
        if self.known_digest is None:
            assert self.source is not None
            with located(self.part.where):
                self.known_digest = self.source.digest()
        return self.known_digest


@dataclass(frozen=True)
class ChosenPages:
    """An open document, and the pages of it that go into the prompt."""

    document: DocumentPart
    source: Source
    pages: Sequence[int]
    """Counted from 0."""

    def parts(self) -> list[MediaPart]:
        """An image part for each page. They share the open file."""
        where, options = self.document.where, self.document.options
        source = self.source if isinstance(self.source, Encoded) else self.document.source
        return [
            MediaPart("image", f"{where}, page {page + 1}", source, options={**options, "page": page})
            for page in self.pages
        ]


@dataclass(frozen=True)
class Opener:
    """Opens parts under a processor's media policy, limits and decoding options."""

    policy: MediaPolicy
    limits: Limits
    decoding: DecodeOptions

    def open(self, parts: Sequence[tuple[MediaPart, MediaOptions]], stack: ExitStack) -> list[Item]:
        """Open parts that have data, for as long as `stack` lasts."""
        sources = self._open_sources([part for part, _ in parts], stack)
        items = []
        for part, options in parts:
            source, decoding = sources[_identity(part)], part.kind.decoding(self.decoding)
            with located(part.where):
                header, reader = part.kind.open(source, part.source, options, decoding, self.limits)
            items.append(Item(part, options, header, source=source, reader=reader))
        return items

    def choose_pages(self, documents: Sequence[DocumentPart], stack: ExitStack) -> list[ChosenPages]:
        """Open each document for as long as `stack` lasts, and find which of its pages the part asks for."""
        sources = self._open_sources(documents, stack)
        chosen = []
        for part in documents:
            source = sources[_identity(part)]
            with located(part.where):
                pages = choose_pages(part.pages, count_pages(source, self.decoding, self.limits))
            chosen.append(ChosenPages(part, source, pages))
        return chosen

    def _open_sources(self, parts: Sequence[MediaPart], stack: ExitStack) -> dict[Hashable, Source]:
        """Each distinct source, once. Local ones come first, so that a wrong path costs no download."""

        def open_one(part: MediaPart) -> Source:
            with located(part.where):
                return part.kind.find(part.source, self.policy, self.limits, stack)

        sources: dict[Hashable, Source] = {}
        remote: dict[Hashable, MediaPart] = {}
        for part in parts:
            if is_remote(part.source):
                remote.setdefault(_identity(part), part)
            elif _identity(part) not in sources:
                sources[_identity(part)] = open_one(part)
        if remote:
            downloaded = in_threads(open_one, remote.values(), min(len(remote), _DOWNLOADS_AT_ONCE))
            sources.update(zip(remote, downloaded, strict=True))
        return sources


def _identity(part: MediaPart) -> Hashable:
    """What parts with the same source have in common: its path or URL, or else the object itself."""
    return part.source if isinstance(part.source, str) else id(part.source)
