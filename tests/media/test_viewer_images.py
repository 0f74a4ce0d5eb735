"""Stills that take more than decoding to look as they do in a viewer."""

import io
import os
import struct
import subprocess
import sys

import numpy as np
import pillow_jxl  # noqa: F401 - lets Pillow save JPEG XL
import pytest
import tifffile
from PIL import Image

from mmproc import Limits, MediaPolicy, load_image
from mmproc.errors import DecodeError, LimitError, MediaWarning, MissingDependencyError
from mmproc.media import DecodeOptions, open_image, open_source
from mmproc.media.images.deep_tiff import read_segments
from tests.media.hdr import BT2020, HLG, PQ, bars, check_bars
from tests.media.pictures import (
    awkward_pictures,
    card,
    cutout,
    difference,
    encode,
    exif,
    on,
    png_by_hand,
    png_chunk,
    stored,
)
from tests.support.media import photo


def variant(value):
    return open_image(open_source(value, MediaPolicy(), Limits()), DecodeOptions(), Limits()).variant


def test_ordinary_pictures_keep_their_cache_keys():
    assert {variant(data) for data, _ in awkward_pictures().values()} == {"", "background chosen"}
    assert {variant(encode(card(), kind)) for kind in ("JPEG", "PNG", "WEBP", "TIFF")} == {""}


def hdr_still(kind, transfer):
    if kind == "PNG":
        rows = b"".join(b"\0" + np.rint(row * 65535).astype(">u2").tobytes() for row in bars(transfer))
        return png_by_hand(144, 16, 16, 2, rows, png_chunk(b"cICP", bytes([BT2020, transfer, 0, 1])))
    image = Image.fromarray(np.rint(bars(transfer) * 255).astype(np.uint8))
    if kind == "HEIC":
        tags = {"color_primaries": BT2020, "transfer_characteristics": transfer}
        return encode(image, "HEIC", chroma=444, save_nclx_profile=True, **tags)
    data = encode(image, "AVIF", quality=100, subsampling="4:4:4")
    at = data.index(b"nclx") + 4
    return data[:at] + struct.pack(">HH", BT2020, transfer) + data[at + 4 :]


@pytest.mark.parametrize("transfer", [PQ, HLG])
@pytest.mark.parametrize("kind", ["PNG", "AVIF", "HEIC"])
def test_hdr_is_tone_mapped(kind, transfer):
    data = hdr_still(kind, transfer)
    check_bars(load_image(data), tolerance=5 if kind == "PNG" else 12)
    assert variant(data)


def cropped_avif(image, *aperture, **options):
    """Pillow writes no crop, so one takes the place of a colour profile of the same length."""
    data = bytearray(encode(image, "AVIF", icc_profile=bytes(28), **options))
    at = data.index(b"colrprof")
    data[at : at + 36] = b"clap" + struct.pack(">8i", *aperture)
    data[data.index(b"ipma") + 18] |= 0x80  # the fourth property, which as a crop must be essential
    return bytes(data)


def test_an_avif_is_cropped_and_then_turned():
    expected = card().crop((54, 6, 154, 66))
    aperture = (100, 1, 120, 2, 20, 1, -20, 1)
    assert difference(load_image(data := cropped_avif(card(), *aperture)), expected) < 3
    assert variant(data)
    turned = load_image(cropped_avif(card(), *aperture, exif=exif(6)))
    assert difference(turned, expected.transpose(Image.Transpose.ROTATE_270)) < 3
    assert difference(load_image(cropped_avif(card(), 999, 1, 60, 1, 0, 1, 0, 1)), card()) < 3


@pytest.mark.parametrize(
    ("dpi", "orientation", "shape"),
    [
        ((204, 98), 1, (204, 204)),
        ((204, 98), 6, (204, 204)),
        ((204, 196), 1, (102, 204)),
        ((204, 391), 1, (98, 391)),
        ((300, 299.9), 1, (98, 204)),
        ((72, 1), 1, (98, 204)),
    ],
)
def test_a_fax_has_square_pixels(dpi, orientation, shape):
    data = encode(
        card(204, 98).convert("1"), "TIFF", dpi=dpi, compression="group4", tiffinfo={274: orientation}
    )
    assert load_image(data).shape == (*shape, 3)
    assert np.array_equal(load_image(Image.open(io.BytesIO(data))), load_image(data))
    assert bool(variant(data)) == (shape != (98, 204))


def with_tag(data, tag, value=None):
    """The TIFF with a tag's value changed or, given none, with the tag renamed to an unknown one."""
    data = bytearray(data)
    entry = tifffile.TiffFile(io.BytesIO(data)).pages[0].tags[tag]
    struct.pack_into("<H", data, *((entry.offset, tag + 1) if value is None else (entry.valueoffset, value)))
    return bytes(data)


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw"])
def test_a_missing_photometric_tag_is_never_guessed_wrongly(compression):
    def untagged(mode):
        return with_tag(encode(card().convert(mode), "TIFF", compression=compression), 262)

    assert difference(load_image(untagged("RGB")), card()) == 0
    assert difference(load_image(untagged("RGBA")), card()) == 0
    assert variant(untagged("RGB"))
    for mode in ("L", "1", "P", "CMYK"):
        with pytest.raises(DecodeError, match="Photometric"):
            load_image(untagged(mode))


@pytest.mark.parametrize("predictor", [1, 2, 3])
def test_deep_lzw_tiffs_need_no_extra(predictor):
    grey = np.asarray(Image.fromarray(photo(300, 200)).convert("L"))  # several strips, the last one short
    options = {"compression": "tiff_lzw", "tiffinfo": {317: predictor}}
    floats = encode(Image.fromarray((grey / 255).astype(np.float32)), "TIFF", **options)
    assert np.array_equal(load_image(with_tag(floats, 262, 0))[..., 0], 255 - grey)
    if predictor != 3:
        integers = encode(Image.fromarray(grey.astype(np.int32)), "TIFF", **options)
        assert np.array_equal(load_image(with_tag(integers, 339, 1))[..., 0], grey)


@pytest.mark.parametrize("layout", [{"tile": (16, 32)}, {"planarconfig": "separate", "byteorder": ">"}])
def test_segments_are_put_together_as_tifffile_does(layout):
    samples = np.random.default_rng(0).integers(65536, size=(3, 40, 3), dtype=np.uint16)
    options = {"photometric": "rgb", "compression": "zlib", "predictor": 2, "rowsperstrip": 16}
    tifffile.imwrite(file := io.BytesIO(), samples, **options, **layout)
    page = tifffile.TiffFile(io.BytesIO(file.getvalue())).pages[0]
    assert np.array_equal(read_segments(page), page.asarray(squeeze=False))


def test_a_damaged_fax_is_refused_as_a_pil_image_too(capfd):
    data = bytearray(encode(card().convert("1"), "TIFF", compression="group4"))
    data[40:240] = np.random.default_rng(0).bytes(200)
    with pytest.raises(DecodeError, match="damaged"):
        load_image(Image.open(io.BytesIO(data)))
    assert not capfd.readouterr().err


@pytest.mark.parametrize("size", [(168, 112), (64, 64), (601, 7), (160, 90)])
@pytest.mark.parametrize("boxed", [False, True])
def test_jpeg_xl(size, boxed):
    data = encode(card(*size), "JXL", lossless=True, use_container=boxed, effort=1)
    assert difference(load_image(data), card(*size)) == 0
    with pytest.raises(LimitError, match=f"{size[0]}x{size[1]}"):
        load_image(data, limits=Limits(max_image_pixels=100))
    with pytest.raises(DecodeError):
        load_image(data[: len(data) * 2 // 3])


def test_jpeg_xl_with_alpha_or_from_a_turned_jpeg(tmp_path):
    assert difference(load_image(encode(cutout(), "JXL", lossless=True)), on("white", cutout())) < 0.5
    (path := tmp_path / "a.jpg").write_bytes(encode(stored(card(), 6), "JPEG", exif=exif(6)))
    with Image.open(path) as jpeg:
        assert np.array_equal(load_image(encode(jpeg, "JXL", lossless_jpeg=True)), load_image(path))


@pytest.mark.parametrize(("module", "kind"), [("pillow_jxl", "JXL"), ("simplejpeg", "JPEG")])
def test_a_missing_package_is_not_damage(module, kind, monkeypatch):
    data = encode(card(), kind)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(MissingDependencyError, match=r"mmproc\[jxl\]|simplejpeg"):
        load_image(data, allow_damaged=True)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "GIF", "TIFF", "PPM"])
def test_a_cut_picture_gives_its_top_when_that_is_allowed(kind):
    data = encode(Image.fromarray(photo(200, 300)), kind, interlace=False)
    whole = load_image(data, allow_damaged=True)
    assert np.array_equal(whole, load_image(data))
    for cut, rows in ((data[: len(data) // 2], 60), (data[:-15], 280)):
        with pytest.raises(DecodeError):
            load_image(cut)
        with pytest.warns(MediaWarning, match="truncated"):
            pixels = load_image(cut, allow_damaged=True)
        assert pixels.shape == whole.shape
        assert np.array_equal(pixels[:rows], whole[:rows])


def test_a_cut_progressive_jpeg_is_blurred_and_a_cut_webp_is_lost():
    data = encode(card(), "JPEG", progressive=True)
    with pytest.warns(MediaWarning, match="truncated"):
        assert difference(load_image(data[: len(data) * 2 // 3], allow_damaged=True), card()) < 5
    with pytest.raises(DecodeError):
        load_image(encode(card(), "WEBP")[:-40], allow_damaged=True)


SHORT_OF_MEMORY = """
import resource, sys, psutil
from mmproc import MMProcError, load_image

for path in sys.argv[1:]:
    load_image(path)
    for spare in range(2, 40, 4):
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (spare << 20), -1))
        try:
            load_image(path)
        except MMProcError as error:
            print(error)
        resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_a_lack_of_memory_is_not_damage(tmp_path):
    image = Image.new("RGB", (3000, 2000), "teal")
    kinds = {
        "JPEG": {"progressive": True},
        "WEBP": {"method": 0},
        "TIFF": {"compression": "tiff_lzw"},
        "PNG": {},
        "JXL": {"effort": 1},
    }
    for kind, options in kinds.items():
        (tmp_path / kind).write_bytes(encode(image, kind, **options))
    command = [sys.executable, "-c", SHORT_OF_MEMORY, *kinds]
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that freed memory is given back
    run = subprocess.run(
        command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True, check=True
    )
    assert set(run.stdout.splitlines()) == {
        f"{kind}: there is not enough memory to decode it" for kind in kinds
    }
