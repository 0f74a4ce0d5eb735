"""PDFs and TIFFs of several pages."""

import io
import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pypdfium2
import pytest
import tifffile
from PIL import Image

from mmproc import Limits, MediaPolicy, load_image
from mmproc.errors import DecodeError, LimitError, OptionError
from mmproc.media import DecodeOptions, choose_pages, count_pages, open_image, open_source
from mmproc.media.sources import files
from tests.media.pdfs import RED_CORNER, greys, pdf, stream
from tests.media.pictures import encode

RED, BLUE = (255, 0, 0), (0, 0, 255)


def source(value):
    return open_source(value, MediaPolicy(), Limits(), "image")


def count(value):
    return count_pages(source(value), DecodeOptions(), Limits())


def corner(dpi=72):
    pixels = np.full((2 * dpi, 3 * dpi, 3), 255, np.uint8)
    pixels[:dpi, :dpi] = RED
    return pixels


def scan(pages, **options):
    first, *others = (Image.new("L", (20 + n, 10), n) for n in range(pages))
    return encode(first, "TIFF", save_all=True, append_images=others, **options)


def test_a_page_is_drawn_on_white_at_a_dpi():
    assert np.array_equal(load_image(pdf(), dpi=144), corner(144))
    assert load_image(pdf(size=(612, 792))).shape == (2200, 1700, 3)
    assert load_image(pdf(size=(595.276, 841.89))).shape == (2339, 1654, 3)  # as pdftoppm has A4
    with pytest.raises(OptionError, match="dpi applies only to a PDF"):
        load_image(scan(1), dpi=100)


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_page_is_cropped_and_turned(turns):
    data = pdf(page=f"/Rotate {90 * turns} /CropBox [36 0 216 108]")
    assert np.array_equal(load_image(data, dpi=72), np.rot90(corner()[36:, 36:], -turns))


def test_annotations_and_form_fields_are_drawn():
    blue = stream("0 0 1 rg 0 0 72 72 re f", "/Subtype /Form /BBox [0 0 72 72]")
    stamp = "<< /Type /Annot /Subtype /Stamp /Rect [72 72 144 144] /AP << /N 3 0 R >> >>"
    field = (
        "<< /Type /Annot /Subtype /Widget /FT /Tx /T (a) /V (WWW) /DA (/Helv 30 Tf 0 g) /Rect [0 0 144 72] >>"
    )
    form = "/AcroForm << /Fields [5 0 R] /NeedAppearances true >>"
    pixels = load_image(pdf(page="/Annots [4 0 R 5 0 R]", catalog=form, objects=[blue, stamp, field]), dpi=72)
    assert (pixels[:72, 72:144] == BLUE).all()
    assert 0.02 < (pixels[72:, :144] < 128).mean() < 0.3  # the letters, on no highlight
    assert (pixels[80, 130] == 255).all()


def test_a_page_is_drawn_straight_at_a_smaller_size():
    reader = open_image(source(pdf()), DecodeOptions(), Limits())
    assert np.array_equal(reader.decode(at_least=(216, 144)), corner())
    assert reader.decode(at_least=(900, 600)).shape == (400, 600, 3)
    assert reader.variant != open_image(source(pdf()), DecodeOptions(), Limits(), dpi=100).variant


def test_threads_draw_pages_side_by_side():
    documents = [greys(40 + n) for n in range(6)]  # more than are kept open
    with ThreadPoolExecutor(8) as pool:
        seen = pool.map(lambda n: load_image(documents[n % 6], page=n % 40, dpi=20)[5, 5, 0], range(240))
        assert list(seen) == [n % 40 for n in range(240)]


LOCKED = f"<< /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >>"


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        (pdf(objects=[LOCKED], trailer="/Encrypt 3 0 R /ID [<00> <00>]"), DecodeError, "needs a password"),
        (greys(9)[:900], DecodeError, "PDF is truncated"),
        (pdf() + b"4 0 obj\n<< /Length 90 >>\nstream\n", DecodeError, "PDF is truncated"),
        (b"%PDF-1.7\nstartxref\n0\n%%EOF", DecodeError, "PDF is damaged"),
        (pdf([]), DecodeError, "no pages"),
        (pdf().replace(b"[3 0 R]", b"[9 0 R]"), DecodeError, "PDF is damaged"),
        (pdf(size=(14400, 14400)), LimitError, "40000x40000"),
    ],
    ids=["encrypted", "cut", "cut update", "no objects", "no pages", "lost page", "enormous"],
)
def test_a_bad_pdf_is_one_clear_error(data, error, message):
    with pytest.raises(error, match=message):
        load_image(data)


def test_what_viewers_forgive_in_a_pdf():
    for data in (
        b"Content-Type: application/pdf\r\n\r\n" + pdf(),
        pdf() + bytes(5000),
        pdf() + b"\xff" * 200_000,
        pdf()[:-6],
    ):
        assert np.array_equal(load_image(data, dpi=72), corner())


def test_limits_on_pages_and_time():
    for data in (greys(3), scan(3)):
        with pytest.raises(LimitError, match="too many pages"):
            load_image(data, limits=Limits(max_frames=2))
    with pytest.raises(LimitError, match="max_decode_seconds"):
        load_image(pdf([f"{RED_CORNER} " * 50_000]), dpi=2000, limits=Limits(max_decode_seconds=0.05))


@pytest.mark.parametrize(
    "data", [greys(3), scan(3), scan(3, compression="tiff_lzw")], ids=["PDF", "raw", "LZW"]
)
def test_pages_are_counted_and_never_left_out_in_silence(data, tmp_path):
    (path := tmp_path / "file").write_bytes(data)
    assert count(path) == 3
    with pytest.raises(OptionError, match=r"it has 3 pages.*`page`.*`document`"):
        load_image(path)
    with warnings.catch_warnings(action="error"):
        for value in (path, data):
            assert [load_image(value, page=n)[5, 5, 0] for n in range(3)] == [0, 1, 2]
    with pytest.raises(OptionError, match="no page 3"):
        load_image(path, page=3)


@pytest.mark.parametrize(
    "layout", [{}, {"bigtiff": True}, {"byteorder": ">"}, {"bigtiff": True, "byteorder": ">"}]
)
def test_a_thumbnail_is_no_page(layout):
    with tifffile.TiffWriter(file := io.BytesIO(), **layout) as tiff:
        for grey in (10, 20):
            tiff.write(np.full((32, 32), grey, np.uint8))
            tiff.write(np.zeros((8, 8), np.uint8), subfiletype=1)
    assert count(file) == 2
    assert np.array_equal(load_image(file, page=1), np.full((32, 32, 3), 20))


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_pil_image_of_several_pages_needs_one_chosen(is_loaded):
    image = Image.open(io.BytesIO(scan(3)))
    if is_loaded:
        image.load()
    for read in (load_image, count):
        with pytest.raises(OptionError, match=r"first of a TIFF's several pages.*copy\(\)"):
            read(image)
    assert load_image(image, page=0)[5, 5, 0] == load_image(image.copy())[5, 5, 0] == 0
    image.seek(2)
    assert load_image(image)[5, 5, 0] == 2

    with tifffile.TiffWriter(file := io.BytesIO()) as tiff:
        tiff.write(np.full((32, 32), 10, np.uint8))
        tiff.write(np.zeros((8, 8), np.uint8), subfiletype=1)
    with_thumbnail = Image.open(file)
    if is_loaded:
        with_thumbnail.load()
    assert np.array_equal(load_image(with_thumbnail), np.full((32, 32, 3), 10))


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
def test_a_cut_scan_fails_at_its_first_lost_page():
    data = scan(4, compression="tiff_lzw")
    cut = data[: tifffile.TiffFile(io.BytesIO(data)).pages[2].offset - 1]
    assert count(cut) == 3
    with pytest.raises(DecodeError, match="truncated"):
        load_image(cut, page=2)


def test_a_long_file_is_not_reopened_or_rehashed_for_each_page(tmp_path, monkeypatch):
    calls = []
    for module, name in ((pypdfium2, "PdfDocument"), (files, "blake3")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, real=real, name=name: calls.append(name) or real(*a))
    monkeypatch.setattr(files, "_COARSEST_TICK", -1)  # as if the file had been written a while ago
    (path := tmp_path / "long.pdf").write_bytes(greys(2000))
    for page in range(0, 2000, 40):
        with source(path) as opened:
            opened.digest()
            assert open_image(opened, DecodeOptions(), Limits(), page, 10).decode()[5, 5, 0] == page % 256
    assert sorted(calls) == ["PdfDocument", "blake3"]


def test_a_rewritten_pdf_is_read_anew(tmp_path):
    seen = []
    for content in (RED_CORNER, RED_CORNER.replace("1 0 0", "0 0 1")):
        (path := tmp_path / "a.pdf").write_bytes(pdf([content]))
        os.utime(path, (1, 1))
        seen.append((source(path).digest(), tuple(load_image(path)[0, 0])))
    assert [colour for _, colour in seen] == [RED, BLUE]
    assert seen[0][0] != seen[1][0]


def test_choosing_pages():
    for pages, chosen in [(None, range(8)), ("1-3,7", [0, 1, 2, 6]), (" 7 - , 2,7", [6, 7, 1]), (3, [2])]:
        assert choose_pages(pages, 8) == list(chosen)
    assert choose_pages([2, "4–5"], 8) == [1, 3, 4]
    assert choose_pages("2-999999999,12-", 3, clip=True) == [1, 2]
    for pages in ("", "0", "3-1", "2-0", "a", "1,,2", -1, 1.5, True, [], "9", "1-9", "9-"):
        with pytest.raises(OptionError, match="page"):
            choose_pages(pages, 8)
