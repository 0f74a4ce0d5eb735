import io
import sys
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import islice
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

from mmproc import Limits, MediaPolicy, load_video
from mmproc.errors import DecodeError, MissingDependencyError, OptionError
from mmproc.media import DecodeOptions, open_source, open_video
from mmproc.media.failures import Damage
from mmproc.media.video import packets, seeking
from tests.media.chat import ask
from tests.media.clips import (
    AWKWARD_CLIPS,
    PLAIN,
    VARIABLE,
    Clip,
    add_clip,
    bar_error,
    numbered,
    read_numbers,
)
from tests.media.pictures import card, cutout, difference, encode, on
from tests.support.media import SAMPLES, photo, write_video

LONG = Clip("long.mp4", size=(64, 32), frame_ms=(40,) * 200, b_frames=3)
OPEN_GOP = LONG.like("open_gop.mp4", tuning="open-gop=1")
REFRESH = LONG.like("refresh.mp4", size=(224, 32), b_frames=0, tuning="intra-refresh=1")
SEEKING = [
    *(LONG.like(f"h264.{suffix}") for suffix in ("mp4", "mov", "mkv", "ts", "avi", "flv", "h264")),
    *(OPEN_GOP.like(f"open_gop.{suffix}") for suffix in ("mp4", "mkv", "ts", "avi")),
    *(LONG.like(f"hevc.{suffix}", codec="libx265", size=(64, 64)) for suffix in ("mp4", "mkv", "ts")),
    LONG.like("layers.mp4", codec="libx265", size=(64, 64), tuning="temporal-layers=3"),
    REFRESH,
    LONG.like("fragments.mp4", muxer=(("movflags", "frag_keyframe+empty_moov"),)),
    LONG.like("trimmed.mp4", start_ms=-680),
    LONG.like("variable.mp4", frame_ms=(40, 40, 200, 10) * 50),
    LONG.like("variable.mkv", frame_ms=(40, 40, 200, 10) * 50),
    LONG.like("vp8.webm", codec="libvpx", b_frames=0),
    LONG.like("vp9.webm", codec="libvpx-vp9", b_frames=0),
    LONG.like("live.webm", codec="libvpx-vp9", b_frames=0, muxer=(("live", "1"),)),
    LONG.like("av1.mkv", codec="libsvtav1", size=(64, 64)),
    LONG.like("mpeg4.avi", codec="mpeg4", b_frames=2),
    LONG.like("mpeg2.mpg", codec="mpeg2video", b_frames=2),
]
MORE_SHAPES = [
    Clip("rotate_270.mov", size=(128, 224), clockwise=270),
    Clip("rotate_90.mkv", size=(128, 224), clockwise=90),
    Clip("mirrored.mp4", mirrored=True),
    Clip("turned_and_mirrored.mp4", size=(128, 224), clockwise=90, mirrored=True),
    Clip("turned_non_square.mp4", size=(128, 224), clockwise=90, pixel_aspect=Fraction(4, 3)),
    Clip("narrow_pixels.ts", pixel_aspect=Fraction(8, 9)),
    Clip("odd_420.webm", "libvpx-vp9", size=(225, 127)),
    Clip("av1_709_full_10bit.webm", "libsvtav1", pixel_format="yuv420p10le", bt709=True, full_range=True),
    Clip("late_start.mkv", start_ms=10_000),
    *(Clip(f"one_frame.{suffix}", frame_ms=(100,)) for suffix in ("mkv", "avi", "mov")),
    Clip("long_last_frame.mp4", frame_ms=(100,) * 9 + (3000,)),
]


def named(clips):
    return pytest.mark.parametrize("clip", clips, ids=lambda clip: clip.name)


def reader(value, **options):
    return open_video(open_source(value, MediaPolicy(), Limits()), DecodeOptions(**options), Limits())


def decode_from_the_start(data):
    with av.open(io.BytesIO(data)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize("fps", [24, Fraction(30000, 1001)])
def test_a_clean_video_equals_transformers(fps, tmp_path):
    from transformers.video_utils import load_video as their_video

    made = write_video(tmp_path / "clip.mp4", [photo(202, 114, seed) for seed in range(50)], fps)
    for path in (str(made), str(SAMPLES / "clip.mp4")):
        for options in ({}, {"fps": 2}, {"fps": 5}, {"num_frames": 7}):
            frames, metadata = their_video(path, backend="pyav", **options)
            video = load_video(path, **options)
            assert np.array_equal(video.frames, frames)
            assert video.timestamps.tolist() == list(metadata.timestamps)
            assert video.source_fps == metadata.fps


@named(MORE_SHAPES)
def test_shape_colour_and_time(clip):
    video = load_video(clip.data)
    assert video.frames.shape[1:] == (*clip.size[::-1], 3)
    assert read_numbers(video.frames) == clip.numbers
    assert [*video.timestamps, video.duration] == pytest.approx([*clip.times, clip.duration])
    assert bar_error(video.frames) <= 6


@named(SEEKING)
def test_seeking_equals_decoding_from_the_start(clip):
    video, everything = reader(clip.data), decode_from_the_start(clip.data)
    assert read_numbers(everything) == clip.numbers
    assert video.times == pytest.approx(clip.times)
    rng = np.random.default_rng(0)
    choices = [np.sort(rng.integers(0, len(everything), count)) for count in (1, 2, 3, 5, 20) * 2]
    around_a_keyframe = [[index] for index in range(104, 122)]
    for turn, indices in enumerate([range(len(everything)), *choices, *around_a_keyframe]):
        frames = list(video.frames(indices, threads=1 + turn % 2))
        assert np.array_equal(frames, [everything[index] for index in indices]), indices


def record_yields(monkeypatch, owner, name):
    """A list that gathers all that a generator function yields from now on."""
    original, yielded = getattr(owner, name), []

    def recording(*arguments):
        for value in original(*arguments):
            yielded.append(value)
            yield value

    monkeypatch.setattr(owner, name, recording)
    return yielded


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts"])
def test_only_what_is_needed_is_read_and_decoded(suffix, monkeypatch):
    video = reader(LONG.like(f"h264.{suffix}").data)
    read = record_yields(monkeypatch, seeking, "demux")
    decoded = record_yields(monkeypatch, seeking._RunDecoder, "_decode_packets")
    assert read_numbers(list(video.frames([11, 191]))) == [11, 191]
    assert 2 <= len(read) < 60
    assert 2 <= len(decoded) < 16  # of the 24 from each keyframe on


@named([clip for clip in SEEKING if clip.name in ("h264.mp4", "open_gop.mp4", "hevc.mp4", "variable.mp4")])
def test_an_mp4s_index_tells_what_its_packets_do(clip):
    with av.open(io.BytesIO(clip.data)) as container:
        stream = container.streams.video[0]
        everything = list(packets.demux(container, stream))
        source = open_source(clip.data, MediaPolicy(), Limits())
        indexed = packets.from_mp4_index(source, stream, everything[:16])
        scanned = packets.scan(source, stream, everything, Limits(), Damage(allowed=False))
    assert np.array_equal(indexed.pts, scanned.pts)
    assert indexed.keyframes == scanned.keyframes
    assert reader(clip.data).duration == pytest.approx(clip.duration)


def test_a_recording_that_starts_between_keyframes():
    data = OPEN_GOP.like("open_gop.ts").data
    video = load_video(data[188 * 40 :])
    numbers = read_numbers(video.frames)
    assert 0 < numbers[0] < 60
    assert numbers == list(range(numbers[0], 200))
    assert video.timestamps == pytest.approx(np.arange(len(numbers)) * 0.04)


def test_a_cut_that_leaves_a_packet_before_time_zero():
    buffer = io.BytesIO()
    with av.open(buffer, "w", "matroska", container_options={"avoid_negative_ts": "disabled"}) as file:
        reel = add_clip(file, OPEN_GOP.like("hevc.mkv", codec="libx265"))
        at = next(
            i for i, packet in enumerate(reel) if i and packet.is_keyframe and reel[i + 1].pts < packet.pts
        )
        zero = reel[at].pts
        for packet in reel[at:]:
            packet.pts, packet.dts = packet.pts - zero, packet.dts - zero
            file.mux(packet)
    for options in ({}, {"num_frames": 3}):
        video = load_video(buffer.getvalue(), **options)
        assert read_numbers(video.frames) == np.rint(video.timestamps * 25 + zero / 40).tolist()
        assert video.duration == pytest.approx(8 - zero / 1000)


def test_an_avi_written_to_a_pipe():
    chunks = []
    with av.open(SimpleNamespace(write=chunks.append), "w", "avi") as file:
        file.mux(add_clip(file, Clip("piped.avi")))
    assert read_numbers(load_video(b"".join(chunks)).frames) == PLAIN.numbers


def test_colour_matrices_that_ffmpeg_does_not_convert():
    def tagged(matrix):
        clip = Clip(f"matrix_{matrix}.ts", frame_ms=(100,) * 3, tuning=f"colormatrix={matrix}")
        return load_video(clip.data).frames

    assert np.array_equal(tagged("bt2020c"), tagged("bt2020nc"))
    with pytest.raises(DecodeError, match="colour matrix"):
        tagged("YCgCo")


def test_joined_recordings_with_a_change_of_size():
    data = Clip("a.ts", b_frames=2).data + Clip("b.ts", size=(448, 256), b_frames=2, number_from=40).data
    video = load_video(data)
    assert video.frames.shape == (80, 128, 224, 3)
    assert read_numbers(video.frames) == list(range(80))
    assert video.timestamps == pytest.approx(np.arange(80) / 10)
    assert np.array_equal(list(reader(data).frames([3, 77])), video.frames[[3, 77]])


@pytest.mark.parametrize(("muxer", "marked"), [("mp4", True), ("mp4", False), ("matroska", False)])
@pytest.mark.parametrize("codec", ["mjpeg", "libx264"])
def test_cover_art_before_the_film(muxer, marked, codec):
    buffer = io.BytesIO()
    with av.open(buffer, "w", muxer) as container:
        cover = container.add_stream(codec, 1, width=320, height=320)
        cover.pix_fmt = "yuvj420p"
        if marked and codec == "mjpeg":
            cover.disposition = av.stream.Disposition.attached_pic
        film = add_clip(container, PLAIN)
        container.mux([*cover.encode(av.VideoFrame.from_image(card(320, 320))), *cover.encode(), *film])
    assert read_numbers(load_video(buffer.getvalue()).frames) == PLAIN.numbers


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animation_is_a_video(kind):
    first, *others = (Image.fromarray(numbered(number)) for number in range(100))
    lengths = [100, 300, 50, 50] * 25
    data = encode(first, kind, save_all=True, append_images=others, duration=lengths, method=0)
    video = load_video(data)
    assert read_numbers(video.frames) == list(range(100))
    assert [*video.timestamps, video.duration] == pytest.approx(np.cumsum([0, *lengths]) / 1000)
    assert np.array_equal(list(reader(data).frames([2, 97])), video.frames[[2, 97]])


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP"])
def test_an_animations_transparency(kind):
    clear = cutout()
    clear.putalpha(clear.getchannel("A").point(lambda alpha: 255 * (alpha > 0)))
    data = encode(clear, kind, save_all=True, append_images=[card().convert("RGBA")], duration=100)
    first, second = load_video(data, background="blue").frames
    assert difference(first, on("blue", clear)) <= 3
    assert difference(second, card()) <= 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "HEIC", "AVIF"])
def test_a_still_is_not_a_video(kind):
    with pytest.raises(DecodeError, match="it is an image"):
        load_video(encode(card(), kind))


@pytest.mark.parametrize(
    ("clip", "options", "numbers"),
    [
        (PLAIN, {"fps": 1}, [0, 10, 20, 30]),
        (PLAIN, {"fps": 0.01}, [0]),
        (PLAIN, {"fps": 1e9}, list(range(40))),
        (PLAIN, {"num_frames": 2}, [0, 20]),
        (PLAIN, {"start_time": 1, "end_time": 1.3}, [10, 11, 12]),
        (PLAIN, {"start_time": 2, "end_time": 99, "fps": 2}, [20, 25, 30, 35]),
        (PLAIN, {"start_time": 1.02, "end_time": 1.08}, [10]),
        (PLAIN, {"end_time": 0.2, "num_frames": 4}, [0, 0, 1, 1]),
        (VARIABLE, {"fps": 0.5}, [0, 26, 30, 33, 36]),
        (VARIABLE, {"start_time": 0.5, "end_time": 2.5, "num_frames": 2}, [12, 25]),
    ],
)
def test_sampling(clip, options, numbers):
    video = load_video(clip.data, **options)
    assert read_numbers(video.frames) == numbers
    assert video.timestamps == pytest.approx(clip.times[numbers])


@pytest.mark.parametrize(
    "options",
    [
        {"fps": 0},
        {"fps": float("nan")},
        {"fps": "fast"},
        {"num_frames": 2.5},
        {"num_frames": True},
        {"fps": 1, "num_frames": 2},
        {"start_time": -1},
        {"start_time": 4},
        {"start_time": 2, "end_time": 1},
        {"video_backend": "opencv"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(OptionError, match=next(iter(options))):
        load_video(PLAIN.data, **options)


def test_one_reader_serves_several_threads():
    video = reader(LONG.data)
    choices = [[start, start, start + 100] for start in range(0, 100, 9)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda indices: read_numbers(list(video.frames(indices))), choices)) == choices
    with pytest.raises(OptionError, match="in order"):
        list(islice(video.frames([2, 1]), 1))


@named([PLAIN, *MORE_SHAPES[:1], *AWKWARD_CLIPS[3:4]])
def test_fast_decode_leaves_video_exact(clip, processor):
    messages = ask(clip.data, kind="video", max_pixels=168 * 84)
    exact, fast = processor()(messages), processor(fast_decode=True)(messages)
    assert np.array_equal(exact.input_ids, fast.input_ids)
    assert bar_error(fast.items[0].pixels) <= 6
    assert np.array_equal(exact.items[0].pixels, fast.items[0].pixels)
    assert exact.items[0].key == fast.items[0].key


DECORD_REFUSES = {"av1.mp4", "vp9_live.webm", "late_start.ts", "trimmed_edit_list.mp4", "mirrored.mp4"}


@named([*AWKWARD_CLIPS, MORE_SHAPES[2], OPEN_GOP, REFRESH, LONG.like("h264.mkv")])
def test_decord_is_right_or_refuses(clip, tmp_path):
    pytest.importorskip("decord")
    path = tmp_path / "%03d.png"  # to FFmpeg, a pattern for other files
    path.write_bytes(clip.data)
    if clip.name in DECORD_REFUSES:
        with pytest.raises(DecodeError, match=r"decord cannot .* use video_backend='pyav'"):
            load_video(path, video_backend="decord")
        return
    for source, options in ((path, {}), (clip.data, {"num_frames": 7})):
        video, theirs = load_video(source, video_backend="decord", **options), load_video(source, **options)
        assert read_numbers(video.frames) == read_numbers(theirs.frames)
        assert np.array_equal(video.timestamps, theirs.timestamps)
        assert bar_error(video.frames) <= 6


def test_decord_through_the_processor(processor, monkeypatch):
    decord, opened = pytest.importorskip("decord"), []
    real = decord.VideoReader.__init__
    monkeypatch.setattr(decord.VideoReader, "__init__", lambda *a, **k: opened.append(1) or real(*a, **k))
    item = processor(video_backend="decord")(ask(PLAIN.data, kind="video")).items[0]
    assert opened
    assert read_numbers(item.pixels) == list(range(0, 40, 5))


def test_decord_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "decord", None)
    with pytest.raises(MissingDependencyError, match=r"mmproc\[decord\]"):
        load_video(PLAIN.data, video_backend="decord")
