"""The C loops, against Pillow, on every filter and stride."""

import io

import numpy as np
import pytest
from PIL import Image

from mmproc import load_image
from mmproc.media.native import _pixels
from tests.media.pictures import on, png_by_hand

each_colour_type = pytest.mark.parametrize(("colour_type", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
PAETH = 4


def check_against_pillow(rows, width, colour_type, channels):
    data = png_by_hand(width, len(rows), 8, colour_type, rows.tobytes())
    theirs, ours = Image.open(io.BytesIO(data)), bytearray(rows.tobytes())
    _pixels.unfilter(ours, len(rows), width, channels)
    assert ours.startswith(theirs.tobytes())
    assert np.array_equal(load_image(data, background="white"), on("white", theirs).convert("RGB"))


@each_colour_type
def test_every_filter_equals_pillow(colour_type, channels):
    rng = np.random.default_rng(channels)
    for width in (1, 2, 3, 4, 5, 31, 67) * 3:
        rows = rng.integers(0, rng.choice([3, 256]), (40, 1 + width * channels), np.uint8)  # few levels tie
        rows[:, 0] = rng.integers(0, 5, len(rows))
        check_against_pillow(rows, width, colour_type, channels)


@each_colour_type
def test_rows_with_few_corrections_equal_pillow(colour_type, channels):
    """As on a page. Some of the stretches with no correction repeat the row above, and some do not."""
    rng = np.random.default_rng(channels)
    for width in [*range(15, 40), 200]:
        rows = rng.integers(0, 256, (40, 1 + width * channels), np.uint8)
        rows[1:] *= rng.random(rows[1:].shape) < 0.03 / channels
        rows[:, 0] = PAETH
        check_against_pillow(rows, width, colour_type, channels)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_flatten_reads_any_strides(channels):
    rng = np.random.default_rng(channels)
    for _ in range(40):
        order = rng.permutation(3)
        shape = np.array([*rng.integers(1, 150, 2), channels])
        pixels = rng.integers(0, 256, shape[order], np.uint8).transpose(np.argsort(order))
        pixels = pixels[:: rng.choice([-2, -1, 1]), :: rng.choice([-1, 1, 3])]
        out = np.empty((*pixels.shape[:2], 3), np.uint8)
        _pixels.flatten(pixels, out, (10, 200, 90))
        image = Image.fromarray(np.ascontiguousarray(pixels if channels > 1 else pixels[..., 0]))
        assert np.array_equal(out, on((10, 200, 90), image).convert("RGB"))


@pytest.mark.parametrize(
    "arguments",
    [
        (bytearray(13), 2, 2, 3),
        (bytearray(99), 0, 2, 3),
        (bytearray(99), 1, 2, 5),
        (bytearray(b"\5."), 1, 1, 1),
    ],
)
def test_unfilter_checks_its_buffer(arguments):
    with pytest.raises(ValueError):
        _pixels.unfilter(*arguments)


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 3, 3), "u1"), ((2, 2, 5), "u1"), ((2, 2), "u1"), ((2, 2, 3), "u2")]
)
def test_flatten_checks_its_buffers(shape, dtype):
    with pytest.raises(ValueError):
        _pixels.flatten(np.zeros(shape, dtype), np.empty((2, 2, 3), np.uint8), (0, 0, 0))
