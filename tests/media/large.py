"""Very large media that are quick to make."""

import io
import struct

import av
from PIL import Image

from tests.media.clips import Clip
from tests.media.pictures import encode, png_by_hand


def flat_jpeg(width, height):
    """One grey block, repeated: with standard tables each takes six bits."""
    data = bytearray(encode(Image.new("L", (32, 8), 128), "JPEG"))
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, height, width)
    return bytes(data[:-5] + data[-5:-2] * (width // 32 * height // 8) + data[-2:])


def flat_png(width, height):
    return png_by_hand(width, height, 1, 0, bytes((1 + width // 8) * height))


def film(path, seconds):
    """At 25 fps, frames numbered from 0 to 199 over and over."""
    clip = Clip("long.mp4", size=(64, 32), frame_ms=(40,) * 200, b_frames=3)
    with av.open(io.BytesIO(clip.data)) as source, av.open(path, "w") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        tick = source.streams.video[0].time_base
        reel = [(bytes(p), p.pts, p.dts, p.duration, p.is_keyframe) for p in source.demux() if p.size]
        for shift in range(0, int(seconds / tick), int(8 / tick)):
            for data, pts, dts, duration, is_keyframe in reel:
                packet = av.Packet(data)
                packet.stream, packet.time_base, packet.is_keyframe = stream, tick, is_keyframe
                packet.pts, packet.dts, packet.duration = pts + shift, dts + shift, duration
                output.mux(packet)
    return path
