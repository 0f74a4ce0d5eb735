"""Parses every accepted spelling of a message's content parts."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import PurePath
from typing import Any

from mmproc import checks
from mmproc.checkpoint.tokenizer import is_unicode
from mmproc.errors import RequestError, located
from mmproc.inputs import Modality
from mmproc.media import Source
from mmproc.processing import spellings
from mmproc.processing.kinds import MEDIA_KINDS, MediaKind, kind_named
from mmproc.processing.kinds.image import DOCUMENT
from mmproc.processing.spellings import as_fields, described

_TEXT_TYPES = ("text", "input_text", "output_text", "refusal")
_VIDEO_EXTENSIONS = (".ts", ".m2ts", ".mts", ".mpg", ".mpeg", ".ogv", ".wmv")
"""The extensions of the containers that `formats.identify` does not know."""
HINTS = ("cache_control", "prompt_cache_breakpoint", "annotations", "citations", "logprobs")
"""Fields that only a hosted service reads or writes. They do not affect the prompt, and are dropped."""


@dataclass(frozen=True, eq=False)
class MediaPart:
    """One item of media in a request, not opened yet. Parts compare by identity."""

    modality: Modality
    where: str
    """Where the part is in the request, for messages: `messages[0].content[1]`."""
    source: Any = field(repr=False)
    """None if the part has only a uuid."""
    uuid: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)
    """Not checked yet: which options there are depends on the family."""

    @property
    def kind(self) -> MediaKind[Any, Any]:
        return kind_named(self.modality)

    @cached_property
    def sound(self) -> SoundPart | None:
        """For a video, the part that stands for its sound, whether or not it turns out to have any."""
        if self.modality != "video":
            return None
        return SoundPart("audio", f"{self.where}, its sound", self.source, self.uuid)


class SoundPart(MediaPart):
    """A video's sound. It is in no message and has no marker: it goes where its video goes."""


@dataclass(frozen=True, eq=False)
class DocumentPart(MediaPart):
    """A file of pages, or a video. Once it is opened, a part for the video or for each page replaces it."""

    pages: Any = None
    """The caller's choice of pages, not checked yet. None for all."""
    is_named_as_video: bool = False
    """By its media type or file name. That counts only where its first bytes tell nothing."""

    def as_video(self) -> MediaPart:
        if self.pages is not None:
            raise RequestError(f"{self.where}: the file is a video, so it has no pages")
        return MediaPart("video", self.where, self.source, options=self.options)


def parse_part(part: Any, where: str) -> str | MediaPart:
    """A text part's text, or a media part."""
    with located(where):
        if isinstance(part, str):
            return valid_text(part)
        fields = _part_fields(part)
        types = _part_types(*MEDIA_KINDS.values())
        spelling = fields.pop("type", next((name for name in types if name in fields), None))
        if not isinstance(spelling, str) or spelling not in types:
            raise RequestError(checks.unknown("part type", spelling, types))
        if spelling in _TEXT_TYPES:
            return _text("refusal" if spelling == "refusal" else "text", fields)
        if spelling in DOCUMENT.types:
            return _document(fields, where)
        return _media(types[spelling], fields, where)


def parse_multimodal_data(data: Any) -> list[MediaPart]:
    """`{"image": [...], "video": [...]}`, where an entry is a source or a whole part."""
    if not isinstance(data, Mapping):
        raise RequestError(f"multimodal_data must be a dict, got {described(data)}")
    parts = []
    for modality, given in data.items():
        entries = _entries(given)
        with located("multimodal_data"):
            own_types = kind_named(modality).spellings[0].types
        for index, entry in enumerate(entries):
            where = f"multimodal_data[{modality!r}][{index}]"
            with located(where):
                fields = _part_fields(entry if isinstance(entry, Mapping) else {modality: entry})
                if str(fields.pop("type", modality)) not in own_types:
                    raise RequestError(f"this part's type is not {modality}")
                parts.append(_media(modality, fields, where))
    return parts


def valid_text(text: Any, name: str = "text") -> str:
    if not isinstance(text, str):
        raise RequestError(f"{name} must be a string, got {described(text)}")
    if not is_unicode(text):
        raise RequestError(f"{name} is not valid Unicode: it holds a lone surrogate")
    return text


@lru_cache(1)
def _part_types(*kinds: MediaKind[Any, Any]) -> Mapping[str, str]:
    """Each type that a part may have, and the name that it stands for."""
    media = {name: spelling.name for kind in kinds for spelling in kind.spellings for name in spelling.types}
    return dict.fromkeys(_TEXT_TYPES, "text") | media


def _entries(given: Any) -> list[Any]:
    """One modality's entries of `multimodal_data`, where a lone one needs no list."""
    if spellings.holds_objects(given) and not spellings.is_one_item(given):
        return list(given)
    return [] if given is None else [given]


def _part_fields(part: Any) -> dict[str, Any]:
    fields = as_fields(part)
    if fields is None:
        raise RequestError(f"a part must be a dict with a type, got {described(part)}")
    return {name: value for name, value in fields.items() if name not in HINTS}


def _text(name: str, fields: dict[str, Any]) -> str:
    text = valid_text(fields.pop(name, None), name)
    if fields:
        raise RequestError(f"a text part takes no {reprlib.repr(next(iter(fields)))}")
    return text


def _media(modality: Modality, fields: dict[str, Any], where: str) -> MediaPart:
    _lift(f"{modality}_url", fields)
    if modality == "audio":
        _lift_input_audio(fields)
    names = (modality, f"{modality}_url", "url", "path", "base64", "bytes")
    source, implied = kind_named(modality).read_source(_pop_source(fields, names))
    fields = implied | fields
    uuid = fields.pop("uuid", None)
    if uuid is not None and not valid_text(uuid, "uuid"):
        raise RequestError("uuid must not be empty")
    if uuid is not None and isinstance(source, str) and not source:
        source = None
    if source is None and uuid is None:
        has = f", and has {', '.join(fields)}" if fields else ""
        raise RequestError(f"the {modality} part needs one of {', '.join(names)} or uuid{has}")
    return MediaPart(modality, where, source, uuid, fields)


def _document(fields: dict[str, Any], where: str) -> DocumentPart:
    _lift("file", fields)
    filename = fields.pop("filename", None)
    names = ("document", "file", "file_data", "file_url", "url", "path", "base64", "bytes")
    source = _pop_source(fields, names)
    if source is None and "file_id" in fields:
        raise RequestError("file_id names a file that OpenAI stores; send its content as file_data")
    if source is None:
        raise RequestError(f"the document part needs one of {', '.join(names)}")
    fields.pop("file_id", None)
    if "page" in fields:
        raise RequestError("a document takes pages, counted from 1, not page")
    if "uuid" in fields:
        raise RequestError("a document takes no uuid; its pages are cached by their content")
    pages = spellings.plain_data(fields.pop("pages", None))
    is_video = _names_a_video(filename) or _names_a_video(source)
    return DocumentPart("image", where, source, options=fields, pages=pages, is_named_as_video=is_video)


def _names_a_video(name: Any) -> bool:
    """Whether a file name, path, URL or data URL says that it is a video whose first bytes may not."""
    if not isinstance(name, str | PurePath):
        return False
    if str(name).startswith("data:"):
        return str(name).startswith("data:video/")
    return str(name).partition("?")[0].lower().endswith(_VIDEO_EXTENSIONS)


def _lift(name: str, fields: dict[str, Any]) -> None:
    """Move the fields that OpenAI's spelling nests under `name` up among the part's own."""
    if isinstance(fields.get(name), Mapping):
        inner = _part_fields(fields.pop(name))
        if twice := inner.keys() & fields.keys():
            raise RequestError(f"{min(twice)} is given both in the part and inside {name}")
        fields |= inner


def _lift_input_audio(fields: dict[str, Any]) -> None:
    """OpenAI's `input_audio` has base64 `data`, or from some clients a URL. The content tells the format."""
    _lift("input_audio", fields)
    fields.pop("format", None)
    if isinstance(fields.get("data"), Source):  # a server has downloaded the URL
        fields["audio"] = fields.pop("data")
    elif data := valid_text(fields.pop("data", ""), "data"):
        fields["url" if "://" in data[:16] else "base64"] = data
    elif "input_audio" in fields:
        fields["audio"] = fields.pop("input_audio")


def _pop_source(fields: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The source under one of `names`, or None."""
    if "bytes" in fields:
        fields.pop("path", None)  # beside bytes, it is only the file's name
    sources = {name: fields.pop(name) for name in names if name in fields}
    if len(sources) > 1:
        raise RequestError(f"give one source, not {' and '.join(sources)}")
    for name in ("base64", "file_data"):
        if name in sources and not valid_text(sources[name], name).startswith("data:"):
            return f"data:;base64,{sources[name]}"
    return spellings.file_source(next(iter(sources.values()), None))
