import io
import struct
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageFile, ImageOps, PngImagePlugin

from mmproc import Limits, MediaPolicy, load_image
from mmproc.errors import DecodeError, MissingDependencyError, OptionError
from mmproc.media import DecodeOptions, open_image, open_source
from tests.media.chat import ask
from tests.media.pictures import (
    card,
    cutout,
    difference,
    display_p3,
    encode,
    exif,
    on,
    png_by_hand,
    png_chunk,
    stored,
)
from tests.support.media import SAMPLES, photo

PHOTO = Image.fromarray(photo(203, 131))
GREY = PHOTO.convert("L")


def reader(value, **options):
    return open_image(open_source(value, MediaPolicy(), Limits()), DecodeOptions(**options), Limits())


def assert_shows(value, seen, tolerance=0):
    assert reader(value).size == seen.size
    assert difference(load_image(value), seen) <= tolerance


def tiff(samples, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, samples, **options)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("kind", "mode", "options"),
    [
        *[("JPEG", "RGB", {"subsampling": s, "progressive": p}) for s in (0, 1, 2) for p in (False, True)],
        ("JPEG", "RGB", {"keep_rgb": True}),
        ("JPEG", "RGB", {"restart_marker_rows": 1}),
        *[("JPEG", mode, {}) for mode in ("L", "CMYK")],
        *[("PNG", mode, {}) for mode in ("RGB", "L", "P", "1")],
        *[("TIFF", mode, {"compression": "tiff_lzw"}) for mode in ("RGB", "L", "P", "1", "CMYK", "YCbCr")],
        *[("BMP", mode, {}) for mode in ("RGB", "P", "1")],
        *[(kind, "RGB", {}) for kind in ("WEBP", "AVIF", "GIF", "TIFF", "PPM", "JPEG2000", "ICO", "QOI")],
    ],
)
def test_a_clean_file_has_pillows_pixels(kind, mode, options):
    data = encode(PHOTO.convert(mode), kind, **options)
    assert_shows(data, Image.open(io.BytesIO(data)))
    assert_shows(Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data)))


def test_samples_have_transformers_pixels(tmp_path):
    from transformers.image_utils import load_image as their_image
    from transformers.image_utils import load_image_as_tensor

    PHOTO.save(tmp_path / "photo.png")
    for path in [*SAMPLES.glob("*.jpg"), tmp_path / "photo.png"]:
        assert np.array_equal(load_image(path), their_image(str(path)))
    for path in SAMPLES.glob("*.jpg"):  # torchcodec cannot read a PNG in a process that has loaded decord
        assert np.array_equal(load_image(path), load_image_as_tensor(str(path)).permute(1, 2, 0))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIC"])
def test_orientation_by_every_route(kind, orientation):
    data = encode(stored(card(), orientation), kind, exif=exif(orientation))
    assert_shows(data, card(), 3)
    if kind != "HEIC":
        lazy, loaded = Image.open(io.BytesIO(data)), Image.open(io.BytesIO(data))
        loaded.load()
        for image in (lazy, lazy, loaded, loaded.copy(), ImageOps.exif_transpose(loaded)):
            assert_shows(image, card(), 3)


def test_orientation_wherever_it_is_written():
    sideways, xmp = stored(card(), 6), b'<rdf:Description tiff:Orientation="6"/>'
    dump, text = PngImagePlugin.PngInfo(), PngImagePlugin.PngInfo()
    dump.add_text("Raw profile type exif", f"\nexif\n{len(exif(6))}\n{exif(6).hex()}\n", zip=True)
    text.add_itxt("XML:com.adobe.xmp", xmp.decode(), zip=True)
    for data in (
        encode(sideways, "JPEG", xmp=xmp),
        encode(sideways, "WEBP", xmp=xmp),
        encode(sideways, "TIFF", tiffinfo={700: xmp}),
        encode(sideways, "TIFF", exif=exif(6), compression="tiff_lzw"),
        encode(sideways, "PNG", pnginfo=dump),
        encode(sideways, "PNG", pnginfo=text),
    ):
        assert_shows(data, card(), 3)
        assert_shows(Image.open(io.BytesIO(data)), card(), 3)


def test_orientation_behind_the_pixels_of_a_png():
    upright = Image.fromarray(photo(500, 400))
    data = encode(stored(upright, 8), "PNG")
    assert data.count(b"IDAT") > 3
    data = data[:-12] + png_chunk(b"eXIf", exif(8)[6:]) + data[-12:]
    assert_shows(data, upright)
    assert_shows(Image.open(io.BytesIO(data)), upright)


@pytest.mark.parametrize("background", ["white", "#336699", (0, 0, 0)])
@pytest.mark.parametrize("kind", ["PNG", "WEBP", "AVIF", "TIFF", "HEIC", "JPEG2000", "QOI"])
def test_alpha_lies_on_the_background(kind, background):
    pixels = load_image(encode(cutout(), kind), background=background)
    assert difference(pixels, on(background, cutout())) <= (2 if kind in ("WEBP", "AVIF", "HEIC") else 0.01)


@pytest.mark.parametrize("mode", ["RGBA", "RGBa", "LA", "La", "PA"])
def test_alpha_of_a_pil_image(mode):
    image = cutout().convert("LA") if mode[0] == "L" else cutout()
    if mode == "PA":
        image = card().quantize(64).convert("PA")
        image.putalpha(cutout().getchannel("A"))
    assert_shows(image.convert(mode), on("white", image), 0.5)


@pytest.mark.parametrize(
    ("depth", "colour_type", "row", "key"),
    [
        (1, 0, b"\x40", b"\0\0"),
        (2, 0, b"\x40", b"\0\1"),
        (4, 0, b"\x50", b"\0\5"),
        (8, 0, b"\x05\x00", b"\0\5"),
        (16, 0, b"\x05\x01\0\0", b"\x05\x01"),
        (8, 2, b"\1\2\3\0\0\0", b"\0\1\0\2\0\3"),
        (16, 2, b"\1\1\2\2\3\3" + bytes(6), b"\1\1\2\2\3\3"),
    ],
)
def test_a_pngs_clear_colour_at_every_depth(depth, colour_type, row, key):
    data = png_by_hand(2, 1, depth, colour_type, b"\0" + row, png_chunk(b"tRNS", key))
    assert load_image(data, background="red").tolist() == [[[255, 0, 0], [255 * (depth == 1)] * 3]]


def test_an_interlaced_png():
    pixels = photo(13, 9)
    passes = [pixels[::8, ::8], pixels[::8, 4::8], pixels[4::8, ::4], pixels[::4, 2::4], pixels[2::4, ::2]]
    passes += [pixels[::2, 1::2], pixels[1::2]]
    rows = b"".join(b"\0" + row.tobytes() for part in passes for row in part)
    assert np.array_equal(load_image(png_by_hand(13, 9, 8, 2, rows, interlaced=True)), pixels)
    with pytest.raises(DecodeError, match="truncated"):
        load_image(png_by_hand(13, 9, 8, 2, rows[:-1], interlaced=True))


def test_bytes_behind_a_pngs_last_row_are_forgiven():
    assert load_image(png_by_hand(1, 1, 8, 2, b"\0\1\2\3 and more")).tolist() == [[[1, 2, 3]]]


def test_a_gifs_clear_colour():
    image = Image.new("P", (2, 1))
    image.putpalette([0, 0, 0, 9, 8, 7])
    image.putpixel((1, 0), 1)
    assert load_image(encode(image, "GIF", transparency=0)).tolist() == [[[255] * 3, [9, 8, 7]]]


def test_deep_samples_are_scaled():
    grey, rgb = np.asarray(GREY), np.asarray(PHOTO)
    wide = grey.astype(np.uint16) * 257
    for value in (
        Image.fromarray(wide),
        Image.fromarray(wide.astype(np.int32)),
        Image.fromarray(grey.astype(np.int32)),
        Image.fromarray(grey.astype(np.float32)),
        Image.fromarray(grey / np.float32(255)),
        *(encode(Image.fromarray(wide), kind) for kind in ("PNG", "TIFF", "PPM", "JPEG2000")),
        encode(Image.fromarray(grey / np.float32(255)), "PPM"),
        tiff(wide.astype(">u2")),
        tiff(65535 - wide, photometric="miniswhite"),
        tiff(np.dstack([wide, wide | 65535]), photometric="minisblack", extrasamples=["unassalpha"]),
        *(tiff((grey / 255).astype(kind), compression="zlib") for kind in ("f2", "<f4", ">f4", "f8")),
    ):
        assert_shows(value, GREY)
    wide = rgb.astype(np.uint16) * 257
    for value in (
        tiff(wide, photometric="rgb"),
        tiff(wide.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"),
        tiff(rgb / np.float32(255), photometric="rgb"),
        tiff(np.rot90(rgb) / 255, photometric="rgb", extratags=[(274, "H", 1, 6)]),
        png_by_hand(*PHOTO.size, 16, 2, b"".join(b"\0" + row.tobytes() for row in wide)),
    ):
        assert_shows(value, PHOTO)
    faint = tiff(np.asarray(cutout()) / np.float32(255), photometric="rgb", extrasamples=["unassalpha"])
    assert_shows(faint, on("white", cutout()), 0.01)


def test_tiffs_that_pillow_misreads():
    rgba, grey = np.array(cutout()), np.array(card().convert("L"))
    inks = np.dstack([255 - rgba[..., :3], 0 * grey, rgba[..., 3]])
    planes = np.moveaxis(np.array(cutout().convert("LA")), 2, 0)
    straight, white = {"extrasamples": [2]}, (255, 255, 255)
    for data, seen in [
        (tiff(np.array(card()), bigtiff=True, byteorder=">"), card()),
        (tiff(inks, photometric="separated", planarconfig="contig", **straight), on(white, cutout())),
        (
            tiff(planes, planarconfig="separate", **straight),
            on(white, cutout().convert("LA").convert("RGBA")),
        ),
        (tiff(1 - grey / np.float32(255), photometric="miniswhite"), card().convert("L").convert("RGB")),
        (tiff(grey * np.int16(128)), card().convert("L").convert("RGB")),
    ]:
        assert_shows(data, seen, tolerance=1)


def test_a_bad_tag_of_a_deep_tiff_is_passed_over_in_silence(caplog):
    data = tiff(np.array(card()) / np.float32(255), photometric="rgb", byteorder="<")
    assert_shows(data.replace(b"\x31\x01\x02\0", b"\x31\x01\x63\0", 1), card())  # Software, of no type
    assert not caplog.records


def test_a_dark_16_bit_picture_stays_dark():
    dark = Image.fromarray(np.full((8, 8), 200, np.uint16))
    assert {load_image(encode(dark, kind)).max() for kind in ("PNG", "TIFF", "PPM")} == {1}


@pytest.mark.parametrize("kind", ["TIFF", "GIF", "PNG", "WEBP", "MPO"])
def test_pages(kind, processor):
    pages = [card(), stored(card(), 3), stored(card(), 6 if kind == "TIFF" else 2)]
    data = encode(pages[0], kind, save_all=True, append_images=pages[1:])
    for number, seen in enumerate(pages):
        assert difference(load_image(data, page=number), seen) <= 3
    assert processor()(ask(data, page=2)).items[0].source_size == pages[2].size
    with pytest.raises(OptionError, match="no page 3: the file has 3"):
        load_image(data, page=3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "TIFF", "HEIC"])
def test_display_p3_applies_only_when_asked(kind):
    wide, profile = display_p3(card())
    data = encode(wide, kind, icc_profile=profile)
    assert difference(np.asarray(wide), card()) > 8
    assert difference(load_image(data), wide) <= 3
    assert difference(load_image(data, apply_color_profile=True), card()) <= 3


def test_a_profile_keeps_transparency():
    wide, profile = display_p3(cutout().convert("RGB"))
    wide.putalpha(cutout().getchannel("A"))
    pixels = load_image(encode(wide, "PNG", icc_profile=profile), apply_color_profile=True)
    assert difference(pixels, on("white", cutout())) <= 1


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    "metadata",
    [
        {"icc_profile": b"not a profile" * 20},
        {"icc_profile": display_p3(card())[1][:200]},
        {"exif": b"Exif\0\0rubbish!"},
        {"exif": b"Exif\0\0II*\0\xff\xff\xff\x7f"},
        {"exif": b"Exif\0\0II*\0\x08\0\0\0\xff\xff\x01"},
        {"exif": exif(0)},
        {"exif": exif(9)},
    ],
    ids=lambda metadata: next(iter(metadata)),
)
def test_damaged_metadata_does_not_sink_the_picture(kind, metadata):
    assert difference(load_image(encode(card(), kind, **metadata), apply_color_profile=True), card()) <= 3


def test_damaged_metadata_chunks_of_a_png_or_tiff():
    palette = card().quantize(64)
    data = encode(palette, "PNG")
    for chunk in (
        png_chunk(b"iCCP", b"name\0\0not zlib"),
        png_chunk(b"iCCP", b"name\0\7"),
        png_chunk(b"eXIf", exif(1)[6:])[:-4] + bytes(4),
        png_chunk(b"zTXt", b"workflow\0\0" + zlib.compress(bytes(5 << 20))),
    ):
        assert difference(load_image(data[:33] + chunk + data[33:], apply_color_profile=True), palette) == 0
    with pytest.warns(UserWarning, match="EXIF"):
        assert_shows(encode(card(), "TIFF", tiffinfo={34665: 1 << 30}), card())


def test_jpeg_quirks_that_viewers_forgive():
    data = encode(PHOTO, "JPEG")
    seen, tables = Image.open(io.BytesIO(data)), data.index(b"\xff\xdb")
    assert_shows(data[:-2], seen)  # no end marker
    assert_shows(data + bytes(300_000), seen)  # a motion photo's video
    assert_shows(data[:-2] + b"padding" * 4 + data[-2:], seen)
    assert_shows(data[:tables] + bytes(700) + data[tables:], seen)


def test_a_thumbnail_does_not_hide_a_cut():
    thumbnail = b"Exif\0\0" + encode(card(16, 16), "JPEG")
    data = encode(PHOTO, "JPEG")
    data = data[:2] + b"\xff\xe1" + struct.pack(">H", len(thumbnail) + 2) + thumbnail + data[2:]
    assert reader(data).size == PHOTO.size
    with pytest.raises(DecodeError, match="truncated"):
        reader(data[:-2000])


@pytest.mark.parametrize(
    ("kind", "mode"), [("JPEG", "RGB"), ("JPEG", "CMYK"), ("PNG", "P"), ("BMP", "RGB"), ("GIF", "P")]
)
def test_a_cut_is_refused_even_if_pillow_is_told_to_load_it(kind, mode, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    data = encode(PHOTO.convert(mode), kind)
    for cut in (data[: len(data) // 2], data[: len(data) // 2] + b"\xff\xd9"):
        with pytest.raises(DecodeError, match="truncated"):
            load_image(cut)


@pytest.mark.parametrize(("depth", "colour_type", "row_bytes"), [(8, 2, 24), (8, 3, 8), (16, 0, 16)])
def test_a_png_with_rows_missing_is_refused(depth, colour_type, row_bytes):
    data = png_by_hand(8, 8, depth, colour_type, bytes(1 + row_bytes) * 4, png_chunk(b"PLTE", bytes(3)))
    with pytest.raises(DecodeError):
        load_image(data)


def test_heic_without_the_extra_names_it(monkeypatch):
    data = encode(card(), "HEIC")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(MissingDependencyError, match=r"mmproc\[heif\]"):
        load_image(data)


@pytest.mark.parametrize("orientation", [1, 6])
def test_fast_decode_reduces_a_jpeg_but_never_below_the_target(orientation):
    seen = Image.fromarray(photo(800, 400))
    data = encode(stored(seen, orientation), "JPEG", exif=exif(orientation))
    assert reader(data).decode(at_least=(100, 50)).shape == (400, 800, 3)
    for target, width in {(100, 50): 100, (101, 50): 200, (200, 101): 400, (401, 10): 800}.items():
        pixels = reader(data, fast_decode=True).decode(at_least=target)
        assert difference(pixels, seen.reduce(800 // width)) <= 2


def test_fast_decode_keeps_grids_and_tokens(processor):
    messages = ask(encode(Image.fromarray(photo(1600, 1200)), "JPEG"))
    exact, fast = processor()(messages), processor(fast_decode=True)(messages)
    assert np.array_equal(exact.input_ids, fast.input_ids)
    assert 0 < np.abs(exact.items[0].pixels.astype(int) - fast.items[0].pixels).mean() < 2


@pytest.mark.parametrize(
    "options",
    [
        {"page": -1},
        {"page": 1.0},
        {"page": 1},
        {"background": "whitish"},
        {"background": (1, 2)},
        {"background": (0, 0, 256)},
        {"apply_color_profile": "no"},
        {"limits": {}},
        {"media_policy": "strict"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        load_image(encode(card(), "JPEG"), **options)
