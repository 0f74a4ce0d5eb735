"""The choices that change decoded pixels."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mmproc import checks

Colour = tuple[int, int, int]
WHITE = (255, 255, 255)
CHOSEN_BACKGROUND = "background chosen"
"""What a cache key says of a picture that may be transparent, when no `background` is given."""
PDF_PASSWORD = "MMPROC_PDF_PASSWORD"
"""The variable of the environment that holds it. No object does, so it is in no repr, key or pickle."""
_BACKENDS = ("pyav", "decord")


@dataclass(frozen=True)
class DecodeOptions:
    """How images and videos are decoded. What changes a sound file's pixels is part of a cache key."""

    background: Colour | None = None
    """What transparency is laid on. A CSS colour, such as "black" or "#336699", becomes its (r, g, b).

    None is white, unless that would hide the picture.
    """
    apply_color_profile: bool | None = None
    """Convert from an embedded ICC profile to sRGB. None does so if it is far from sRGB and Display P3."""
    video_backend: str = "pyav"
    fast_decode: bool = False
    """Give up exactness: decode JPEGs at a reduced size. Video stays exact."""
    allow_damaged: bool = False
    """Read what a damaged file still holds. The reader's `losses` then say what was wrong."""

    def __post_init__(self) -> None:
        if self.background is not None:
            object.__setattr__(self, "background", _background(self.background))
        given = () if self.apply_color_profile is None else ("apply_color_profile",)
        for name in (*given, "fast_decode", "allow_damaged"):
            object.__setattr__(self, name, checks.flag(name, getattr(self, name)))
        checks.choice("video_backend", self.video_backend, _BACKENDS)


def _background(value: Any) -> Colour:
    channels = value
    with suppress(ValueError):  # an unknown name, a bad channel, or other than three of them
        if isinstance(value, str):
            from PIL import ImageColor

            channels = ImageColor.getrgb(value)
        if isinstance(channels, tuple | list):
            red, green, blue = (checks.integer("background", channel, most=255) for channel in channels)
            return red, green, blue
    raise checks.refusal("background", "three integers from 0 to 255 or a CSS colour", value)
