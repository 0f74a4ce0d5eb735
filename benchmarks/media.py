"""The files that are measured, made from scikit-image's photographs and kept in build/benchmarks/.

A large picture is a collage of photographs near their own scale. Enlarging one would leave it smooth, and
quicker to decode than anything a camera takes.
"""

from __future__ import annotations

import hashlib
import os
from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

ROOT = Path(__file__).parents[1]
FOLDER = ROOT / "build" / "benchmarks" / hashlib.sha256(Path(__file__).read_bytes()).hexdigest()[:8]
PHOTOS = ["motorcycle_left.png", "astronaut.png", "coffee.png", "chelsea.png", "rocket.jpg", "ihc.png"]
FPS = 30


def kept(suffix: str) -> Callable[[Callable[..., None]], Callable[..., Path]]:
    """Turn `write(path, ...)` into a function that returns the path, and writes the file only once."""

    def decorate(write: Callable[..., None]) -> Callable[..., Path]:
        @wraps(write)
        def get(*args: Any, **options: Any) -> Path:
            path = FOLDER / ("-".join(map(str, [write.__name__, *args, *options.values()])) + suffix)
            if not path.exists():
                FOLDER.mkdir(parents=True, exist_ok=True)
                partial = path.with_name(f"{os.getpid()}{suffix}")
                write(partial, *args, **options)
                partial.replace(path)
            return path

        return get

    return decorate


@cache
def photographs() -> list[Image.Image]:
    folder = Path(find_spec("skimage").origin).parent / "data"
    return [Image.open(folder / name).convert("RGB") for name in PHOTOS]


def collage(width: int, height: int, seed: int = 0) -> Image.Image:
    rng, canvas = np.random.default_rng(seed), Image.new("RGB", (width, height))
    top = 0
    while top < height:
        left, row_height = 0, int(rng.integers(480, 600))
        while left < width:
            photo = photographs()[rng.integers(len(PHOTOS))]
            size = (photo.width * row_height // photo.height, row_height)
            canvas.paste(photo.resize(size, Image.Resampling.LANCZOS), (left, top))
            left += size[0]
        top += row_height
    return canvas


@kept(".jpg")
def jpeg(path: Path, width: int, height: int, seed: int = 0) -> None:
    """A baseline 4:2:0 JPEG at quality 90, as phones write."""
    collage(width, height, seed).save(path, quality=90)


@kept(".png")
def page(path: Path) -> None:
    """An A4 page at 200 dpi as a PDF renderer gives it: 10-point text and one photograph, in RGB."""
    sheet, margin = Image.new("RGB", (1654, 2339), "white"), 150
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(28)
    words = (ROOT / "LICENSE").read_text().split()
    for top in range(margin, sheet.height - margin, 38):
        line = words.pop(0)
        while font.getlength(f"{line} {words[0]}") < sheet.width - 2 * margin:
            line += f" {words.pop(0)}"
        draw.text((margin, top), line, "black", font)
    draw.rectangle((0, 792, sheet.width, 1440), "white")
    sheet.paste(collage(sheet.width - 2 * margin, 590), (margin, 820))
    sheet.save(path)


@kept(".mp4")
def video(path: Path, seconds: int, width: int = 1280, height: int = 720) -> None:
    """H.264 at 30 fps with x264's defaults. Past 30 s, the first 30 s repeat."""
    import av

    with av.open(path, "w") as output:
        if seconds <= 30:
            stream = output.add_stream("libx264", FPS, width=width, height=height, pix_fmt="yuv420p")
            stream.thread_type = "FRAME"  # x264's own default; slices would make decoding differ
            for index in range(seconds * FPS):
                output.mux(stream.encode(av.VideoFrame.from_image(shot(index / FPS, width, height))))
            output.mux(stream.encode())
            return
        for start in range(0, seconds, 30):
            with av.open(video(30, width, height)) as clip:
                if start == 0:
                    stream = output.add_stream_from_template(clip.streams.video[0])
                for packet in clip.demux(video=0):
                    if packet.dts is not None:
                        shift = int(start / packet.time_base)
                        packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                        output.mux(packet)


scenery = cache(collage)


def shot(time: float, width: int, height: int) -> Image.Image:
    """The camera pans and zooms while a subject crosses the other way. There is a cut every 10 s."""
    scene, progress = divmod(time / 10, 1)
    zoom, left, top = 1 + 0.25 * progress, 0.7 * width * progress, 0.25 * height * (1 + np.sin(time))
    box = (left, top, left + width * zoom, top + height * zoom)
    frame = scenery(2 * width, 2 * height, int(scene)).resize((width, height), Image.Resampling.BILINEAR, box)
    subject = photographs()[int(scene)].resize((width // 4, height // 3)).convert("RGBA")
    subject = subject.rotate(20 * np.sin(2 * time), Image.Resampling.BILINEAR, expand=True)
    frame.paste(subject, (int(0.8 * width * (1 - progress)), height // 2), subject)
    return frame
