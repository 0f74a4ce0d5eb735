"""Videos that take more than decoding to look as they do in a player."""

import io
import struct

import av
import numpy as np
import pytest

from mmproc import Limits, MediaPolicy, load_video
from mmproc.errors import DecodeError, LimitError, MediaWarning
from mmproc.media import DecodeOptions, open_source, open_video
from tests.media.clips import FASTSTART, PLAIN, VARIABLE, read_numbers
from tests.media.hdr import BT2020, HLG, PQ, bars, check_bars


def reader(data, **options):
    return open_video(open_source(data, MediaPolicy(), Limits()), DecodeOptions(**options), Limits())


def write(frames, codec, muxer, pixel_format, options=None, **settings):
    with av.open(file := io.BytesIO(), "w", format=muxer) as container:
        stream = container.add_stream(codec, rate=25, options=options or {})
        stream.width, stream.height, stream.pix_fmt = frames[0].width, frames[0].height, pixel_format
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        for frame in [*frames, None]:
            container.mux(stream.encode(frame))
    return file.getvalue()


def with_broken_packet(data, position):
    with av.open(io.BytesIO(data)) as container:
        packet = list(container.demux(video=0))[position]
    start = data.index(bytes(packet), packet.pos)
    return data[:start] + bytes(packet.size) + data[start + packet.size :]


def test_ordinary_videos_keep_their_cache_keys():
    assert {reader(clip.data).variant for clip in (PLAIN, VARIABLE, PLAIN.like("a.mkv"))} == {""}


@pytest.mark.parametrize(("transfer", "matrix"), [(PQ, BT2020), (HLG, BT2020), (HLG, 2)])
def test_hdr_is_tone_mapped(transfer, matrix):
    r, g, b = np.moveaxis(bars(transfer), -1, 0)
    y = 0.2627 * r + 0.678 * g + 0.0593 * b
    u, v = (512 + 896 * chroma[::2, ::2] for chroma in ((b - y) / 1.8814, (r - y) / 1.4746))
    frame = av.VideoFrame(144, 16, "yuv420p10le")
    for plane, codes in zip(frame.planes, (64 + 876 * y, u, v), strict=True):
        padding = ((0, 0), (0, plane.line_size // 2 - plane.width))
        plane.update(np.pad(np.rint(codes).astype("<u2"), padding).tobytes())
    tags = {"color_trc": transfer, "color_primaries": BT2020, "colorspace": matrix}
    data = write([frame], "libx264", "mp4", "yuv420p10le", {"qp": "0"}, **tags)
    check_bars(load_video(data).frames[0], tolerance=6)
    assert reader(data).variant


def moving_bar(moment):
    """A black bar that crosses a white picture, above fine lines that stand still."""
    pixels = np.full((64, 192, 3), 255, np.uint8)
    pixels[:32, 10 * moment : 10 * moment + 30] = 0
    pixels[48] = 0
    pixels[55] = 0
    return pixels


@pytest.mark.parametrize(
    ("codec", "muxer", "options", "first_field"),
    [
        ("libx264", "mp4", {"x264-params": "tff=1", "crf": "5"}, 0),
        ("libx264", "mpegts", {"x264-params": "bff=1", "crf": "5"}, 1),
        ("mpeg2video", "mpeg", {"flags": "+ildct+ilme", "qmax": "2"}, 1),
    ],
)
def test_interlaced_video_shows_its_first_fields(codec, muxer, options, first_field):
    frames = []
    for number in range(8):
        woven = moving_bar(2 * number + 1)
        woven[first_field::2] = moving_bar(2 * number)[first_field::2]
        frames.append(av.VideoFrame.from_ndarray(woven, "rgb24"))
    if first_field == 0:
        graph = av.filter.Graph()
        source = graph.add("buffer", "video_size=192x64:pix_fmt=rgb24:time_base=1/25")
        graph.link_nodes(source, graph.add("setfield", "tff"), graph.add("buffersink")).configure()
        frames = [graph.push(frame) or graph.pull() for frame in frames]
    data = write(frames, codec, muxer, "yuv420p", options)
    shown = load_video(data).frames
    errors = np.abs(shown.astype(int) - [moving_bar(2 * number) for number in range(8)])
    assert errors[:, 4:26].max() < 60
    assert errors[1:-1, 44:60].mean() < 3  # what stands still keeps the rows of both fields
    assert np.array_equal(list(reader(data).frames([0, 3, 7])), shown[[0, 3, 7]])
    assert reader(data).variant


@pytest.mark.parametrize("codec", ["libvpx", "libvpx-vp9"])
def test_webm_alpha_is_laid_on_the_background(codec):
    pixels = np.zeros((64, 96, 4), np.uint8)
    pixels[..., 3] = np.repeat([0, 128, 255], 32)
    frames = [av.VideoFrame.from_ndarray(pixels, "rgba") for _ in range(24)]
    data = write(frames, codec, "webm", "yuva420p", {"auto-alt-ref": "0", "g": "10", "deadline": "realtime"})
    shown = load_video(data, num_frames=2, background="red").frames[:, 32, 16::32]
    assert np.abs(shown.astype(int) - [(255, 0, 0), (127, 0, 0), (0, 0, 0)]).max() <= 4
    assert reader(data).variant


def cropped_mp4(data):
    """The index comes last in the file, so it can grow without moving a frame."""
    box = struct.pack(">I4s8i", 40, b"clap", 100, 1, 60, 1, -42, 1, -24, 1)
    data = bytearray(data)
    at = data.rindex(b"avcC") - 4
    for kind in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        start = data.rindex(kind, 0, at) - 4
        data[start : start + 4] = (int.from_bytes(data[start : start + 4]) + len(box)).to_bytes(4)
    return bytes(data[:at] + box + data[at:])


@pytest.mark.parametrize("turns", [0, 2])
def test_an_mp4_is_cropped_and_then_turned(turns):
    whole = PLAIN.like("a.mp4", clockwise=90 * turns).data
    stored = np.rot90(load_video(whole, fps=1).frames, turns, (1, 2))
    expected = np.rot90(stored[:, 10:70, 20:120], -turns, (1, 2))
    assert np.array_equal(load_video(cropped_mp4(whole), fps=1).frames, expected)
    assert reader(cropped_mp4(whole)).variant


def test_a_matroska_file_is_cropped():
    whole = PLAIN.like("a.mkv").data
    at = whole.index(b"\x55\xb0", whole.index(b"\xb0\x81\xe0"))  # the colour tags make way for the crop
    length = 3 + (whole[at + 2] & 0x7F)
    margins = b"\x54\xcc\x81\x14\x54\xaa" + bytes([0x80 | length - 7]) + (28).to_bytes(length - 7)
    cropped = whole[:at] + margins + whole[at + length :]
    assert np.array_equal(load_video(cropped, fps=1).frames, load_video(whole, fps=1).frames[:, :100, 20:])


@pytest.mark.parametrize(
    "clip", [PLAIN, PLAIN.like("b.mp4", b_frames=2), PLAIN.like("a.mkv")], ids=lambda c: c.name
)
@pytest.mark.parametrize("position", [13, 24])
@pytest.mark.parametrize("threads", [1, 2])
def test_a_broken_frame_costs_only_its_neighbours_when_that_is_allowed(clip, position, threads):
    data = with_broken_packet(clip.data, position)
    with pytest.raises(DecodeError, match="damaged near"):
        load_video(data)
    with pytest.warns(MediaWarning, match="damaged near"):
        video = load_video(data, allow_damaged=True, num_threads=threads)
    sound = load_video(clip.data, allow_damaged=True)
    assert (len(video.changes), sound.changes) == (1, ())
    other_groups = np.arange(40) // 12 != position // 12
    assert np.array_equal(video.frames[other_groups], sound.frames[other_groups])


def test_a_broken_first_frame_costs_only_the_opening():
    data = with_broken_packet(PLAIN.data, 0)
    with pytest.raises(DecodeError, match="damaged at its start"):
        load_video(data)
    with pytest.warns(MediaWarning, match="damaged"):
        video = load_video(data, allow_damaged=True)
    assert read_numbers(video.frames)[-28:] == PLAIN.numbers[12:]


@pytest.mark.parametrize(
    "clip",
    [FASTSTART, *(PLAIN.like(f"a.{end}") for end in ("mkv", "ts", "avi", "flv"))],
    ids=lambda c: c.name,
)
def test_a_cut_video_gives_its_opening_when_that_is_allowed(clip):
    with pytest.warns(MediaWarning, match="truncated"):
        video = load_video(clip.data[: len(clip.data) * 4 // 5 + 1], allow_damaged=True)
    numbers = read_numbers(video.frames[:-1])  # the last may be half drawn
    assert len(numbers) >= 12
    assert numbers == clip.numbers[: len(numbers)]


def test_a_lack_of_memory_is_not_damage(monkeypatch):
    data = PLAIN.data

    def fail(*_, **__):
        raise av.error.MemoryError(12, "Cannot allocate memory")

    monkeypatch.setattr(av, "open", fail)
    with pytest.raises(LimitError, match="not enough memory"):
        load_video(data, allow_damaged=True)
