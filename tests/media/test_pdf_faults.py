"""A page that would come out blank or wrong is refused with its cause, and its sound twin is drawn."""

import base64
import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pypdf
import pytest
import typer
from PIL import Image

from mmproc import Limits, MediaPolicy, load_image
from mmproc.cli import flags
from mmproc.errors import DecodeError, LimitError, MediaWarning
from mmproc.media import DecodeOptions, open_image, open_source
from tests.media.pdfs import RED_CORNER, pdf, stream
from tests.media.pictures import encode

NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (64, 96, 3), dtype=np.uint8))
DRAWING = zlib.compress(" ".join([RED_CORNER, *(f"{n} 0 1 1 re f" for n in range(99))]).encode())
RGB = "/ColorSpace /DeviceRGB /BitsPerComponent 8"
FLATE = "/Filter /FlateDecode"
FORM = "/Subtype /Form /BBox [0 0 216 144]"


def fax():
    tiff = Image.open(io.BytesIO(data := encode(NOISE.convert("1"), "TIFF", compression="group4")))
    return data[tiff.tag_v2[273][0] :][: tiff.tag_v2[279][0]]


SCANS = {
    "JPEG": (encode(NOISE, "JPEG"), f"{RGB} /Filter /DCTDecode"),
    "progressive": (encode(NOISE, "JPEG", progressive=True), f"{RGB} /Filter /DCTDecode"),
    "CMYK": (
        encode(NOISE.convert("CMYK"), "JPEG"),
        "/ColorSpace /DeviceCMYK /Decode [1 0 1 0 1 0 1 0] /BitsPerComponent 8 /Filter /DCTDecode",
    ),
    "JPEG 2000": (encode(NOISE, "JPEG2000"), f"{RGB} /Filter /JPXDecode"),
    "deflated": (zlib.compress(NOISE.tobytes()), f"{RGB} {FLATE}"),
    "raw": (NOISE.tobytes(), RGB),
    "fax": (
        fax(),
        "/ColorSpace /DeviceGray /BitsPerComponent 1 /Filter /CCITTFaxDecode "
        "/DecodeParms << /K -1 /Columns 96 >>",
    ),
}


def cut(data):
    return data[: len(data) // 2]


def zeroed(data):
    return data[:20] + bytes(24) + data[44:]


def scanned(data, entries, contents=("216 0 0 144 0 0 cm /I Do",)):
    picture = stream(data, f"/Subtype /Image /Width 96 /Height 64 {entries}")
    return pdf(contents, page="/Resources << /XObject << /I 3 0 R >> >>", objects=[picture])


def drawn(data, entries=FLATE, place="page"):
    if place == "page":
        return pdf([""], objects=[stream(data, entries)]).replace(b"/Contents 5", b"/Contents 3")
    form = stream(data, f"{FORM} {entries}")
    if place == "form":
        return pdf(["/A#20b Do"], page="/Resources << /XObject << /A#20b 3 0 R >> >>", objects=[form])
    stamp = "<< /Subtype /Stamp /Rect [0 0 216 144] /AP << /N 3 0 R >> >>"
    return pdf([""], page=f"/Annots [{stamp}]", objects=[form])


@pytest.mark.parametrize("kind", SCANS)
def test_a_cut_scan_is_refused(kind):
    data, entries = SCANS[kind]
    assert load_image(scanned(data, entries))[-40:].std() > 10
    with pytest.raises(DecodeError, match="scan or picture on the page is cut"):
        load_image(scanned(cut(data), entries))


@pytest.mark.parametrize("place", ["page", "form", "annotation"])
@pytest.mark.parametrize("damage", [cut, zeroed])
def test_a_damaged_drawing_is_refused(place, damage):
    assert tuple(load_image(drawn(DRAWING, place=place))[0, 0]) == (255, 0, 0)
    with pytest.raises(DecodeError, match="drawing instructions"):
        load_image(drawn(damage(DRAWING), place=place))


@pytest.mark.parametrize(
    "data",
    [
        pdf().replace(b"/Contents 4", b"/Contents 9"),
        pdf(["/I Do"], page="/Resources << /XObject << /I 9 0 R >> >>"),
        pdf(["/I Do"], page="/Resources 9 0 R"),
        pdf(["/I Do"]),
        drawn(zeroed(zlib.decompress(DRAWING)), ""),
        drawn(DRAWING, ""),
        drawn(base64.a85encode(cut(DRAWING)) + b"~>", "/Filter [/ASCII85Decode /FlateDecode]"),
        scanned(bytes(500), SCANS["JPEG"][1]),
    ],
    ids=["drawing", "picture", "resources", "name", "zeroed", "filter", "two filters", "no JPEG"],
)
def test_what_a_page_has_lost_is_refused(data):
    with pytest.raises(DecodeError, match="PDF is damaged"):
        load_image(data)


def test_quirks_are_not_damage():
    flusher = zlib.compressobj()
    never_ended = flusher.compress(RED_CORNER.encode()) + flusher.flush(zlib.Z_SYNC_FLUSH)
    for data in (
        drawn(DRAWING[:-4]),
        drawn(DRAWING + b"\r\n"),
        drawn(never_ended),
        pdf([f"{RED_CORNER} % \xe9\nBT (a (b) /I Do \xff\\)) Tj ET"]),
    ):
        assert tuple(load_image(data)[0, 0]) == (255, 0, 0)
    assert load_image(pdf([""])).min() == 255


def test_damage_spares_the_pages_that_do_not_use_it_and_may_be_allowed():
    data = scanned(cut(SCANS["JPEG"][0]), SCANS["JPEG"][1], [RED_CORNER, "216 0 0 144 0 0 cm /I Do"])
    assert tuple(load_image(data, page=0)[0, 0]) == (255, 0, 0)
    with pytest.warns(MediaWarning, match="scan or picture"):
        assert load_image(data, page=1, allow_damaged=True)[:20].std() > 10
    with pytest.raises(DecodeError):
        load_image(data, page=1)


def written(text, encoding="UniGB-UCS2-H", ordering="GB1", mode=0):
    font = (
        f"<< /Type /Font /Subtype /Type0 /BaseFont /Absent /Encoding /{encoding} /DescendantFonts [<< "
        "/Subtype /CIDFontType2 /BaseFont /Absent /FontDescriptor << /FontName /Absent /Flags 6 >> "
        f"/CIDSystemInfo << /Registry (Adobe) /Ordering ({ordering}) /Supplement 2 >> >>] >>"
    )
    content = f"BT {mode} Tr /F 30 Tf 20 40 Td <{text.encode('utf-16-be').hex()}> Tj ET"
    return pdf([content], page=f"/Resources << /Font << /F {font} >> >>")


@pytest.mark.parametrize("text", ["发票金额", "发"])
def test_text_is_drawn_or_its_font_is_asked_for(text):
    try:
        outcome = "drawn" if load_image(written(text)).min() < 100 else "blank"
    except DecodeError as error:
        outcome = str(error)
    assert outcome == "drawn" or ("'Absent'" in outcome and "fonts-noto-cjk" in outcome)


def test_an_absent_font_matters_only_where_it_shows():
    assert load_image(written("Total 12")).min() < 100
    assert load_image(written("发票", mode=3)).min() == 255
    with pytest.raises(DecodeError, match="font 'Absent'"):  # numbers of glyphs, which would be other letters
        load_image(written("$%&", "Identity-H", "Identity"))


def test_glyph_numbers_are_not_blamed_on_a_font_that_is_installed():
    data = written("+HOOR", "Identity-H", "Identity").replace(b"/Absent", b"/DejaVuSans")
    with pytest.raises(DecodeError, match="with its fonts embedded") as refusal:
        load_image(data)
    assert "install it" not in str(refusal.value)


def test_a_pdf_that_only_pdfium_opens_is_checked_too():
    def with_odd_trailer(data):
        return data.replace(b"startxref\n", b"startxref\nx")

    with pytest.raises(Exception):  # noqa: B017 - its type differs between pypdf's releases
        pypdf.PdfReader(io.BytesIO(with_odd_trailer(drawn(DRAWING))))
    assert np.array_equal(load_image(with_odd_trailer(drawn(DRAWING))), load_image(drawn(DRAWING)))
    for damaged in (drawn(cut(DRAWING)), scanned(cut(SCANS["JPEG"][0]), SCANS["JPEG"][1])):
        with pytest.raises(DecodeError, match="cut or corrupt"):
            load_image(with_odd_trailer(damaged))


def test_a_placeholder_is_not_the_document():
    form = "/AcroForm << /Fields [] /XFA 3 0 R >>"
    attached = "/Names << /EmbeddedFiles << /Names [(a) << /F (a) /EF << /F 3 0 R >> >>] >> >>"
    for sound, mark, cause in (
        (form, "/NeedsRendering true", "XFA"),
        (attached, "/Collection <<>>", "portfolio"),
    ):
        assert load_image(pdf(catalog=sound, objects=[stream("<x/>")])).min() == 0
        with pytest.raises(DecodeError, match=cause):
            load_image(pdf(catalog=f"{sound} {mark}", objects=[stream("<x/>")]))


def test_a_page_s_unit_is_honoured():
    in_inches = pdf(["1 0 0 rg 0 1 1 1 re f"], size=(3, 2), page="/UserUnit 72")
    assert np.array_equal(load_image(in_inches), load_image(pdf()))


def packed(page):
    """A blank page of 3 by 2 units, whose objects all lie in a deflated stream."""
    bodies = ["<< /Type /Catalog /Pages 2 0 R >>", "<< /Type /Pages /Kids [3 0 R] /Count 1 >>"]
    bodies.append(f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 3 2] {page} >>")
    objects = "1 0 2 100 3 200".ljust(100) + "".join(body.ljust(100) for body in bodies)
    text = "%PDF-1.7\n4 0 obj\n"
    text += stream(zlib.compress(objects.encode()), f"/Type /ObjStm /N 3 /First 100 {FLATE}") + "\nendobj\n"
    rows = [(0, 0, 0), (2, 4, 0), (2, 4, 1), (2, 4, 2), (1, 9, 0), (1, len(text), 0)]
    entries = b"".join(struct.pack(">BHB", *row) for row in rows)
    index = stream(entries, "/Type /XRef /Size 6 /W [1 2 1] /Root 1 0 R")
    return f"{text}5 0 obj\n{index}\nendobj\nstartxref\n{len(text)}\n%%EOF\n".encode("latin-1")


def test_a_unit_is_found_among_packed_objects():
    assert b"UserUnit" not in packed("/UserUnit 72")
    assert load_image(packed("/UserUnit 72"), dpi=72).shape == (144, 216, 3)


def test_measuring_a_plain_page_does_not_load_pypdf():
    script = """
import sys
from mmproc import Limits, media
source = media.open_source(sys.stdin.buffer.read(), media.MediaPolicy(), Limits())
print(media.open_image(source, media.DecodeOptions(), Limits(), dpi=72).size, "pypdf" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", script], input=packed(""))
    assert output.strip() == b"(3, 2) False"


def test_a_huge_page_is_limited_by_the_size_that_it_is_drawn_at():
    source = open_source(pdf(size=(14400, 14400)), MediaPolicy(), Limits())
    reader = open_image(source, DecodeOptions(), Limits())
    assert reader.decode(at_least=(100, 100)).shape == (100, 100, 3)
    with pytest.raises(LimitError, match="40000x40000; lower its dpi"):
        reader.decode()


def locked(data, password, algorithm):
    writer = pypdf.PdfWriter(clone_from=io.BytesIO(data))
    spelt = password.encode() if algorithm == "AES-256" else password  # pypdf 6.0 would use Latin-1
    writer.encrypt(spelt, "owner", algorithm=algorithm)
    writer.write(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("algorithm", ["RC4-128", "AES-128", "AES-256"])
def test_a_password_comes_from_the_environment(algorithm, monkeypatch):
    data = locked(drawn(DRAWING), "sésame", algorithm)
    monkeypatch.setenv("MMPROC_PDF_PASSWORD", "sésame")
    for opens in (data, drawn(DRAWING), locked(drawn(DRAWING), "", algorithm)):
        assert np.array_equal(load_image(opens), load_image(drawn(DRAWING)))
    with pytest.raises(DecodeError, match="drawing instructions"):
        load_image(locked(drawn(cut(DRAWING)), "sésame", algorithm))
    monkeypatch.setenv("MMPROC_PDF_PASSWORD", "hunter2")
    with pytest.raises(DecodeError, match="does not open it") as refusal:
        load_image(data)
    assert "hunter2" not in str(refusal.value)
    monkeypatch.delenv("MMPROC_PDF_PASSWORD")
    with pytest.raises(DecodeError, match="MMPROC_PDF_PASSWORD"):
        load_image(data)


def test_the_flag_sets_the_password_and_hides_it_from_the_command(monkeypatch):
    monkeypatch.setenv("MMPROC_PDF_PASSWORD", "")
    data, seen = locked(pdf(), "hunter2", "AES-128"), []

    def command(password: flags.PdfPassword = None):
        seen.append((password, load_image(data).shape))

    (app := typer.Typer()).command()(command)
    app(["--pdf-password", "hunter2"], standalone_mode=False)
    assert seen == [(None, (400, 600, 3))]
