import io
import json
import math
import struct
import subprocess
import sys

import av
import pytest

from mmproc import Limits, load_image, load_video
from mmproc.errors import DecodeError, LimitError, OptionError
from tests.media.chat import ask
from tests.media.clips import PLAIN, Clip, read_numbers
from tests.media.large import film, flat_jpeg, flat_png
from tests.media.pictures import card, encode, png_by_hand
from tests.support.media import SAMPLES

PNG = encode(card(), "PNG")
LIVE = Clip("vp9_live.webm", "libvpx-vp9", muxer=(("live", "1"),))


@pytest.mark.parametrize(
    ("kind", "data", "name", "enough"),
    [
        ("image", PNG, "max_item_bytes", len(PNG)),
        ("image", PNG, "max_image_bytes", len(PNG)),
        ("image", PNG, "max_image_pixels", 168 * 112),
        ("image", card(), "max_image_pixels", 168 * 112),
        ("image", encode(card(), "JPEG"), "max_image_pixels", 168 * 112),
        ("image", encode(card(), "WEBP"), "max_image_pixels", 168 * 112),
        ("image", encode(card(), "WEBP", lossless=True), "max_image_pixels", 168 * 112),
        ("image", encode(card(), "WEBP", xmp=b"<x/>"), "max_image_pixels", 168 * 112),
        ("image", PNG, "max_decoded_bytes", 168 * 112 * 3),
        ("video", PLAIN.data, "max_item_bytes", len(PLAIN.data)),
        ("video", PLAIN.data, "max_image_pixels", 224 * 128),
        ("video", PLAIN.data, "max_frame_pixels", 224 * 128),
        ("video", PLAIN.data, "max_source_frames", 40),
        ("video", LIVE.data, "max_source_frames", 40),
        ("video", [PNG] * 4, "max_source_frames", 4),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_limit_is_exact(kind, data, name, enough, processor):
    load = {"image": load_image, "video": load_video}[kind]
    load(data, limits=Limits(**{name: enough}))
    tight = Limits(**{name: enough - 1})
    with pytest.raises(LimitError, match=name):
        load(data, limits=tight)
    if name != "max_decoded_bytes":  # the processor counts resized pixels
        with pytest.raises(LimitError, match=name):
            processor(limits=tight).count_tokens(ask(data, kind=kind))


def test_frames_kept_and_decoded_bytes(processor):
    limits = Limits(max_frames=8, max_decoded_bytes=4 * 224 * 128 * 3)
    assert len(load_video(PLAIN.data, fps=1, limits=limits).frames) == 4
    for options, name in [
        ({}, "max_frames"),
        ({"num_frames": 10**12}, "max_frames"),
        ({"fps": 2}, "decoded"),
    ]:
        with pytest.raises(LimitError, match=name):
            load_video(PLAIN.data, limits=limits, **options)
    with pytest.raises(LimitError, match="max_frames"):
        processor(limits=limits)(ask(PLAIN.data, kind="video", fps=5))
    one = processor()(ask(PNG)).items[0].pixels.nbytes
    with pytest.raises(LimitError, match="max_decoded_bytes"):
        processor(limits=Limits(max_decoded_bytes=one))(ask(PNG, encode(card(), "BMP")))


def test_text_and_messages(processor):
    process = processor(limits=Limits(max_text_length=100, max_messages=2))
    with pytest.raises(LimitError, match="max_text_length"):
        process([{"role": "user", "content": "x" * 60}] * 2)
    with pytest.raises(LimitError, match="max_messages"):
        process([{"role": "user", "content": "x"}] * 3)


@pytest.mark.parametrize(("kind", "data"), [("image", PNG), ("video", PLAIN.data)], ids=["image", "video"])
def test_decode_time(kind, data, processor):
    with pytest.raises(LimitError, match="max_decode_seconds"):
        processor(limits=Limits(max_decode_seconds=1e-9))(ask(data, kind=kind))


def test_limits_can_be_lifted(server):
    limits = Limits(**dict.fromkeys(Limits.__dataclass_fields__, math.inf))
    server.routes["/v"] = PLAIN.data
    assert len(load_video(f"{server.url}/v", limits=limits).frames) == 40


@pytest.mark.parametrize("value", [0, -1, None, "1GB", True, math.nan])
def test_a_bad_limit_is_named(value):
    with pytest.raises(OptionError, match="max_frames"):
        Limits(max_frames=value)


def test_pillows_own_limit_is_neither_used_nor_changed(monkeypatch):
    from PIL import Image

    files = [encode(card(800, 800).convert("P"), kind) for kind in ("PNG", "TIFF", "BMP", "WEBP", "GIF")]
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 200_000)
    assert all(load_image(data).shape == (800, 800, 3) for data in files)
    assert Image.MAX_IMAGE_PIXELS == 200_000


def test_a_jpeg_of_endless_scans_is_refused():
    data = encode(card(), "JPEG", progressive=True)
    with pytest.raises(DecodeError, match="scans"):
        load_image(data[:-2] + data[data.rindex(b"\xff\xda") : -2] * 600 + data[-2:])


def test_a_frame_that_grows_past_the_limit_midway():
    data = Clip("a.ts").data + Clip("b.ts", size=(448, 256), b_frames=2, number_from=40).data
    with pytest.raises(LimitError, match="max_frame_pixels"):
        load_video(data, limits=Limits(max_frame_pixels=224 * 128))


def test_a_two_hour_film_is_within_the_defaults(tmp_path, processor):
    path = film(tmp_path / "film.mp4", seconds=7200)
    item = processor()(ask(path, kind="video", num_frames=16)).items[0]
    assert item.timestamps == tuple(range(0, 7200, 450))
    assert read_numbers(item.pixels) == [int(time * 25) % 200 for time in item.timestamps]
    with pytest.raises(LimitError, match="take fewer with fps or num_frames"):
        load_video(path)


def test_a_long_file_with_no_index_is_refused_from_its_opening(tmp_path):
    path = film(tmp_path / "film.mkv", seconds=200)
    for options, count in [({}, 5000), ({"fps": 5}, 1000), ({"num_frames": 300}, 300)]:
        for name, enough in [("max_frames", count), ("max_decoded_bytes", count * 64 * 32 * 3)]:
            with pytest.raises(LimitError, match=f"opening alone.*{name}"):
                load_video(path, limits=Limits(**{name: enough // 2}), **options)
        assert len(load_video(path, limits=Limits(max_frames=count), **options).frames) == count
    assert len(load_video(path, start_time=199, limits=Limits(max_frames=25)).frames) == 25


def test_far_too_many_frames_are_told_from_a_sample(tmp_path, monkeypatch):
    monkeypatch.setattr("mmproc.media.video.packets._FAIR_SAMPLE", 1024)
    path = film(tmp_path / "film.mkv", seconds=200)
    with pytest.raises(LimitError, match="by its size and duration"):
        load_video(path, num_frames=1, limits=Limits(max_source_frames=3000))
    assert load_video(path, num_frames=1, limits=Limits(max_source_frames=5000)).duration == 200


CAPPED = """
import json, resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
from mmproc import MMProcError, MultiModalProcessor
processor = MultiModalProcessor.from_pretrained(sys.argv[1], num_threads=2)
for messages in json.load(sys.stdin):
    try:
        print(processor(messages).items[0].source_size)
    except MMProcError as error:
        print(type(error).__name__, error)
"""


def claiming(kind, side):
    """A small file whose header claims a huge square."""
    data = bytearray(encode(card(), kind))
    if kind == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    elif kind == "GIF":
        struct.pack_into("<HH", data, 6, side, side)
    elif kind == "BMP":
        struct.pack_into("<II", data, 18, side, side)
    else:
        for tag in (b"\0\1\4\0\1\0\0\0", b"\1\1\4\0\1\0\0\0"):
            struct.pack_into("<I", data, data.index(tag) + 8, side)
    return data


def huge_frames():
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mov") as container:
        stream = container.add_stream("png", 1, width=16_000, height=16_000, pix_fmt="gray")
        packet = av.Packet(flat_png(16_000, 16_000))
        packet.stream, packet.pts, packet.dts = stream, 0, 0
        container.mux(packet)
    return buffer.getvalue()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space")
def test_in_a_process_capped_at_2_gb(tmp_path, checkpoint):
    def saved(name, data, size=None):
        with open(tmp_path / name, "wb") as file:
            file.write(data)
            file.truncate(size)
        return str(tmp_path / name)

    clip = str(SAMPLES / "clip.mp4")
    cases = [
        *((ask(saved(k, claiming(k, 60_000))), "max_image_pixels") for k in ("JPEG", "GIF", "BMP", "TIFF")),
        (ask(saved("png", png_by_hand(2**31 - 1, 2**31 - 1, 8, 6, b""))), "max_image_pixels"),
        (ask(saved("hollow", claiming("JPEG", 16_000))), "truncated"),
        (ask(saved("long", PNG, 3 << 30)), "max_image_bytes"),
        (ask(saved("longer", PLAIN.data, 65 << 30), kind="video"), "max_item_bytes"),
        (ask(saved("frames", huge_frames()), kind="video"), "max_frame_pixels"),
        (ask(saved("gif", claiming("GIF", 60_000)), kind="video"), "Error"),
        (ask(clip, kind="video", num_frames=10**9), "max_frames"),
        (
            ask(*[clip] * 8, kind="video", num_frames=48, min_pixels=10**7, max_pixels=10**7),
            "max_decoded_bytes",
        ),
        (ask(saved("photo", flat_jpeg(16_320, 12_240))), "(16320, 12240)"),
    ]
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, checkpoint("qwen2_5_vl")],
        input=json.dumps([messages for messages, _ in cases]),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for line, (_, expected) in zip(done.stdout.splitlines(), cases, strict=True):
        assert expected in line
