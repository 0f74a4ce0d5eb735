"""Which ICC profiles are applied.

transformers applies none. For sRGB, and for the Display P3 of most phone photos, that is close enough to
be worth staying exact. Any other profile would leave the model with colours that no viewer shows.
"""

from __future__ import annotations

import io
from functools import lru_cache

import numpy as np

from mmproc.kernel.layout import Pixels
from mmproc.media.decode_options import DecodeOptions

# The mean difference in levels, over a grid of colours. PAL's primaries with a gamma of 2.2 are 3.4 from
# sRGB, and Adobe RGB is 6.2 from Display P3.
_NEAR = 4
_LEVELS = np.arange(32, 225, 32, dtype=np.uint8)
_LINEAR_P3_TO_SRGB = np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]])


def is_applied(profile: bytes | None, options: DecodeOptions) -> bool:
    if not profile or not isinstance(profile, bytes):
        return False
    return _is_far(profile) if options.apply_color_profile is None else options.apply_color_profile


@lru_cache(16)
def _is_far(profile: bytes) -> bool:
    """A damaged profile is not."""
    from PIL import Image, ImageCms

    space = profile[16:20]
    if space == b"CMYK":
        return True
    is_grey = space == b"GRAY"
    probes = _LEVELS[None] if is_grey else np.stack(np.meshgrid(*[_LEVELS] * 3), -1).reshape(1, -1, 3)
    try:
        source, target = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile(Image.fromarray(probes), source, target, outputMode="RGB")
    except (ImageCms.PyCMSError, OSError, TypeError, ValueError):
        return False
    shown = np.asarray(converted, float)
    usual = [probes[..., None]] if is_grey else [probes, _from_display_p3(probes)]
    return all(np.abs(shown - colours).mean() > _NEAR for colours in usual)


def _from_display_p3(colours: Pixels) -> Pixels:
    """The two share sRGB's transfer curve."""
    coded = colours / 255
    linear = np.where(coded <= 0.04045, coded / 12.92, ((coded + 0.055) / 1.055) ** 2.4)
    linear = (linear @ _LINEAR_P3_TO_SRGB.T).clip(0, 1)
    coded = np.where(linear <= 0.0031308, linear * 12.92, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.asarray(np.rint(255 * coded), np.uint8)
