"""A live recording in WebM or Matroska has no index, and is still entered in the middle."""

import io

import av
import numpy as np
import pytest

from mmproc.limits import Limits
from mmproc.media import DecodeOptions, open_video
from mmproc.media.sources.base import BytesSource
from mmproc.media.video import container


def recording(form, codec, options, is_live):
    """600 frames of noise, with a keyframe in every 20."""
    buffer, random = io.BytesIO(), np.random.default_rng(0)
    with av.open(buffer, "w", form, options={"live": str(int(is_live))}) as file:
        stream = file.add_stream(codec, 10, {"g": "20", **options}, width=96, height=64)
        for _ in range(600):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(random.integers(0, 256, (64, 96, 3), "u1"))))
        file.mux(stream.encode(None))
    return buffer.getvalue()


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize(
    ("form", "codec", "options"),
    [
        ("webm", "libvpx", {"deadline": "realtime", "cpu-used": "16", "b": "1M"}),
        ("matroska", "libx264", {"preset": "superfast", "crf": "12"}),
    ],
)
def test_late_frames_are_reached_without_reading_the_early_ones(form, codec, options, is_live, monkeypatch):
    data, wanted, lengths = recording(form, codec, options, is_live), [305, 570, 599], []
    reader = open_video(BytesSource(data, "live"), DecodeOptions(), Limits())

    class Counting(container._NamelessFile):
        def __init__(self, file):
            super().__init__(file)
            self.read = lambda size: (lengths.append(len(block := file.read(size))), block)[1]

    monkeypatch.setattr(container, "_NamelessFile", Counting)
    frames = list(reader._decode(wanted, 1))
    with av.open(io.BytesIO(data)) as file:
        expected = [frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]
    np.testing.assert_array_equal(frames, [expected[index] for index in wanted])
    assert sum(lengths) < len(data) / 3, (sum(lengths), len(data))
