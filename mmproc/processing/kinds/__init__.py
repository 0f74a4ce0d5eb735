"""The table of the kinds of media. Shared code asks an item's kind, and never guesses it from what it is not.

A new kind is a `MediaKind` in a module of this package, and an entry here.
"""

from __future__ import annotations

from typing import Any

from mmproc import checks
from mmproc.errors import RequestError
from mmproc.media_item import Modality
from mmproc.processing.kinds.audio import AudioKind
from mmproc.processing.kinds.base import MediaKind, Spelling
from mmproc.processing.kinds.image import ImageKind
from mmproc.processing.kinds.video import VideoKind

__all__ = ["MEDIA_KINDS", "MediaKind", "Spelling", "all_spellings", "kind_named"]

MEDIA_KINDS: dict[Modality, MediaKind[Any, Any]] = {
    kind.name: kind for kind in (ImageKind(), VideoKind(), AudioKind())
}


def kind_named(name: Any) -> MediaKind[Any, Any]:
    """The kind of this modality. Any other name is refused."""
    if name not in MEDIA_KINDS:
        raise RequestError(checks.unknown("modality", name, MEDIA_KINDS))
    return MEDIA_KINDS[name]


def all_spellings() -> list[Spelling]:
    """Every way in which a message or a record names media."""
    return [spelling for kind in MEDIA_KINDS.values() for spelling in kind.spellings]
