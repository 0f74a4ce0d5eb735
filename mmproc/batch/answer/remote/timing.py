"""Finds the rate at which to send a video's frames, so that the server's model is told their true times.

A file that is sent has only a rate: to a server, frame i is at i / rate seconds.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from mmproc.encodings import Encoding
from mmproc.errors import RequestError
from mmproc.frames import Frames
from mmproc.image_processors import ItemPlan

_TOLERANCE_SECONDS = 0.25  # evenly sampled times are rounded to the source's frames
_LATER = 61.0  # seconds: enough to change a time however it is written


def rate_to_send(plan: ItemPlan, encoding: Encoding | None) -> float:
    """Frames a second. Refuses a video whose times no rate gives. `encoding` is None without a family."""
    frames = plan.frames
    assert frames is not None
    times = np.array(frames.times)
    knows_start = True  # whether the model is told the times themselves, and not just their distances
    if encoding is not None and not plan.stamped:
        even_times = tuple((np.arange(len(frames)) / frames.fps).tolist())
        if _tells_the_same(encoding, plan, replace(frames, times=even_times, constant_rate=True)):
            return frames.fps
        knows_start = not _tells_the_same(encoding, plan, replace(frames, times=tuple(times + _LATER)))

    times = times[: int(times.argmax()) + 1]  # the last frame may be repeated, to fill a group
    if not knows_start:
        times -= times[0]
    if times[0] > _TOLERANCE_SECONDS:
        raise RequestError(
            f"the first chosen frame is at {times[0]:g} s, but a server would tell the model 0 s; in place "
            "of start_time, cut the clip into a file of its own, or else run the job without --base-url"
        )
    rate = float((len(times) - 1) / times[-1]) if len(times) > 1 else frames.fps
    if np.abs(times - np.arange(len(times)) / rate).max() > _TOLERANCE_SECONDS:
        raise RequestError(
            "this video's chosen frames are unevenly spaced, and a server would tell the model other times; "
            "choose an fps that divides the video's own, or run the job without --base-url"
        )
    return rate


def _tells_the_same(encoding: Encoding, plan: ItemPlan, frames: Frames) -> bool:
    """Whether the video's text and positions would be the same with these frames' times."""
    other = replace(plan, frames=frames)
    expansion = encoding.expansion(plan, 0)
    run = expansion.run_lengths[0]
    has_same_positions = np.array_equal(encoding.positions(plan, run), encoding.positions(other, run))
    return has_same_positions and expansion == encoding.expansion(other, 0)
