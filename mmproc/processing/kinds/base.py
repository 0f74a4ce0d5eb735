"""What shared code needs to know of a kind of media: how it is spelt, opened, planned, loaded and stored."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, Generic, NamedTuple, Protocol, TypeVar

from numpy.typing import NDArray

from mmproc.checks import Check
from mmproc.errors import RequestError
from mmproc.frames import Clip
from mmproc.image_processors import ImageProcessor, ItemPlan, MediaOptions
from mmproc.kernel.layout import PatchLayout, Pixels
from mmproc.limits import Limits
from mmproc.media import DecodeOptions, MediaPolicy, Source, open_source
from mmproc.media_item import NO_SIZE, PLAIN_LAYOUT, Modality, Size


class Spelling(NamedTuple):
    """One way in which messages and records name media of a kind."""

    name: str
    """The type of its parts."""
    fields: tuple[str, ...]
    """The record's fields that hold it."""
    other_types: tuple[str, ...] = ()
    """What else a message may call its parts."""
    options: tuple[str, ...] = ()
    """The record's fields that say which piece of it to read."""
    list_is_one: bool = False
    """Whether a list in its first field is one item, as a clip's frames are."""

    @property
    def types(self) -> tuple[str, ...]:
        return self.name, *self.other_types


@dataclass(frozen=True)
class SourceHeader:
    """What planning and cache keys need to know of a source, learnt without decoding. A kind may add more."""

    decoder: str
    """The decoding library's version, since a disk cache outlives upgrades, and any special treatment."""
    size: Size = NO_SIZE
    page: int = 0
    clip: Clip | None = None
    """All of the source's frames, if it has any."""


class Reader(Protocol):
    """An open source that its kind can decode."""

    losses: list[str]
    """With `allow_damaged`, what was wrong with the file."""


StoredHeader = tuple[list[Any], bytes]
"""A header as a uuid's record holds it: values for JSON, and then any bytes."""

H = TypeVar("H", bound=SourceHeader)
R = TypeVar("R", bound=Reader)


class MediaKind(ABC, Generic[H, R]):
    """One kind of media, whose headers are of type H and whose readers are of type R. It holds no state."""

    name: ClassVar[Modality]
    token_type: ClassVar[int]
    """What its placeholders have in `token_type_ids`, where text has 0."""
    max_items: ClassVar[int]
    """The default for its entry in `limit_mm_per_prompt`."""
    spellings: ClassVar[tuple[Spelling, ...]]
    """The first is its own. A further one is a file that opens into items of this kind."""
    kwargs_group: ClassVar[str]
    """The key of `mm_processor_kwargs` whose options reach only this kind."""
    source_options: ClassVar[Mapping[str, Check]] = {}
    """Options that describe one source, so that only a part can carry them."""
    shared_options: ClassVar[Mapping[str, Check]] = {}
    """Options that every family has for this kind, and that none of them reads."""

    # Spelling

    def read_source(self, value: Any) -> tuple[Any, dict[str, Any]]:
        """A part's source, and the options that the way it is written brings with it."""
        return value, {}

    def own_options(self, own: dict[str, Any], general: MediaOptions, value: Any) -> dict[str, Any]:
        """A part's checked options, as they are to be laid over `general`. `value` is the part's source."""
        return own

    # Opening

    def decoding(self, options: DecodeOptions) -> DecodeOptions:
        """The processor's decoding options as they apply to this kind, and as its items' keys state them."""
        return options

    def find(self, value: Any, policy: MediaPolicy, limits: Limits, stack: ExitStack) -> Source:
        """Open a part's source for as long as `stack` lasts. A URL is downloaded here."""
        return stack.enter_context(open_source(value, policy, limits, self.name))

    @abstractmethod
    def open(
        self, source: Source, value: Any, options: MediaOptions, decoding: DecodeOptions, limits: Limits
    ) -> tuple[H, R]:
        """Read the header of the source that `find` made of `value`."""

    # Planning

    @abstractmethod
    def plan(self, family: ImageProcessor, header: H, options: MediaOptions, limits: Limits) -> ItemPlan:
        """Have the family plan the item, by arithmetic alone."""

    def shrink(
        self, family: ImageProcessor, header: H, options: MediaOptions, plan: ItemPlan, scale: float
    ) -> ItemPlan:
        """A plan with about `scale` times the tokens. By default nothing can be given up."""
        return plan

    # Loading

    @abstractmethod
    def load(
        self, family: ImageProcessor, reader: R, plan: ItemPlan, out: NDArray[Any], threads: int
    ) -> None:
        """Decode the source and fill `out`, which has the plan's `array_shape` and `dtype`."""

    def layout(self, family: ImageProcessor) -> PatchLayout:
        """How the loaded array becomes the tower's input. By default it is that already."""
        return PLAIN_LAYOUT

    def pictures(self, reader: R, plan: ItemPlan, size: Size) -> Iterator[Pixels]:
        """The planned image or frames whole, for another processor. They may be reduced as far as `size`."""
        raise RequestError(f"{self.name} cannot be handed to another processor as pictures")

    def may_have_text(self, header: H) -> bool:
        """Whether the source is of a format that holds text beside what it shows."""
        return False

    def text_layer(self, reader: R) -> str:
        """That text."""
        return ""

    # Storing, for a part that comes with only its uuid

    @abstractmethod
    def store_header(self, header: H) -> StoredHeader:
        """The header in its stored form, which later releases must go on reading."""

    @abstractmethod
    def restore_header(self, stored: StoredHeader) -> H:
        """The inverse of `store_header`."""

    def agrees(self, header: H, options: MediaOptions, own: Mapping[str, Any]) -> bool:
        """Whether what a part says of its source is true of a recorded header. `own` is the part's share."""
        return True

    def is_stale(self, header: H, cached: NDArray[Any]) -> bool:
        """Whether an earlier release recorded this header, and cached what this one would not make."""
        return False


def decoder_text(library: str, variant: str = "") -> str:
    """A header's `decoder`: the library with its version, and what sets this decoding apart."""
    return f"{library} {import_module(library).__version__} {variant}".strip()
