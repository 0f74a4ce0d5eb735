"""Sounds and sound files that tests make for themselves."""

import io
import wave
from fractions import Fraction

import av
import numpy as np

from tests.support.media import photo

RATE = 16_000


def sweep(seconds, rate=RATE, start=0.0):
    """A tone whose pitch wanders and never repeats, so that a shift of one sample shows."""
    time = start + np.arange(round(seconds * rate)) / rate
    phase = 900 * time + 60 * np.sin(2.1 * time) + 25 * np.sin(7.3 * time)
    return (0.5 * np.sin(2 * np.pi * phase)).astype(np.float32)


def noisy(seconds, seed=0):
    """Like a recording, it has something at every pitch."""
    tone = sweep(seconds, start=seed)
    return tone + np.random.default_rng(seed).normal(0, 0.05, len(tone)).astype(np.float32)


def wav(samples, rate=RATE):
    """16-bit mono, written by the standard library."""
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((samples * 32768).round().astype("<i2").tobytes())
    return buffer.getvalue()


def _write_sound(container, stream, samples, rate, delay=0.0):
    for start in range(0, len(samples), rate):
        block = np.tile(samples[start : start + rate], (stream.layout.nb_channels, 1))
        frame = av.AudioFrame.from_ndarray(block, "fltp", stream.layout.name)
        frame.sample_rate, frame.time_base, frame.pts = rate, Fraction(1, rate), start + round(delay * rate)
        container.mux(stream.encode(frame))
    container.mux(stream.encode(None))


def encoded(samples, rate, form, codec, layout="stereo", **options):
    """A file's bytes, with the samples in every channel. `options` are the muxer's."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", form, options=options) as container:
        _write_sound(container, container.add_stream(codec, rate, layout=layout), samples, rate)
    return buffer.getvalue()


def film(seconds, samples=None, *, fps=10, delay=0.0, form="matroska", codec="pcm_f32le", size=(64, 48)):
    """A video's bytes. Its sound, if it has any, starts `delay` seconds after its pictures."""
    buffer = io.BytesIO()
    with av.open(buffer, "w", form, options={"max_interleave_delta": "0"}) as container:
        video = container.add_stream(
            "libx264", fps, {"preset": "ultrafast", "g": "10"}, width=size[0], height=size[1]
        )
        sound = None if samples is None else container.add_stream(codec, RATE, layout="mono")
        pictures = [np.asarray(photo(*size, seed)) for seed in range(7)]
        for number in range(round(seconds * fps)):
            container.mux(video.encode(av.VideoFrame.from_ndarray(pictures[number % 7], "rgb24")))
        container.mux(video.encode(None))
        if sound is not None:
            _write_sound(container, sound, samples, RATE, delay)
    return buffer.getvalue()
