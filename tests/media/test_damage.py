"""Seeded cuts and corruptions. Each gives a result or a refusal, and a cut never passes for the whole."""

import io
import warnings
from contextlib import suppress
from functools import cache

import numpy as np
import pytest
from PIL import Image

from mmproc import Limits, MMProcError, load_image, load_video
from mmproc.errors import DecodeError, MediaWarning
from tests.media.chat import ask
from tests.media.clips import FASTSTART, PLAIN, Clip, numbered
from tests.media.pictures import awkward_pictures, card, encode
from tests.support.media import SAMPLES

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:PIL")

LIMITS = Limits(max_image_pixels=2_000_000, max_decoded_bytes=1 << 27)  # a corrupt size stays quick
SMALL = Clip("small.mp4", size=(64, 64), b_frames=2)
CLIPS = [
    FASTSTART,
    *(SMALL.like(f"h264.{suffix}") for suffix in ("mkv", "ts", "avi", "flv")),
    SMALL.like("mpeg4.asf", codec="mpeg4", b_frames=0),
    SMALL.like("mpeg2.mpg", codec="mpeg2video"),
    SMALL.like("vp8.ogv", codec="libvpx", b_frames=0),
    SMALL.like("hevc.mov", codec="libx265"),
    SMALL.like("av1.mp4", codec="libsvtav1"),
    SMALL.like("live.webm", codec="libvpx-vp9", muxer=(("live", "1"),)),
    SMALL.like("fragments.mp4", muxer=(("movflags", "frag_keyframe+empty_moov"),)),
]
IMAGES = [name for name in awkward_pictures() if not name.startswith(("exif", "size"))]
IMAGES += ["cat.jpg", "BMP", "JPEG2000", "PPM"]
VIDEOS = [*(clip.name for clip in CLIPS), "clip.mp4", "video.GIF", "video.PNG", "video.WEBP"]


@cache
def whole(name):
    if name in awkward_pictures():
        return awkward_pictures()[name][0]
    if (SAMPLES / name).exists():
        return (SAMPLES / name).read_bytes()
    if name in IMAGES:
        return encode(card(), name)
    if name.startswith("video."):
        first, *others = (Image.fromarray(numbered(number, 64, 32)) for number in range(8))
        return encode(first, name[6:], save_all=True, append_images=others, duration=100)
    return next(clip.data for clip in CLIPS if clip.name == name)


def load(name, data, num_frames=None, **options):
    if name in IMAGES:
        return load_image(data, limits=LIMITS, **options)
    return load_video(data, num_frames=num_frames, limits=LIMITS, **options).frames


def corrupted(data, rng):
    """Up to four edits, half of them near the headers at either end."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 5)):
        near = int(rng.integers(min(len(data), 700)))
        at = int(rng.choice([near, len(data) - 1 - near, *rng.integers(len(data), size=2)]))
        length = int(rng.choice([1, 1, 4, 32]))
        filling = [rng.bytes(length), bytes(length), b"\xff" * length, b""][rng.integers(4)]
        data[at : at + length] = filling
    return bytes(data)


@pytest.mark.parametrize("name", IMAGES + VIDEOS)
def test_a_cut_file_is_refused_or_whole(name):
    data = whole(name)
    expected = load(name, data)
    packet_bytes = {"h264.ts": 188, "mpeg2.mpg": 2048}.get(name)
    for length in [*np.random.default_rng(0).integers(len(data), size=24), 0, 3, 12, len(data) - 1]:
        if packet_bytes and length > 0 and length % packet_bytes == 0:
            continue  # that is a shorter recording
        with suppress(MMProcError):
            assert np.array_equal(load(name, data[:length]), expected), length


@pytest.mark.parametrize("name", IMAGES + VIDEOS)
def test_a_corrupt_file_gives_a_result_or_a_refusal(name, processor):
    rng, refusals = np.random.default_rng(0), 0
    for turn in range(32):
        data = corrupted(whole(name), rng)
        try:
            if turn % 4:
                pixels = load(name, data, num_frames=4 if turn % 2 else None)
            else:
                messages = ask(data, kind="image" if name in IMAGES else "video")
                pixels = processor(limits=LIMITS)(messages).items[0].pixels
        except MMProcError:
            refusals += 1
        else:
            assert (pixels.dtype, pixels.shape[-1], pixels.size > 0) == (np.uint8, 3, True)
    assert refusals


@pytest.mark.parametrize("name", IMAGES + VIDEOS)
def test_allowing_damage_gives_the_usual_result_or_says_what_was_lost(name, recwarn):
    warnings.simplefilter("always")
    rng = np.random.default_rng(1)
    for turn in range(6):
        data = corrupted(whole(name), rng) if turn % 2 else whole(name)[: rng.integers(len(whole(name)))]
        recwarn.clear()
        try:
            pixels = load(name, data, allow_damaged=True)
        except MMProcError:
            continue
        if not any(warning.category is MediaWarning for warning in recwarn):
            assert np.array_equal(pixels, load(name, data))


@pytest.mark.parametrize("threads", [1, 2])
def test_a_hole_in_a_video_is_refused_with_its_time(threads):
    data = bytearray(PLAIN.data)
    middle = data.index(b"moov") * 2 // 3
    data[middle : middle + 400] = bytes(400)
    with pytest.raises(DecodeError, match=r"damaged near [12]\.\d+ s"):
        load_video(data, num_threads=threads)
    assert np.array_equal(load_video(data, end_time=1).frames, load_video(PLAIN.data, end_time=1).frames)


def test_a_negative_track_id_is_refused_before_ffmpeg_sees_it():
    data = bytearray(whole("fragments.mp4"))
    data[data.index(b"tkhd") + 16] = 0x80
    with pytest.raises(DecodeError, match="track's id"):
        load_video(data)


@pytest.mark.parametrize(("mode", "compression"), [("RGB", "tiff_lzw"), ("1", "group4")])
def test_a_hole_in_a_tiff_is_refused_in_silence(mode, compression, capfd):
    data = bytearray(encode(card().convert(mode), "TIFF", compression=compression))
    data[40:240] = np.random.default_rng(0).bytes(200)
    with pytest.raises(DecodeError, match="damaged"):
        load_image(data)
    assert not capfd.readouterr().err
    with suppress(OSError):
        Image.open(io.BytesIO(data)).load()
    assert capfd.readouterr().err  # the program's own use of Pillow is as it was
