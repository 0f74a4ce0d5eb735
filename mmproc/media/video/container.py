"""Opening a video or audio file with FFmpeg, confined to that one file."""

from __future__ import annotations

import io
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.codeccontext import VideoCodecContext
from av.video.stream import VideoStream

from mmproc.errors import DecodeError
from mmproc.limits import Limits
from mmproc.media.failures import is_lack_of_memory
from mmproc.media.formats import AUDIO, HEAD_BYTES, VIDEO, identify, mismatch
from mmproc.media.sources.base import Borrowed, Encoded

# Formats that hold their own frames. Playlists and concat lists, which name other files, are not among them.
_DEMUXERS = (
    "mov,matroska,mpegts,avi,gif,apng,flv,mpeg,mpegvideo,asf,ogg,mxf,nut,dv,rm,ivf,obu,h264,hevc,m4v,"
    "yuv4mpegpipe,mp3,wav,flac,aac,aiff,caf,w64,amr,ac3,eac3"
)
COVER_ART = Disposition.attached_pic | Disposition.timed_thumbnails
_STILL_CODECS = ("mjpeg", "png", "bmp")
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own pass over a WebM's alpha


class _NamelessFile:
    """Hides the name, so that the format comes from the content."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.read = file.read
        self.tell = file.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, OverflowError, ValueError):  # an offset from a damaged index
            return -1


class WithoutBytes(Borrowed):
    """A file as if the bytes from `start` up to `end` were cut out: its header, and then a later packet."""

    def __init__(self, source: Encoded, start: int, end: int) -> None:
        super().__init__(source)
        self._cut = start, end

    def open(self) -> BinaryIO:
        return cast(BinaryIO, _SkippingFile(super().open(), *self._cut))


class _SkippingFile(io.RawIOBase):
    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._skipped = file, start, end - start
        self._size = file.seek(0, os.SEEK_END) - self._skipped
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def read(self, size: int = -1) -> bytes:
        if self._position < self._start:
            self._file.seek(self._position)
            data = self._file.read(min(size, self._start - self._position))
        else:
            self._file.seek(self._position + self._skipped)
            data = self._file.read(size)
        self._position += len(data)
        return data

    def close(self) -> None:
        self._file.close()
        super().close()


def decoder_options(limits: Limits) -> dict[str, str]:
    """Options that keep a decoder from allocating a frame far past the limit.

    FFmpeg counts a frame's padding too, so they leave some slack.
    """
    pixels = min(limits.max_frame_pixels, limits.max_image_pixels, 1 << 29)
    return {"max_pixels": str(int(pixels * 1.25) + (1 << 18))}


@contextmanager
def open_container(
    source: Encoded, limits: Limits, wanted: str = VIDEO, demuxer: str | None = None, /, **options: str
) -> Iterator[InputContainer]:
    """Open the source for reading its packets. `wanted` names it in a refusal, and `options` are FFmpeg's."""
    started = time.monotonic()
    seconds = min(limits.max_decode_seconds, 1e9)  # PyAV takes no infinity
    with source.open() as file:
        options = {
            "format_whitelist": _DEMUXERS,
            "protocol_whitelist": "none",
            **decoder_options(limits),
            **options,
        }
        nameless: Any = _NamelessFile(file)
        try:
            container = av.open(
                nameless,
                "r",
                format=demuxer,
                options=options,
                metadata_errors="replace",
                buffer_size=1 << 16,
                timeout=seconds,
            )
        except av.FFmpegError as error:
            if is_lack_of_memory(error):
                raise
            limits.check_decode_time(started)
            file.seek(0)
            head = file.read(HEAD_BYTES)
            if identify(head) in (VIDEO, "GIF" if wanted == VIDEO else AUDIO):
                name = "video" if wanted == VIDEO else "audio"
                raise DecodeError(f"the {name} is truncated or damaged ({error.strerror})") from None
            raise DecodeError(mismatch(head, wanted)) from None
        with container:
            limits.check_decode_time(started)
            yield container


def demuxer_name(container: InputContainer) -> str:
    """FFmpeg's first name for the container's format: "mov" for an MP4, "matroska" for a WebM."""
    return container.format.name.partition(",")[0]


def has_separate_alpha(stream: VideoStream) -> bool:
    """Whether each packet has a second picture attached, which is its alpha."""
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    return tags.get("alpha_mode") == "1" and stream.codec_context.name in _ALPHA_DECODERS


def decoder_of(stream: VideoStream) -> VideoCodecContext:
    """The stream's own decoder, or a new one that also reads its separate alpha."""
    own = stream.codec_context
    if not has_separate_alpha(stream):
        return own
    decoder = cast(VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[own.name], "r"))
    decoder.colorspace, decoder.color_range = own.colorspace, own.color_range
    return decoder


def video_streams(container: InputContainer) -> list[VideoStream]:
    """The streams that may be the main video, likeliest first."""
    streams = [stream for stream in container.streams.video if not stream.disposition & COVER_ART]
    if not streams:
        only_audio = ", only audio" if container.streams.audio else ""
        raise DecodeError(f"the file has no video stream{only_audio}")
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise DecodeError("FFmpeg has no decoder for the video's codec")
    default_first = sorted(streams, key=lambda stream: not stream.disposition & Disposition.default)
    moving = [stream for stream in default_first if stream.codec_context.name not in _STILL_CODECS]
    still = [stream for stream in default_first if stream.codec_context.name in _STILL_CODECS]
    return moving + still
