"""Videos as people really save them. Each frame bears its number, above bars of known colours."""

import io
import os
import tempfile
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from pathlib import Path

import av
import numpy as np

from tests.media.pictures import COLOURS

os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder prints errors only

BITS = 8
MILLISECOND = Fraction(1, 1000)
_ENCODER_OPTIONS = {
    "libx264": {"crf": "12", "preset": "veryfast", "x264-params": "scenecut=0:b-adapt=0"},
    "libx265": {"crf": "12", "preset": "superfast", "x265-params": "log-level=none:pools=none:scenecut=0"},
    "libvpx-vp9": {"crf": "12", "b": "0", "cpu-used": "5"},
    "libvpx": {"crf": "4", "b": "2M"},
    "libsvtav1": {"crf": "12", "preset": "10", "svtav1-params": "lp=1"},
    "mpeg4": {"qmax": "2", "sc_threshold": "1000000000"},
    "mpeg2video": {"qmax": "2", "sc_threshold": "1000000000"},
}


@dataclass(frozen=True)
class Clip:
    """The defaults are the plainest video: 4 s of H.264, tagged limited-range BT.601."""

    name: str
    codec: str = "libx264"
    size: tuple[int, int] = (224, 128)  # as shown
    frame_ms: tuple[int, ...] = (100,) * 40
    start_ms: int = 0  # below zero, an MP4 edit list hides the frames before zero
    b_frames: int = 0
    pixel_format: str = "yuv420p"
    bt709: bool = False
    full_range: bool = False
    clockwise: int = 0  # the turn that a player applies
    mirrored: bool = False  # left to right, after the turn
    pixel_aspect: Fraction = Fraction(1)
    muxer: tuple[tuple[str, str], ...] = ()
    tuning: str = ""  # for x264 or x265
    number_from: int = 0

    @property
    def starts(self):
        return np.cumsum([self.start_ms, *self.frame_ms[:-1]]).tolist()

    @property
    def times(self):
        shown = np.array([start for start in self.starts if start >= 0])
        return (shown - shown[0]) / 1000

    @property
    def duration(self):
        return self.times[-1] + self.frame_ms[-1] / 1000

    @property
    def numbers(self):
        return [number for number, start in enumerate(self.starts, self.number_from) if start >= 0]

    @property
    def data(self):
        return _encode(self)

    def like(self, name, **changes):
        return replace(self, name=name, **changes)


PLAIN = Clip("h264_bt601.mp4")
FASTSTART = Clip("faststart.mp4", muxer=(("movflags", "faststart"),))
VARIABLE = Clip("variable_rate.mp4", frame_ms=(40,) * 25 + (600,) * 15)
AWKWARD_CLIPS = [
    PLAIN,
    Clip("h264_bt709.mp4", bt709=True),
    Clip("h264_bt601_full_range.mp4", full_range=True),
    Clip("h264_bt709_full_range.mp4", bt709=True, full_range=True),
    Clip("h264_b_frames.mp4", b_frames=3),
    Clip("hevc.mp4", "libx265", b_frames=3),
    Clip("hevc_10bit.mp4", "libx265", pixel_format="yuv420p10le"),
    Clip("av1.mp4", "libsvtav1"),
    Clip("vp9.webm", "libvpx-vp9"),  # WebM headers hold no frame count
    Clip("vp9_live.webm", "libvpx-vp9", muxer=(("live", "1"),)),  # nor a duration or seek index
    Clip("rotate_90.mp4", size=(128, 224), clockwise=90),
    Clip("rotate_180.mp4", clockwise=180),
    VARIABLE,
    Clip("late_start.mp4", start_ms=10_000),
    Clip("late_start.ts", start_ms=10_000),
    Clip("trimmed_edit_list.mp4", start_ms=-800),
    Clip("odd_size.mp4", size=(225, 127), pixel_format="yuv444p"),
    Clip("non_square_pixels.mp4", pixel_aspect=Fraction(4, 3)),
    Clip("one_frame.mp4", frame_ms=(100,)),
    Clip("three_frames.mp4", frame_ms=(100,) * 3),
]


def broken_videos():
    """By file name, the bytes and what the refusal must say."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", "mp4") as file:
        stream = file.add_stream("aac", 16_000, layout="mono")
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 16_000), np.float32), "fltp", "mono")
        silence.sample_rate, silence.pts = 16_000, 0
        file.mux(stream.encode(silence) + stream.encode())
    return {
        "truncated.mp4": (PLAIN.data[: len(PLAIN.data) * 2 // 3], "truncated"),
        "truncated_faststart.mp4": (FASTSTART.data[: len(FASTSTART.data) * 2 // 3], "truncated"),
        "audio_only.mp4": (buffer.getvalue(), "no video stream"),
    }


def numbered(number, width=224, height=128):
    """The number as black and white blocks, highest bit on the left, above colour bars."""
    x = np.arange(width)
    pixels = np.array(COLOURS, np.uint8)[x * len(COLOURS) // width][None].repeat(height, axis=0)
    pixels[: height // 2] = 255 * (number >> (BITS - 1 - x * BITS // width) & 1)[:, None]
    return pixels


def _centres(frames, row, count):
    frames = np.asarray(frames)
    return frames[:, int(frames.shape[1] * row), (2 * np.arange(count) + 1) * frames.shape[2] // (2 * count)]


def read_numbers(frames):
    return ((_centres(frames, 0.25, BITS)[..., 0] > 127) @ (1 << np.arange(BITS)[::-1])).tolist()


def bar_error(frames):
    return np.abs(_centres(frames, 0.75, len(COLOURS)).astype(int) - COLOURS).max()


def _to_frame(rgb, clip):
    """Convert by the standards' own formulae, so that no decoder's habit is baked into the file."""
    kr, kb = (0.2126, 0.0722) if clip.bt709 else (0.299, 0.114)
    r, g, b = np.moveaxis(rgb.astype(np.float32) / 255, -1, 0)
    y = kr * r + (1 - kr - kb) * g + kb * b
    black, luma, chroma = (0, 255, 255) if clip.full_range else (16, 219, 224)
    step = 1 if "444" in clip.pixel_format else 2
    u, v = (b - y) / (2 - 2 * kb), (r - y) / (2 - 2 * kr)
    planes = [black + luma * y, *(128 + chroma * c[::step, ::step] for c in (u, v))]
    scale, dtype = (4, "<u2") if clip.pixel_format.endswith("10le") else (1, "u1")
    frame = av.VideoFrame(rgb.shape[1], rgb.shape[0], clip.pixel_format)
    for plane, values in zip(frame.planes, planes, strict=True):
        padded = np.zeros((plane.height, plane.line_size // np.dtype(dtype).itemsize), dtype)
        padded[:, : plane.width] = np.rint(values * scale)
        plane.update(padded.tobytes())
    return frame


def add_clip(container, clip):
    """Add a stream to an output, and return its packets."""
    options = dict(_ENCODER_OPTIONS[clip.codec])
    if clip.tuning:
        options[f"{clip.codec[3:]}-params"] += f":{clip.tuning}"
    rate = Fraction(1000, clip.frame_ms[0])
    # AVI and MPEG-2 count in frames.
    tick = 1 / rate if clip.name.endswith(".avi") or clip.codec == "mpeg2video" else MILLISECOND
    stream = container.add_stream(clip.codec, rate, options)
    codec = stream.codec_context
    width, height = clip.size[::-1] if clip.clockwise % 180 else clip.size
    codec.width, codec.height = round(width / clip.pixel_aspect), height
    codec.pix_fmt, codec.sample_aspect_ratio = clip.pixel_format, clip.pixel_aspect
    codec.time_base, codec.thread_count = tick, 1
    codec.gop_size, codec.max_b_frames = 12, clip.b_frames
    codec.colorspace, codec.color_range = 1 if clip.bt709 else 6, 2 if clip.full_range else 1
    if clip.clockwise or clip.mirrored:
        stream.set_display_rotation(-clip.clockwise, hflip=clip.mirrored)
    shown = (codec.height, codec.width) if clip.clockwise % 180 else (codec.width, codec.height)
    packets, lengths = [], {}
    for number, (start, length) in enumerate(zip(clip.starts, clip.frame_ms, strict=True), clip.number_from):
        picture = numbered(number, *shown)[:, :: -1 if clip.mirrored else 1]
        frame = _to_frame(np.rot90(picture, clip.clockwise // 90), clip)
        frame.pts, frame.time_base = int(start * MILLISECOND / tick), tick
        lengths[frame.pts] = int(length * MILLISECOND / tick)
        packets += stream.encode(frame)
    packets += stream.encode()
    for packet in packets:
        packet.duration = lengths[packet.pts]
    return packets


@cache
def _encode(clip):
    with tempfile.TemporaryDirectory() as folder:  # faststart reads its file back by name
        path = Path(folder, clip.name)
        with av.open(path, "w", container_options={"fflags": "+bitexact", **dict(clip.muxer)}) as container:
            container.mux(add_clip(container, clip))
        return path.read_bytes()
