"""What is left to the picture by default: its background, and whether its profile is applied."""

import io
import struct

import numpy as np
import pytest
from PIL import Image, ImageCms, ImageDraw

from mmproc import Limits, MediaPolicy, load_image, load_video
from mmproc.media import DecodeOptions, open_image, open_source, open_video
from tests.media.pictures import card, difference, display_p3, encode

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
PRIMARIES = {
    "Adobe RGB": [(0.6097, 0.3111, 0.0195), (0.2053, 0.6257, 0.0609), (0.1492, 0.0632, 0.7446)],
    "ProPhoto": [(0.7977, 0.288, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)],
}


def profile_of(space):
    profile = bytearray(SRGB.tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), PRIMARIES[space], strict=True):
        (offset,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, offset + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def variant(value, **options):
    source = open_source(value, MediaPolicy(), Limits())
    return open_image(source, DecodeOptions(**options), Limits()).variant


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("space", PRIMARIES)
def test_a_far_profile_is_applied_under_another_key(space, kind):
    colour, profile = Image.new("RGB", (16, 16), (220, 40, 40)), profile_of(space)
    stored = ImageCms.profileToProfile(colour, SRGB, ImageCms.ImageCmsProfile(io.BytesIO(profile)))
    data = encode(stored, kind, icc_profile=profile)
    for value in (data, Image.open(io.BytesIO(data))):
        assert difference(load_image(value), colour) <= 4
        assert difference(load_image(value, apply_color_profile=False), stored) <= 2
        assert variant(value) != variant(value, apply_color_profile=False) == ""


def test_srgb_and_display_p3_keep_their_pixels_and_keys():
    for profile in (SRGB.tobytes(), display_p3(card())[1]):
        data = encode(card(), "PNG", icc_profile=profile)
        assert np.array_equal(load_image(data), card())
        assert variant(data) == ""


def logo(lettering, icon=None):
    image = Image.new("RGBA", (160, 56), (0, 0, 0, 0))
    draw = ImageDraw.Draw(image)
    draw.text((60, 10), "ACME", fill=lettering, font_size=30)
    if icon:
        draw.ellipse((4, 4, 52, 52), icon)
    return image


@pytest.mark.parametrize("icon", [None, "red", "black"])
def test_white_lettering_stays_visible_under_another_key(icon):
    image = logo("white", icon)
    files = [encode(image, kind) for kind in ("PNG", "TIFF", "WEBP", "GIF")]
    for value in (image, np.asarray(image), encode(image.convert("LA"), "PNG"), *files):
        pixels = load_image(value)
        assert np.ptp(pixels[:, 60:]) > 100
        assert not icon or np.ptp(pixels[:, :56].reshape(-1, 3), axis=0).max() > 40
        assert np.ptp(load_image(value, background="white")[:, 60:]) < 30
        assert variant(value) != variant(value, background="white") == ""
    for frames in (files[-1], [image], np.asarray(image)[None]):
        assert np.ptp(load_video(frames).frames[0, :, 60:]) > 100


def test_other_transparency_lies_on_white():
    window = Image.new("RGBA", (160, 100), (0, 0, 0, 0))
    ImageDraw.Draw(window).rounded_rectangle((0, 0, 159, 99), 12, "white")
    window.alpha_composite(logo("black"))
    for image in (logo("black"), logo("navy", "orange"), window, Image.new("RGBA", (9, 9))):
        assert np.array_equal(load_image(image), load_image(image, background="white"))


def test_a_list_s_key_tells_of_a_later_transparent_frame():
    opaque, clear = Image.new("RGB", (8, 8)), Image.new("RGBA", (8, 8))

    def variant(frames, **options):
        source = open_source(frames, MediaPolicy(), Limits())
        return open_video(source, DecodeOptions(**options), Limits()).variant

    assert variant([opaque, opaque]) == variant([opaque, clear], background="white") == ""
    assert variant([opaque, clear]) == variant([clear, clear]) != ""
