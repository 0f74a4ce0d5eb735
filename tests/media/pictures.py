"""Images as people really save them, each with what a viewer shows."""

import io
import struct
import zlib
from functools import cache

import numpy as np
import pillow_heif
from PIL import Image, ImageCms

COLOURS = [(220, 40, 40), (40, 200, 60), (40, 60, 220), (230, 200, 40)]
_TURN = Image.Transpose
# By EXIF orientation, what a camera does to the upright picture when it stores it.
STORED = {
    2: _TURN.FLIP_LEFT_RIGHT,
    3: _TURN.ROTATE_180,
    4: _TURN.FLIP_TOP_BOTTOM,
    5: _TURN.TRANSPOSE,
    6: _TURN.ROTATE_90,
    7: _TURN.TRANSVERSE,
    8: _TURN.ROTATE_270,
}


def card(width=168, height=112):
    """Four shaded quadrants, different under every flip and turn."""
    y, x = np.mgrid[:height, :width]
    quadrant = 2 * (2 * y // height) + 2 * x // width
    shade = 1 - 0.25 * x[..., None] / width
    return Image.fromarray((np.array(COLOURS)[quadrant] * shade).astype(np.uint8))


def cutout():
    """The left third is clear with black beneath, the middle half clear, the right solid."""
    pixels = np.array(card().convert("RGBA"))
    pixels[:, :56] = 0
    pixels[:, 56:112, 3] = 128
    return Image.fromarray(pixels)


def encode(image, kind, **options):
    buffer = io.BytesIO()
    if kind == "HEIC":
        pillow_heif.from_pillow(image).save(buffer, quality=90, **options)
    else:
        fine = {"quality": 95, "subsampling": 0}
        usual = {"JPEG": fine, "MPO": fine, "WEBP": {"quality": 95}, "AVIF": {"quality": 90, "speed": 10}}
        image.save(buffer, kind, **usual.get(kind, {}) | options)
    return buffer.getvalue()


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags.tobytes()


def stored(image, orientation):
    return image.transpose(STORED[orientation]) if orientation > 1 else image


def on(background, image):
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))


def difference(pixels, seen):
    """The mean absolute difference from a PIL image, which must be of the same size."""
    reference = np.asarray(seen.convert("RGB"))
    assert pixels.dtype == np.uint8
    assert pixels.shape == reference.shape
    return np.abs(pixels.astype(int) - reference).mean()


def png_chunk(kind, body):
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))


def png_by_hand(width, height, depth, colour_type, rows, *chunks, interlaced=False):
    """`rows` are the filtered rows, each with its filter byte."""
    header = png_chunk(b"IHDR", struct.pack(">IIBB2xB", width, height, depth, colour_type, interlaced))
    body = [header, *chunks, png_chunk(b"IDAT", zlib.compress(rows)), png_chunk(b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(body)


def display_p3(image):
    """The picture in Display P3 values, as a phone takes it, and that profile."""
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
    profile = bytearray(srgb.tobytes())
    for tag, xyz in {
        b"rXYZ": (0.51512, 0.24120, -0.00105),
        b"gXYZ": (0.29198, 0.69225, 0.04189),
        b"bXYZ": (0.15710, 0.06657, 0.78407),
    }.items():
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(v * 65536) for v in xyz))
    wide = ImageCms.profileToProfile(image, srgb, ImageCms.ImageCmsProfile(io.BytesIO(profile)))
    return wide, bytes(profile)


@cache
def awkward_pictures():
    """By file name, the bytes and what a viewer shows."""
    rgb, rgba = card(), cutout()
    grey, palette = rgb.convert("L"), rgba.quantize(64)
    deep = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    bilevel = grey.convert("1", dither=Image.Dither.NONE)
    wide, profile = display_p3(rgb)
    more = {"save_all": True, "append_images": [rgb.transpose(_TURN.ROTATE_180)]}
    return {
        **{f"exif_{n}.jpg": (encode(stored(rgb, n), "JPEG", exif=exif(n)), rgb) for n in range(1, 9)},
        "alpha_rgba.png": (encode(rgba, "PNG"), on("white", rgba)),
        "alpha_la.png": (encode(rgba.convert("LA"), "PNG"), on("white", rgba.convert("LA"))),
        "alpha_palette.png": (encode(palette, "PNG"), on("white", palette)),
        "grey16.png": (encode(deep, "PNG"), grey),
        "grey16.tiff": (encode(deep, "TIFF"), grey),
        "grey.jpg": (encode(grey, "JPEG"), grey),
        "one_bit.tiff": (encode(bilevel, "TIFF", compression="group4"), bilevel),
        "cmyk.jpg": (encode(rgb.convert("CMYK"), "JPEG"), rgb),
        "display_p3.jpg": (encode(wide, "JPEG", icc_profile=profile), rgb),
        "progressive.jpg": (encode(rgb, "JPEG", progressive=True), rgb),
        "lossy.webp": (encode(rgb, "WEBP"), rgb),
        "lossy.avif": (encode(rgb, "AVIF"), rgb),
        "png_named.jpg": (encode(rgb, "PNG"), rgb),
        "animated.gif": (encode(rgb, "GIF", duration=200, loop=0, **more), rgb),
        "mpo.jpg": (encode(rgb, "MPO", **more), rgb),
        "size_1x1.png": (encode(card(1, 1), "PNG"), card(1, 1)),
        "size_3000x10.png": (encode(card(3000, 10), "PNG"), card(3000, 10)),
        "phone.heic": (encode(rgb, "HEIC"), rgb),
    }


def broken_pictures():
    """By file name, the bytes and what the refusal must say."""
    whole = encode(card(), "JPEG")
    return {
        "truncated.jpg": (whole[: len(whole) * 2 // 3], "truncated"),
        "empty.jpg": (b"", "empty"),
        "html.jpg": (b"<!DOCTYPE html><title>404 Not Found</title>\n", "web page"),
        "huge_header.png": (png_by_hand(100_000, 100_000, 8, 2, bytes(1000)), "max_image_pixels"),
    }
