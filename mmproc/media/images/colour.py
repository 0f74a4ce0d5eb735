"""From a loaded PIL image of any mode to the RGB that a viewer shows."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image

from mmproc.kernel.layout import Pixels
from mmproc.media.arrays import laid_on, to_8_bits
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.hdr import Hdr
from mmproc.media.images.profiles import is_applied
from mmproc.media.pil_images import stated_sample_range, strips

# The mode that a profile describes, by the image's mode. For the others it is RGB.
_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "CMYK": "CMYK"}


def to_pixels(image: Image.Image, options: DecodeOptions, hdr: Hdr | None = None) -> Pixels:
    """New (H, W, 3) uint8 pixels. The image is left as it was."""
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _from_deep_grey(image)
    elif image.mode == "La":
        image = image.convert("LA")
    if hdr:
        image = _tone_mapped(image, hdr)
    elif profile and is_applied(profile, options):
        image = _to_srgb(image, profile)
    mode = "RGBA" if image.has_transparency_data else "RGB"
    out = np.empty((image.height, image.width, len(mode)), np.uint8)
    for top, strip in strips(image):
        out[top : top + strip.height] = np.asarray(strip if strip.mode == mode else strip.convert(mode))
    return out if mode == "RGB" else laid_on(out, options.background)


def _from_deep_grey(image: Image.Image) -> Image.Image:
    samples = np.asarray(image)
    grey = Image.fromarray(to_8_bits(samples, stated_sample_range(image)))
    transparent_sample = image.info.get("transparency")
    if transparent_sample is None:
        return grey
    alpha = Image.fromarray(samples != transparent_sample).convert("L")
    return Image.merge("LA", (grey, alpha))


def _tone_mapped(image: Image.Image, hdr: Hdr) -> Image.Image:
    rgba = image.convert("RGBA") if image.has_transparency_data else None
    mapped = Image.fromarray(hdr.tone_map(np.asarray((rgba or image).convert("RGB"))))
    if rgba:
        mapped.putalpha(rgba.getchannel("A"))
    return mapped


def _to_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    """Convert from an ICC profile. One that is damaged, or made for another colour space, is passed over."""
    from PIL import ImageCms

    rgba = image.convert("RGBA") if image.has_transparency_data else None
    mode = _PROFILE_MODES.get(image.mode, "RGB")
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        target = ImageCms.createProfile("sRGB")
        converted = ImageCms.profileToProfile((rgba or image).convert(mode), source, target, outputMode="RGB")
    except (ImageCms.PyCMSError, OSError, TypeError, ValueError):
        return image
    assert converted is not None
    if rgba:
        converted.putalpha(rgba.getchannel("A"))
    return converted
