"""Images, and the pages of documents."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

from mmproc import checks
from mmproc.image_processors import ImageProcessor, ItemPlan, MediaOptions
from mmproc.image_processors.media_options import rate
from mmproc.kernel.layout import PatchLayout, Pixels
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, ImageReader, MediaPolicy, Source, open_image
from mmproc.media.sources.files import in_memory_if_small
from mmproc.media_item import Size, split_views
from mmproc.processing.kinds.base import MediaKind, SourceHeader, Spelling, StoredHeader, decoder_text

DOCUMENT = Spelling("document", ("document",), ("file", "input_file"), ("pages", "dpi"))
_STATES_TRANSPARENCY = b"transparency stated"
_NEARLY_WHITE = 224  # from this level up, a picture hardly shows on white


@dataclass(frozen=True)
class ImageHeader(SourceHeader):
    """An image's header."""

    states_transparency: bool = True
    """False in a record of mmproc 0.1, whose `decoder` reads alike for a transparent and an opaque image."""


class ImageKind(MediaKind[ImageHeader, ImageReader]):
    """One picture, which is held in memory whole."""

    name = "image"
    token_type = 1
    max_items = 64
    spellings = (Spelling("image", ("image", "images"), ("image_url", "input_image")), DOCUMENT)
    kwargs_group = "images_kwargs"
    source_options: ClassVar[Mapping[str, checks.Check]] = {"page": checks.integer, "dpi": rate}

    def find(self, value: Any, policy: MediaPolicy, limits: Limits, stack: ExitStack) -> Source:
        return in_memory_if_small(super().find(value, policy, limits, stack))

    def open(
        self, source: Source, value: Any, options: MediaOptions, decoding: DecodeOptions, limits: Limits
    ) -> tuple[ImageHeader, ImageReader]:
        image = open_image(source, decoding, limits, options.get("page"), options.get("dpi"))
        return ImageHeader(decoder_text("PIL", image.variant), image.size, options.get("page", 0)), image

    def plan(
        self, family: ImageProcessor, header: ImageHeader, options: MediaOptions, limits: Limits
    ) -> ItemPlan:
        return family.plan_image(header.size, options)

    def shrink(
        self,
        family: ImageProcessor,
        header: ImageHeader,
        options: MediaOptions,
        plan: ItemPlan,
        scale: float,
    ) -> ItemPlan:
        return family.shrink(plan, scale, None, options)

    def load(
        self, family: ImageProcessor, reader: ImageReader, plan: ItemPlan, out: Pixels, threads: int
    ) -> None:
        image = reader.decode(at_least=plan.decode_size)
        if plan.views:
            family.render_views(image, plan, [stack[0] for stack in split_views(out, plan.views)])
        else:
            family.render_image(image, plan, out)

    def layout(self, family: ImageProcessor) -> PatchLayout:
        return family.layout(self.name)

    def pictures(self, reader: ImageReader, plan: ItemPlan, size: Size) -> Iterator[Pixels]:
        yield reader.decode(at_least=size)

    def may_have_text(self, header: ImageHeader) -> bool:
        return "pdfium" in header.decoder

    def text_layer(self, reader: ImageReader) -> str:
        return reader.text_layer()

    def store_header(self, header: ImageHeader) -> StoredHeader:
        """Version 1 gave images the layout of a video's record, so the last three values never vary.

        The bytes, in which a video has its frames' times, are a mark that 0.1 neither wrote nor reads.
        """
        return [header.size, [header.decoder, header.page, False, False], None], _STATES_TRANSPARENCY

    def restore_header(self, stored: StoredHeader) -> ImageHeader:
        ((width, height), (decoder, page, *_), _), mark = stored
        return ImageHeader(decoder, (width, height), page, states_transparency=mark == _STATES_TRANSPARENCY)

    def agrees(self, header: ImageHeader, options: MediaOptions, own: Mapping[str, Any]) -> bool:
        if "pdfium" in header.decoder and "checked" not in header.decoder:  # its stored page may be blank
            return False
        return bool(options.get("page", header.page) == header.page)

    def is_stale(self, header: ImageHeader, cached: Pixels) -> bool:
        """0.1 laid every transparent image on white, so a blank one may be white shapes that were lost."""
        return not header.states_transparency and int(cached.min()) >= _NEARLY_WHITE
