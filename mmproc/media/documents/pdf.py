"""A PDF that is checked to be whole and within the limits, and every call into PDFium.

PDFium is not thread-safe, even between documents, so one lock covers all of it. Its objects are closed here,
under that lock, and never left for the garbage collector to close on some other thread.
"""

from __future__ import annotations

import atexit
import ctypes
import io
import math
import os
import re
import sys
import time
import unicodedata
import zlib
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
import pypdfium2
from pypdfium2 import raw

from mmproc.errors import DecodeError
from mmproc.forks import ForkSafeLock, after_fork
from mmproc.kernel.layout import Pixels, Size
from mmproc.limits import Limits
from mmproc.lru import Lru
from mmproc.media.decode_options import PDF_PASSWORD, DecodeOptions
from mmproc.media.failures import Damage
from mmproc.media.sources.base import Encoded

if TYPE_CHECKING:
    from mmproc.media.documents.pdf_objects import OutsideFonts, PdfObjects

Region = tuple[float, float, float, float]
"""Left, top, right and bottom, as fractions of a page as it is shown."""
WHOLE_PAGE: Region = (0, 0, 1, 1)

_CUT_SHORT = "the PDF is truncated: its data ends early"

_POINTS_PER_INCH = 72
_PAGES_PER_OPENING = 100  # PDFium keeps every object that it has read, a scan's images too, until it closes
_DRAW_FLAGS = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER  # annotations, and RGB rather than BGR
_TAIL_BYTES = 1 << 16
_PADDING_BYTES = 1024  # beyond this, readers do not look for the index, and guess at it instead
_OBJECT = re.compile(rb"\d \d{1,5} obj")
_OBJECT_STREAM = re.compile(rb"/ObjStm\b.*?stream\r?\n", re.DOTALL)
_MAX_SEARCHED_BYTES = 4 << 20  # a larger file is mostly pictures, which pypdf passes over and a search reads
_INDEX_MARK = b"startxref"
_LINE_END_HYPHEN = re.compile("[\x02\ufffe]\\s*")  # PDFium's marks for one
_MOST_PLACED_CHARACTERS = 50_000  # five dense pages; each takes two calls into PDFium
_FINE_GRID = 100_000  # PDFium maps only whole pixels to a page's points
_OWN_FONTS = "Chrom"  # how the family of each font that is built into PDFium starts
_ABSENT_FONT = (
    "the page has text in the font {!r}, which is not embedded and was not found here; "
    "install it, or for Chinese, Japanese and Korean `apt install fonts-noto-cjk`"
)
_GLYPH_NUMBERS = (
    "the page has text in the font {!r}, which is not embedded, and gives numbers of glyphs for its letters; "
    "PDFium draws other letters even if the font is installed, so save the PDF again with its fonts embedded"
)
_XFA = (
    "the PDF is a dynamic XFA form, whose pages hold only a notice; "
    "print it to a new PDF from Adobe Reader or Firefox"
)
_PORTFOLIO = (
    "the PDF is a portfolio, whose pages are only a cover; "
    "take out the files that are attached to it, as `pdfdetach -saveall` does"
)


class Word(NamedTuple):
    """Letters of a text layer that stand together."""

    text: str
    box: tuple[float, float, float, float]
    """Its least x and y, and its greatest, in points of the page's own space."""


class Pdf:
    """The pages of a PDF, counted from 0. It holds no open file, and any thread may use it."""

    renderer = f"pdfium {pypdfium2.PDFIUM_INFO.build}, checked"
    """For cache keys. A page that was stored with no checks may be blank."""

    def __init__(self, source: Encoded, options: DecodeOptions, limits: Limits) -> None:
        self._source = source
        self._limits = limits
        self._damage = Damage(allowed=options.allow_damaged)
        self.losses = self._damage.losses
        with _opened(source) as document:
            self.page_count = len(document.pdf)
            if document.is_cut_short:
                self._damage.report(_CUT_SHORT)
        limits.check("max_frames", self.page_count, "too many pages")

    def size(self, page: int, dpi: float) -> Size:
        """In pixels, once the page is cropped and turned. Its content is not read.

        A part of a pixel counts as a whole one, unless it is only an error of rounding.
        """
        with _opened(self._source) as document, _refusing_a_lost_page():
            sides, unit = document.pdf.get_page_size(page), document.user_unit(page)
        width, height = (max(math.ceil(round(side * unit * dpi / _POINTS_PER_INCH, 2)), 1) for side in sides)
        return width, height

    def draw(self, page: int, size: Size, region: Region = WHOLE_PAGE) -> Pixels:
        """The page or a region of it on white, with annotations and form fields, stretched to fill `size`.

        Refuses a page that cannot be shown whole, or with `allow_damaged` adds the cause to `losses`.
        """
        what = f"too many pixels in a page drawn at {size[0]}x{size[1]}; lower its dpi"
        self._limits.check("max_image_pixels", math.prod(size), what)
        with _opened(self._source) as document, _refusing_a_lost_page():
            objects = document.objects
            started = time.monotonic()
            document.pages_drawn += 1
            fonts = None
            try:
                fonts = objects.check_page(page, lambda: self._limits.check_decode_time(started))
            except DecodeError as error:
                self._damage.report(str(error))
            with closing(document.pdf[page]) as loaded:
                pixels = self._render(document, loaded, size, region, started)
                if fonts and (fonts.simple or fonts.composite) and (cause := _lacking_font(loaded, fonts)):
                    self._damage.report(cause)
        self._source.check_unchanged()
        return pixels

    def text(self, page: int, region: Region = WHOLE_PAGE) -> str:
        """The text layer of a page or a region, on one line, with words joined that a line's end had split.

        It is in the order in which the file draws it, and includes the invisible text that OCR leaves.
        """
        with self._text_layer(page) as layer:
            text = layer.get_text_bounded(*_in_points(layer.page, region))
        return " ".join(_LINE_END_HYPHEN.sub("", text).split())

    def words(self, page: int) -> list[Word]:
        """The text layer's words, in the same order. A wide gap ends one too, as between a table's cells."""
        words: list[list[Word]] = [[]]  # each as its letters
        with self._text_layer(page) as layer:
            for index in range(min(layer.count_chars(), _MOST_PLACED_CHARACTERS)):
                text = chr(min(raw.FPDFText_GetUnicode(layer, index), sys.maxunicode))
                letter = Word(text, layer.get_charbox(index))
                if words[-1] and (text.isspace() or _lie_apart(words[-1][-1], letter)):
                    words.append([])
                if not text.isspace():
                    words[-1].append(letter)
        return [_joined(letters) for letters in words if letters]

    @contextmanager
    def _text_layer(self, page: int) -> Iterator[Any]:
        with (
            _opened(self._source) as document,
            _refusing_a_lost_page(),
            closing(document.pdf[page]) as loaded,
            closing(loaded.get_textpage()) as layer,
        ):
            document.pages_drawn += 1  # which holds as many objects
            yield layer

    def has_images(self, page: int) -> bool:
        """Whether a page draws any bitmap, which may show text that the text layer lacks."""
        with (
            _opened(self._source) as document,
            _refusing_a_lost_page(),
            closing(document.pdf[page]) as loaded,
        ):
            return any(True for _ in loaded.get_objects(filter=[raw.FPDF_PAGEOBJ_IMAGE]))

    def _render(self, document: _Document, page: Any, size: Size, region: Region, started: float) -> Pixels:
        width, height = size
        pixels = np.full((height, width, 3), 255, np.uint8)
        memory = ctypes.c_void_p(pixels.ctypes.data)
        bitmap = raw.FPDFBitmap_CreateEx(width, height, raw.FPDFBitmap_BGR, memory, 3 * width)
        if not bitmap:
            raise MemoryError
        left, top, right, bottom = region
        whole_width, whole_height = round(width / (right - left)), round(height / (bottom - top))
        corner, further_turn = (-round(left * whole_width), -round(top * whole_height)), 0
        placement = (bitmap, page, *corner, whole_width, whole_height, further_turn, _DRAW_FLAGS)
        try:
            pause = _pause_at(started + self._limits.max_decode_seconds)
            status = raw.FPDF_RenderPageBitmap_Start(*placement, pause)
            self._limits.check_decode_time(started)
            if status != raw.FPDF_RENDER_DONE:
                raise DecodeError("the PDF is damaged: the page cannot be drawn")
            if document.pdf.formenv:
                raw.FPDF_FFLDraw(document.pdf.formenv, *placement)
        finally:
            raw.FPDF_RenderPage_Close(page)
            raw.FPDFBitmap_Destroy(bitmap)
        return pixels


class _Document:
    """An open PDF, which reads its file as it needs to."""

    def __init__(self, source: Encoded, password: str | None) -> None:
        self.pages_drawn = 0
        with ExitStack() as stack:
            file = stack.enter_context(source.open())
            end = _find_end(file, source.size)
            self.is_cut_short = end is None
            file.seek(0)
            if end is not None and end + _PADDING_BYTES < source.size:
                file = io.BytesIO(file.read(end))
            self._file, self._size = file, source.size
            pdf, self._password = _unlock(file, password, is_cut_short=self.is_cut_short)
            self.pdf = stack.enter_context(closing(pdf))
            if self.pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
                raise DecodeError(_XFA)
            if self.pdf.count_attachments() and self.objects.is_portfolio():
                raise DecodeError(_PORTFOLIO)
            self.pdf.init_forms()
            self._opened = stack.pop_all()

    def close(self) -> None:
        self._opened.close()

    @cached_property
    def objects(self) -> PdfObjects:
        """Loading pypdf and parsing with it take far longer than counting tokens, which seldom needs them."""
        from mmproc.media.documents.pdf_objects import PdfObjects

        objects = PdfObjects(self._file, self._password)
        if not objects.is_readable:  # PDFium forgives more, and its copy has a sound index
            with suppress(pypdfium2.PdfiumError):
                self.pdf.save(copy := io.BytesIO(), flags=raw.FPDF_REMOVE_SECURITY)
                return PdfObjects(copy, self._password)
        return objects

    def user_unit(self, page: int) -> float:
        """The points in one unit of the page's sizes."""
        return self.objects.user_unit(page) if self._may_have_units else 1

    @cached_property
    def _may_have_units(self) -> bool:
        self._file.seek(0)
        return self._size > _MAX_SEARCHED_BYTES or _may_state_a_unit(self._file.read())


def _find_end(file: BinaryIO, size: int) -> int | None:
    """About where the PDF ends and any padding starts, or None if it is cut short.

    PDFium rebuilds a cut file without a word, and leaves blank what is missing. A whole file says where
    its index is, after its last object.
    """
    for start in reversed(range(0, size, _TAIL_BYTES)):
        file.seek(start)
        before, mark, rest = file.read(_TAIL_BYTES + len(_INDEX_MARK)).rpartition(_INDEX_MARK)
        if _OBJECT.search(rest):
            return None
        if mark:
            return start + len(before) + 64  # room for the index's offset, and "%%EOF"
    return None


def _unlock(file: BinaryIO, password: str | None, *, is_cut_short: bool) -> tuple[Any, str | None]:
    """The document, and the password that it took. One that only restricts printing opens with none."""
    for attempt in dict.fromkeys([None, password]):
        try:
            return pypdfium2.PdfDocument(file, attempt), attempt
        except pypdfium2.PdfiumError as error:
            if error.err_code == raw.FPDF_ERR_SECURITY:
                raise DecodeError("the PDF is encrypted in a way that is not supported") from None
            if error.err_code != raw.FPDF_ERR_PASSWORD or is_cut_short:
                raise DecodeError(
                    _CUT_SHORT if is_cut_short else "the PDF is damaged, or has no pages"
                ) from None
    if password:
        raise DecodeError("the PDF is encrypted, and the password that was given does not open it")
    raise DecodeError(
        f"the PDF is encrypted and needs a password; set {PDF_PASSWORD}, or pass --pdf-password"
    )


def _may_state_a_unit(data: bytes) -> bool:
    """False only if the word `UserUnit` is nowhere in the file, its deflated streams of objects included."""
    if b"UserUnit" in data or b"/Encrypt" in data:
        return True
    for match in _OBJECT_STREAM.finditer(data):
        settings = data[data.rfind(b"obj", 0, match.start()) : match.end()]
        packed = data[match.end() : data.find(b"endstream", match.end())]
        inflater = zlib.decompressobj()
        try:
            objects = inflater.decompress(packed, _MAX_SEARCHED_BYTES)
        except zlib.error:
            return True
        if b"UserUnit" in objects or b"Predictor" in settings or not inflater.eof:
            return True
    return False


_documents = Lru[Hashable, _Document](max_items=4)
_lock = ForkSafeLock()


def _close_all() -> None:
    with _lock:
        for document in _documents.clear():
            document.close()


atexit.register(_close_all)
after_fork(_close_all)  # a child would share each file's position with its parent


@contextmanager
def _opened(source: Encoded) -> Iterator[_Document]:
    password = os.environ.get(PDF_PASSWORD) or None
    key = source.identity(), password
    with _lock:
        document = _documents.get(key)
        if document is not None and document.pages_drawn >= _PAGES_PER_OPENING:
            _documents.discard(key)
            document.close()
            document = None
        if document is None:
            document = _Document(source, password)
            for evicted in _documents.put(key, document).values():
                evicted.close()
        yield document


@contextmanager
def _refusing_a_lost_page() -> Iterator[None]:
    try:
        yield
    except pypdfium2.PdfiumError:
        raise DecodeError("the PDF is damaged: the page cannot be read") from None


def _lie_apart(one: Word, other: Word) -> bool:
    """Whether the gap between two letters is larger than either."""
    a, b = one.box, other.box
    gap = max(b[0] - a[2], a[0] - b[2], b[1] - a[3], a[1] - b[3])
    return gap > max(a[2] - a[0], a[3] - a[1], b[2] - b[0], b[3] - b[1])


def _joined(letters: list[Word]) -> Word:
    lefts, bottoms, rights, tops = zip(*(letter.box for letter in letters), strict=True)
    return Word(
        "".join(letter.text for letter in letters), (min(lefts), min(bottoms), max(rights), max(tops))
    )


def _in_points(page: Any, region: Region) -> tuple[float, float, float, float]:
    """A region's left, bottom, right and top in the page's own space, which may be cropped and turned."""
    xs, ys = [], []
    for corner in (region[:2], region[2:]):
        x, y = ctypes.c_double(), ctypes.c_double()
        on_grid = (round(fraction * _FINE_GRID) for fraction in corner)
        raw.FPDF_DeviceToPage(page, 0, 0, _FINE_GRID, _FINE_GRID, 0, *on_grid, x, y)
        xs.append(x.value)
        ys.append(y.value)
    return min(xs), min(ys), max(xs), max(ys)


def _pause_at(deadline: float) -> Any:
    """What PDFium asks, between the objects that it draws, whether to stop."""
    pause = raw.IFSDK_PAUSE(version=1)
    pause.NeedToPauseNow = type(pause.NeedToPauseNow)(lambda _: time.monotonic() > deadline)
    return pause


def _lacking_font(page: Any, fonts: OutsideFonts) -> str | None:
    """The cause, if PDFium has left out visible letters or digits, or drawn them as others.

    This alters the loaded page, so it comes after drawing.
    """
    _widen_empty_text(page)
    checked = set()
    with closing(page.get_textpage()) as text:
        for index in range(text.count_chars()):
            code = raw.FPDFText_GetUnicode(text.raw, index)
            is_unknown = fonts.composite and raw.FPDFText_HasUnicodeMapError(text.raw, index) == 1
            if not is_unknown and (code < 128 or not _carries_meaning(code)):
                continue
            run = raw.FPDFText_GetTextObject(text.raw, index)
            if not _is_visible_in_outside_font(run):
                continue
            font = raw.FPDFTextObj_GetFont(run)
            if (glyph := (ctypes.addressof(font.contents), code)) in checked:
                continue
            checked.add(glyph)
            name = _font_name(raw.FPDFFont_GetBaseFontName, font)
            if is_unknown and _font_name(raw.FPDFFont_GetFamilyName, font).startswith(_OWN_FONTS):
                return _GLYPH_NUMBERS.format(name)
            if not is_unknown and not raw.FPDFFont_GetGlyphPath(font, code, 12):
                return _ABSENT_FONT.format(name)
    return None


def _widen_empty_text(page: Any) -> None:
    """PDFium lists no text that has no width, as a lone missing glyph has. An outline gives it some."""
    for run in page.get_objects(filter=[raw.FPDF_PAGEOBJ_TEXT]):
        left, _, right, _ = run.get_bounds()
        if right - left < 0.01 and _is_visible_in_outside_font(run.raw):
            raw.FPDFTextObj_SetTextRenderMode(run.raw, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(run.raw, 1)
            raw.FPDFPageObj_Transform(run.raw, 1, 0, 0, 1, 0, 0)  # so that it is measured again


def _is_visible_in_outside_font(run: Any) -> bool:
    """The text that OCR lays over a scan is invisible."""
    if not run or raw.FPDFTextObj_GetTextRenderMode(run) == raw.FPDF_TEXTRENDERMODE_INVISIBLE:
        return False
    return bool(raw.FPDFFont_GetIsEmbedded(raw.FPDFTextObj_GetFont(run)) == 0)


def _carries_meaning(code: int) -> bool:
    """Letters, digits and currency signs. A lost bullet is not worth a refusal."""
    return code <= sys.maxunicode and unicodedata.category(chr(code)).startswith(("L", "N", "Sc"))


def _font_name(getter: Any, font: Any) -> str:
    name = ctypes.create_string_buffer(256)
    getter(font, name, len(name))
    return name.value.decode(errors="replace")
