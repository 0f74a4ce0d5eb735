"""Pictures and clips with real photographic content, of any size."""

from fractions import Fraction
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image

SAMPLES = Path(__file__).parents[2] / "samples" / "media"


@cache
def _original(index):
    with Image.open(SAMPLES / f"{('cat', 'astronaut', 'coffee', 'rocket')[index]}.jpg") as image:
        return image.convert("RGB")


def photo(width, height, seed=0):
    """A (height, width, 3) uint8 crop of a sample photo. Each seed gives another picture."""
    image = _original(seed % 4)
    left, top, right, bottom = np.random.default_rng(seed).uniform(0, 0.2, 4)
    box = (left * image.width, top * image.height, (1 - right) * image.width, (1 - bottom) * image.height)
    return np.array(image.resize((width, height), Image.Resampling.BICUBIC, box=box))


def write_video(path, frames, fps):
    """Write (H, W, 3) uint8 frames as constant-rate H.264, and return `path`."""
    import av

    with av.open(str(path), "w") as container:
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate=rate, options={"preset": "veryfast", "crf": "18"})
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = "yuv444p" if stream.height % 2 or stream.width % 2 else "yuv420p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "rgb24")))
        container.mux(stream.encode())
    return path
