"""Images that Pillow decodes: files that have no quicker reader here, and the caller's PIL images."""

from __future__ import annotations

import io
from importlib import import_module
from typing import Any, BinaryIO

from PIL import Image

from mmproc.errors import DecodeError, LimitError, MissingDependencyError
from mmproc.limits import Limits
from mmproc.media.arrays import Pixels, Size
from mmproc.media.crops import clean_aperture
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.failures import decoder_errors
from mmproc.media.formats import HEAD_BYTES, identify, mismatch
from mmproc.media.hdr import Hdr
from mmproc.media.images.base import Picture, check_page
from mmproc.media.images.colour import to_pixels
from mmproc.media.images.heif import main_properties, stated_hdr
from mmproc.media.images.webp import open_webp
from mmproc.media.libtiff import refusing_damage
from mmproc.media.pil_images import profile_and_alpha, size_and_orientation, stored_tiff_size
from mmproc.media.pillow_internals import allocate, keep_what_was_loaded, on_end_of_data
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.pil import PillowSource

# Opening by class keeps out formats that run other programs, and leaves the pixel limit to `Limits`.
_OPENERS = {
    "JPEG": "PIL.JpegImagePlugin.jpeg_factory",
    "PNG": "PIL.PngImagePlugin.PngImageFile",
    "WebP": "PIL.WebPImagePlugin.WebPImageFile",
    "GIF": "PIL.GifImagePlugin.GifImageFile",
    "TIFF": "PIL.TiffImagePlugin.TiffImageFile",
    "BMP": "PIL.BmpImagePlugin.BmpImageFile",
    "AVIF": "PIL.AvifImagePlugin.AvifImageFile",
    "HEIC": "pillow_heif.HeifImageFile",
    "JPEG 2000": "PIL.Jpeg2KImagePlugin.Jpeg2KImageFile",
    "PNM": "PIL.PpmImagePlugin.PpmImageFile",
    "ICO": "PIL.IcoImagePlugin.IcoImageFile",
    "QOI": "PIL.QoiImagePlugin.QoiImageFile",
}
_DECODED_IN_ONE_STEP = ("WEBP", "AVIF", "HEIF")  # these notice truncation themselves


class PillowFilePicture(Picture):
    """One page of a file that Pillow decodes. `image` has read that page's headers, and is not kept."""

    def __init__(self, source: Encoded, image: Image.Image, page: int) -> None:
        self._source = source
        self._page = page
        self.size, self.orientation = size_and_orientation(image)
        self.profile, self.has_alpha = profile_and_alpha(image)
        if image.format in ("AVIF", "HEIF"):
            with source.open() as file:
                properties = main_properties(file, source.size)
            self.hdr = stated_hdr(properties) or Hdr.from_profile(image.info.get("icc_profile"))
            if image.format == "AVIF":  # libheif crops a HEIC itself
                self.crop = clean_aperture(dict(properties).get(b"clap", b""), self.size)

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        return decode_with_pillow(self._source.read(), options, self._page, hdr=self.hdr)

    def salvage(self, options: DecodeOptions) -> Pixels | None:
        return salvage_with_pillow(
            open_with_pillow(io.BytesIO(self._source.read()), page=self._page), options
        )


class PillowImagePicture(Picture):
    """A PIL image that the caller made."""

    def __init__(self, source: PillowSource) -> None:
        self._source = source
        self.size = source.size
        self.orientation = source.orientation
        self.pixel_aspect = source.pixel_aspect
        self.profile, self.has_alpha = source.profile, source.has_alpha

    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        return to_pixels(self._source.load(), options)


def open_with_pillow(file: BinaryIO, limits: Limits | None = None, page: int = 0) -> Any:
    """A PIL image that has read its headers. `limits` come before seeking a page, which may decode."""
    file.seek(0)
    head = file.read(HEAD_BYTES)
    kind = identify(head)
    if kind not in _OPENERS:
        raise DecodeError(mismatch(head, "an image"))
    opener = _opener(kind)
    file.seek(0)
    try:
        image = open_webp(opener, file, limits) if kind == "WebP" else opener(file)
        if limits:
            limits.check_pixels(*image.size)
        if page > 0:
            check_page(page, getattr(image, "n_frames", 1))
            image.seek(page)
    except Image.DecompressionBombError as error:
        raise LimitError(f"too many pixels for PIL.Image.MAX_IMAGE_PIXELS: {error}") from None
    return image


def _opener(kind: str) -> Any:
    module, _, name = _OPENERS[kind].rpartition(".")
    try:
        return getattr(import_module(module), name)
    except ModuleNotFoundError:
        if kind != "HEIC":
            raise
        raise MissingDependencyError("HEIC images need the extra heif: pip install 'mmproc[heif]'") from None


def decode_with_pillow(
    data: bytes, options: DecodeOptions, page: int = 0, profile: bytes | None = None, hdr: Hdr | None = None
) -> Pixels:
    """The pixels as stored. `profile` stands in for the file's own."""
    image = open_with_pillow(io.BytesIO(data), page=page)
    load_whole(image)
    if profile:
        image.info["icc_profile"] = profile
    return to_pixels(image, options, hdr)


def salvage_with_pillow(image: Any, options: DecodeOptions, hdr: Hdr | None = None) -> Pixels | None:
    """The pixels that come before the damage, with the rest blank. None if there are none."""
    if image.format in _DECODED_IN_ONE_STEP:
        return None
    try:
        with decoder_errors():
            load_whole(image)
    except DecodeError:
        keep_what_was_loaded(image)
        if image.getbbox(alpha_only=False) is None:
            return None
    return to_pixels(image, options, hdr)


def load_whole(image: Any) -> None:
    """Decode an image that `open_with_pillow` made, and refuse it if any pixels are lost."""

    def refuse_as_truncated() -> None:
        raise DecodeError(f"the {image.format} is truncated: its data ends early")

    if image.format not in _DECODED_IN_ONE_STEP:
        on_end_of_data(image, refuse_as_truncated)  # another library may have set LOAD_TRUNCATED_IMAGES
    if image.format == "TIFF":
        allocate(image, stored_tiff_size(image))
        with refusing_damage():
            image.load()
    else:
        image.load()
