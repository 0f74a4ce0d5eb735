"""Each name that Pillow does not promise still does what mmproc uses it for."""

import ctypes
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageFile

from mmproc import load_image
from mmproc.errors import DecodeError
from mmproc.media import pillow_internals as internals
from mmproc.media.pillow_internals import refusing_damage
from tests.media.pictures import card, encode, png_chunk

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="not every build of Pillow exports libtiff")


def opened(kind, **options):
    return Image.open(io.BytesIO(encode(card(), kind, **options)))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "JPEG"])
def test_an_image_is_unloaded_until_it_is_loaded(kind):
    image = opened(kind)
    assert internals.is_unloaded(image)
    image.load()
    assert not internals.is_unloaded(image)
    assert not internals.is_unloaded(card())


def test_an_image_holds_its_file_until_it_is_closed():
    file = io.BytesIO(encode(card(), "PNG"))
    with Image.open(file) as image:
        assert internals.file_of(image) is file
        assert not internals.has_lost_its_file(image)
    assert internals.has_lost_its_file(image)


def test_a_webp_loads_with_alpha():
    image = opened("WEBP", lossless=True)
    assert image.mode == "RGB"
    internals.load_with_alpha(image)
    assert np.array_equal(image, card().convert("RGBA"))


def test_an_allocated_tiff_loads_past_pillows_limit(monkeypatch):
    plain, allocated = opened("TIFF"), opened("TIFF")
    internals.allocate(allocated, allocated.size)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    with pytest.raises(Image.DecompressionBombError):
        plain.load()
    assert np.array_equal(allocated, card())


@pytest.mark.parametrize("kind", ["PNG", "BMP", "JPEG"])
def test_the_end_of_the_data_is_heard(kind, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode(card(), kind)
    data = data[: len(data) * 3 // 4]
    if kind == "PNG":  # whole chunks that hold too little
        data = data[:33] + png_chunk(b"IDAT", data[41:]) + png_chunk(b"IEND", b"")
    whole, cut, heard = opened(kind), Image.open(io.BytesIO(data)), []
    internals.on_end_of_data(whole, lambda: heard.append("whole"))
    internals.on_end_of_data(cut, lambda: heard.append("cut"))
    whole.load()
    cut.load()
    assert heard == ["cut"]


def libtiff_handler():
    """The address of libtiff's error handler. Setting one is the only way to read it."""
    set_handler = internals.libtiff_function("TIFFSetErrorHandler")
    set_handler.argtypes, set_handler.restype = [ctypes.c_void_p], ctypes.c_void_p
    address = set_handler(None)
    set_handler(address)
    return address


def damaged_fax():
    data = bytearray(encode(card().convert("1"), "TIFF", compression="group4"))
    data[40:240] = np.random.default_rng(0).bytes(200)
    return bytes(data)


@linux_only
def test_pillow_alone_passes_a_damaged_fax_off_as_whole():
    """If this fails, Pillow refuses such a file itself, and the handler may no longer be needed."""
    assert np.asarray(Image.open(io.BytesIO(damaged_fax()))).shape == (112, 168)


@linux_only
def test_importing_leaves_libtiffs_handler_alone():
    script = """
import ctypes
from mmproc.media.pillow_internals import libtiff_function
set_handler = libtiff_function("TIFFSetErrorHandler")
set_handler.restype = ctypes.c_void_p
set_handler(None)
import mmproc.media.images.tiff
print(set_handler(None))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "None"


@linux_only
def test_threads_hear_only_their_own_damage_and_give_the_handler_back(capfd):
    def is_refused(data):
        try:
            load_image(data)
        except DecodeError:
            return True
        return False

    before = libtiff_handler()
    files = [damaged_fax(), encode(card().convert("1"), "TIFF", compression="group4")]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(is_refused, files * 50)) == [True, False] * 50
    assert not capfd.readouterr().err
    assert libtiff_handler() == before


@linux_only
def test_another_threads_own_use_of_pillow_is_as_it_was(capfd):
    with refusing_damage(), ThreadPoolExecutor(1) as pool:
        pool.submit(Image.open(io.BytesIO(damaged_fax())).load).result()
    assert "Fax4Decode" in capfd.readouterr().err
