"""What the reader of each image format provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from mmproc.errors import OptionError
from mmproc.kernel.layout import Pixels, Size
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.geometry import Crop
from mmproc.media.hdr import Hdr


class Picture(ABC):
    """An image of one format whose headers are read, as it is stored. It holds no open file."""

    size: Size
    """The (width, height) before it is cropped, stretched and turned."""
    orientation = 1
    """How it must be turned to be upright, numbered as in EXIF."""
    crop: Crop | None = None
    pixel_aspect: float = 1
    """A pixel's width over its height."""
    hdr: Hdr | None = None
    """How its colours are coded, if `decode` tone-maps them."""
    profile: bytes | None = None
    """Its ICC profile."""
    has_alpha = False
    """Whether some of it may be transparent."""
    page_count = 1
    """Of the file, if it is a PDF or a TIFF."""
    is_drawn = False
    """It has no pixels of its own, so it is as exact at a smaller size as at `size`."""
    treatments: Sequence[str] = ()
    """What else `decode` does beyond plain decoding, in words that go into the cache key."""
    losses: Sequence[str] = ()
    """The damage that its headers show, and that `decode` has drawn around, where that is allowed."""

    @abstractmethod
    def decode(self, options: DecodeOptions, at_least: Size | None) -> Pixels:
        """New (H, W, 3) uint8 pixels of `size`.

        Given `at_least`, a format that can decode a smaller picture more quickly may go down to that size.
        """

    def text_layer(self) -> str:
        """The text that the file holds for this picture, as a PDF does for a page."""
        return ""

    def salvage(self, options: DecodeOptions) -> Pixels | None:
        """What is left of a picture that `decode` refused as damaged, or None if nothing is."""
        return None


def check_page(page: int, count: int) -> None:
    """Refuse a page that a file of `count` pages does not have."""
    if page >= count:
        raise OptionError(f"there is no page {page}: the file has {count}, counted from 0")
