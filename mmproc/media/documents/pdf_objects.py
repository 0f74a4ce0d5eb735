"""What PDFium does not tell of a PDF, read from its objects with pypdf.

PDFium draws what it can of a damaged page and reports success, and it ignores a page's unit of length.
So the objects that a page uses are looked over first. Pages often share one list of resources, so only
those that the page's own instructions name are followed.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from pypdf import PdfReader
from pypdf.errors import LimitReachedError
from pypdf.generic import DictionaryObject, IndirectObject, NameObject, NullObject, StreamObject

from mmproc.errors import DecodeError, MMProcError
from mmproc.media.documents import pdf_streams

logging.getLogger("pypdf").addHandler(logging.NullHandler())  # else each quirk reaches standard error

_NAME = rb"/[^\s\0/()<>\[\]{}%]*"
_USE = re.compile(rb"(%s)\s+(?:[-+.\d]+\s+)?(Do|Tf|scn|SCN)\b" % _NAME)
_RESOURCE_KINDS = {b"Do": "/XObject", b"Tf": "/Font", b"scn": "/Pattern", b"SCN": "/Pattern"}
_ESCAPED_BYTE = re.compile(rb"#([0-9a-fA-F]{2})")
_FONT_FILES = ("/FontFile", "/FontFile2", "/FontFile3")
_HIDDEN = 2 | 32  # flags of an annotation that is not shown
_MAX_DEPTH = 64  # of the tree of pages, and of forms within forms, as in PDFium


@dataclass
class OutsideFonts:
    """The kinds of font on a page that are not embedded, and that PDFium's own Latin ones may not replace."""

    simple: bool = False
    composite: bool = False
    """Its text may be numbers of glyphs, which mean nothing in any other font."""


class PdfObjects:
    """The objects of a PDF that PDFium has opened."""

    def __init__(self, file: BinaryIO, password: str | None) -> None:
        self._catalog: Any = None
        self._sound_streams: set[int] = set()
        with suppress(Exception):  # on odd files, pypdf raises almost every type
            reader = PdfReader(file)
            if reader.is_encrypted and not reader.decrypt(password or ""):
                return
            if "/Kids" in cast(Any, reader.root_object["/Pages"]):
                self._catalog = reader.root_object

    @property
    def is_readable(self) -> bool:
        return self._catalog is not None

    def is_portfolio(self) -> bool:
        return self.is_readable and "/Collection" in self._catalog

    def user_unit(self, page: int) -> float:
        """The points in one unit of the page's sizes."""
        with suppress(Exception):
            unit = float(self._find_page(page)[0]["/UserUnit"])
            if unit > 0:
                return unit
        return 1

    def check_page(self, page: int, check_time: Callable[[], None]) -> OutsideFonts:
        """Raise a `DecodeError` if something that the page draws is lost or damaged."""
        if not self.is_readable:
            raise DecodeError("the PDF is damaged: its objects cannot be read, so the page may not be whole")
        check = _PageCheck(self._sound_streams, check_time)
        try:
            check.page(*self._find_page(page))
        except (MMProcError, MemoryError):
            raise
        except Exception:  # a structure that only PDFium understands is no proof of damage
            pass
        return check.fonts

    def _find_page(self, page: int) -> tuple[Any, Any]:
        """The page, and the node that gives it its resources. pypdf's own list would read every page."""
        node = holder = self._catalog["/Pages"]
        for _ in range(_MAX_DEPTH):
            if "/Resources" in node:
                holder = node
            if "/Kids" not in node:
                return node, holder
            kids = node["/Kids"]
            if len(kids) == _get(node, "/Count"):
                node, page = kids[page].get_object(), 0
                continue
            for kid in kids:
                node = kid.get_object()
                count = node["/Count"] if "/Kids" in node else 1
                if page < count:
                    break
                page -= count
        raise LookupError("the tree of pages runs in a circle")


@dataclass
class _PageCheck:
    """One walk over what a page draws."""

    sound_streams: set[int]
    """The `id` of each picture and font that has been checked. pypdf keeps them for as long as it is open."""
    check_time: Callable[[], None]
    fonts: OutsideFonts = field(default_factory=OutsideFonts)
    _seen: set[int] = field(default_factory=set)

    def page(self, page: Any, resource_holder: Any) -> None:
        resources = _needed(resource_holder, "/Resources", "its list of pictures and fonts")
        contents = _needed(page, "/Contents", "its drawing")
        parts = contents if isinstance(contents, list) else [contents]
        self._drawing([_follow(part, "its drawing") for part in parts], [resources], 0)
        for appearance in _appearances(page):
            self._form(appearance, [resources], 0)

    def _drawing(self, streams: list[Any], resources: list[Any], depth: int) -> None:
        """`resources` are those of the drawing itself, then those of each drawing around it."""
        streams = [stream for stream in streams if stream is not None]
        if not all(isinstance(stream, StreamObject) for stream in streams):
            raise DecodeError("the PDF is damaged: the page has lost its drawing")
        instructions = pdf_streams.instructions(streams)
        for name, operator in set(_USE.findall(instructions)):
            self.check_time()
            kind = _RESOURCE_KINDS[operator]
            tables = (_needed(holder, kind, "its list of pictures and fonts") for holder in resources)
            key = _key(name)
            table = next((table for table in tables if table and key in table), None)
            if table is not None and kind == "/Font":
                self._font(_needed(table, key, "a font"))
            elif table is not None:
                self._picture_or_form(_needed(table, key, "a picture"), resources, depth)
            elif kind == "/XObject" and (name, operator) in _USE.findall(pdf_streams.operators(instructions)):
                raise DecodeError("the PDF is damaged: the page has lost a picture")

    def _picture_or_form(self, value: Any, resources: list[Any], depth: int) -> None:
        if not isinstance(value, StreamObject):  # such as a gradient
            if _get(value, "/Subtype") in ("/Image", "/Form"):
                raise DecodeError("the PDF is damaged: the page has lost a picture")
            return
        if _get(value, "/Subtype") != "/Image":
            self._form(value, resources, depth + 1)
            return
        for picture in (value, _needed(value, "/SMask", "a mask"), _needed(value, "/Mask", "a mask")):
            self._once(pdf_streams.check_picture, picture)

    def _form(self, form: Any, resources: list[Any], depth: int) -> None:
        if id(form) not in self._seen and depth < _MAX_DEPTH:
            self._seen.add(id(form))
            own = _needed(form, "/Resources", "its list of pictures and fonts")
            self._drawing([form], [own, *resources], depth)

    def _font(self, font: Any) -> None:
        if font is None or _get(font, "/Subtype") == "/Type3":  # whose glyphs are drawings in the file
            return
        descendants = _needed(font, "/DescendantFonts", "a font")
        described = _follow(descendants[0], "a font") if isinstance(descendants, list) else font
        descriptor = _needed(described, "/FontDescriptor", "a font")
        files = [_needed(descriptor, name, "a font") for name in _FONT_FILES]
        for file in files:
            self._once(pdf_streams.check_font, file)
        if any(isinstance(file, StreamObject) for file in files):
            return
        if descendants:
            self.fonts.composite = True
        elif isinstance(_get(font, "/Encoding"), DictionaryObject):
            self.fonts.simple = True

    def _once(self, check: Callable[[Any], None], stream: Any) -> None:
        if isinstance(stream, StreamObject) and id(stream) not in self.sound_streams:
            check(stream)
            self.sound_streams.add(id(stream))


def _appearances(page: Any) -> Iterator[StreamObject]:
    """The drawing of each annotation and form field that is shown."""
    for reference in _get(page, "/Annots") or ():
        annotation = reference.get_object()
        if not isinstance(annotation, DictionaryObject) or (_get(annotation, "/F") or 0) & _HIDDEN:
            continue
        appearance = _needed(_get(annotation, "/AP"), "/N", "an annotation")
        if not isinstance(appearance, StreamObject):  # a check box has one for each state
            appearance = _needed(appearance, _get(annotation, "/AS"), "an annotation")
        if isinstance(appearance, StreamObject):
            yield appearance


def _key(name: bytes) -> str:
    """A name in a drawing, as pypdf spells it in a dictionary."""
    plain = _ESCAPED_BYTE.sub(lambda match: bytes.fromhex(match[1].decode()), name)
    for charset in NameObject.CHARSETS:
        with suppress(UnicodeError):
            return plain.decode(charset)
    return plain.decode("latin-1")


def _get(holder: Any, key: str) -> Any:
    """An entry that may be absent."""
    value = holder[key] if isinstance(holder, DictionaryObject) and key in holder else None
    return None if isinstance(value, NullObject) else value


def _needed(holder: Any, key: str, what: str) -> Any:
    """An entry that may be absent, but must not point at an object that is lost."""
    is_there = isinstance(holder, DictionaryObject) and key in holder
    return _follow(holder.raw_get(key), what) if is_there else None


def _follow(value: Any, what: str) -> Any:
    if isinstance(value, IndirectObject):
        try:
            value = value.get_object()
        except (LimitReachedError, MemoryError):
            raise
        except Exception:
            value = None
        if value is None:
            raise DecodeError(f"the PDF is damaged: the page has lost {what}")
    return None if isinstance(value, NullObject) else value
