"""What a file or a cell holds, and where in a row its media's paths and URLs lie."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from PIL import Image

from mmproc.media import is_remote
from mmproc.media.formats import AUDIO, HEAD_BYTES, IMAGE_FORMATS, PDF, VIDEO, identify
from mmproc.processing.examples import CONVERSATION_FIELDS, MEDIA_FIELDS

_EXTENSIONS = {
    "image": "apng avif bmp gif heic heif jfif jp2 jpe jpeg jpg jxl pbm pgm png ppm webp",
    "tiff": "tif tiff",
    "pdf": "pdf",
    "video": "3gp avi flv m2ts m4v mkv mov mp4 mpeg mpg mts ogv ts webm wmv",
    "audio": "aac aif aiff amr caf flac m4a m4b mka mp3 oga ogg opus wav weba",
    "parquet": "parquet parq pq",
    "arrow": "arrow arrows feather ipc",
    "csv": "csv tsv tab",
    "xlsx": "xlsx xlsm",
    "other sheet": "xls xlsb ods numbers",
    "tar": "tar tgz",
    "zip": "zip",
}
_KINDS = {extension: kind for kind, names in _EXTENSIONS.items() for extension in names.split()}
_KINDS_BY_FORMAT = dict.fromkeys(IMAGE_FORMATS, "image") | {
    "TIFF": "tiff",
    PDF: "pdf",
    VIDEO: "video",
    AUDIO: "audio",
}

MEDIA_FILES = {"image": "image", "tiff": "image", "pdf": "image", "video": "video", "audio": "audio"}
"""Each kind of file that is media, and the field of a row that takes it. Pages are split later."""
ARCHIVE_KINDS = ("tar", "zip")
TABLE_KINDS = ("parquet", "arrow", "csv", "xlsx", "other sheet", *ARCHIVE_KINDS)
TEXT_EXTENSIONS = ("txt", "text", "caption", "cls", "json")
"""Those of the files that go with a picture in a dataset."""
_NO_MEDIA_EXTENSIONS = (*TEXT_EXTENSIONS, "jsonl", "md", "xml")

_SOURCE_KEYS = (*MEDIA_FIELDS, "image_url", "video_url", "audio_url", "url", "path")
_CONTAINER_KEYS = ("body", *CONVERSATION_FIELDS, "completion", "content", "value")
_DEEPEST = 8  # body, messages, a message, content, a part, image_url, url, a frame
_NOT_RELATIVE = re.compile(r"/|~|\s*(data:|file:|[a-z][a-z0-9+.-]+://)|[a-z]:/|[\w+/=]{256}", re.IGNORECASE)


def kind_of_name(name: str) -> str | None:
    """One of `MEDIA_FILES` or `TABLE_KINDS`, or None."""
    *stem, extension = name.rpartition("/")[2].lower().split(".")
    if stem and (stem[-1], extension) in (("tar", "bz2"), ("tar", "xz")):
        return "tar"
    if len(stem) > 1 and extension == "gz":
        return _KINDS.get(stem[-1]) if stem[-1] in ("tar", "csv", "tsv") else None
    return _KINDS.get(extension) if stem else None


def kind_of_content(head: bytes) -> str | None:
    """One of `MEDIA_FILES`, or None, for a file that begins with `head`."""
    return _KINDS_BY_FORMAT.get(identify(head[:HEAD_BYTES]) or "")


def name_says_nothing(name: str) -> bool:
    """Whether only its content can tell what a file is, as with `IMG_0002` or `a.jpg_large`."""
    if name.lower().endswith(".webm"):  # as which browsers save sound too
        return True
    return kind_of_name(name) is None and name.rpartition(".")[2].lower() not in _NO_MEDIA_EXTENSIONS


def media_kind(cell: Any) -> str | None:
    """One of `MEDIA_FILES` if the cell is plainly media, or a path or URL of some. Else None."""
    if isinstance(cell, Mapping):
        if "sampling_rate" in cell:
            return "audio"
        return media_kind(cell.get("bytes")) or media_kind(cell.get("path"))
    if isinstance(cell, list | tuple):
        return media_kind(cell[0]) if cell else None
    if hasattr(cell, "get_all_samples"):  # as Hugging Face datasets decode it
        return "audio"
    if isinstance(cell, bytes):
        return kind_of_content(cell)
    if isinstance(cell, Image.Image) or getattr(cell, "ndim", 0) in (2, 3):
        return "image"
    text = str(cell).strip() if isinstance(cell, str) or hasattr(cell, "__fspath__") else ""
    if text.startswith(("data:image/", "data:video/", "data:audio/")):
        return text[5:10]
    kind = kind_of_name(text.partition("?")[0] if "://" in text else text)
    return kind if kind in MEDIA_FILES else None


def field_for(kind: str | None) -> str:
    """The field for one of `MEDIA_FILES`. A cell that says nothing of its kind is tried as an image."""
    return MEDIA_FILES[kind or "image"]


def is_hidden(name: str) -> bool:
    """Whether a relative path is, or lies in, something that a system or Excel left behind."""
    parts = [part for part in name.split("/") if part not in (".", "..")]
    return any(part.startswith((".", "~$")) or part == "__MACOSX" for part in parts)


def is_relative_path(source: str) -> bool:
    return bool(source) and _NOT_RELATIVE.match(source) is None


def replace_sources(value: Any, replace: Callable[[str], Any], key: str = "body", depth: int = 0) -> Any:
    """A copy of a row in which each path or URL of media is what `replace` makes of it."""
    if isinstance(value, str | os.PathLike):
        return replace(os.fspath(value)) if key in _SOURCE_KEYS else value
    if depth > _DEEPEST:
        return value
    if isinstance(value, list | tuple):
        items = [replace_sources(item, replace, key, depth + 1) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if not isinstance(value, Mapping):
        return value
    copy = dict(value)
    for name, item in value.items():
        is_endpoint = name == "url" and key == "body"
        if name in _CONTAINER_KEYS or (name in _SOURCE_KEYS and not is_endpoint):
            copy[name] = replace_sources(item, replace, name, depth + 1)
    return copy


def media_urls(row: Any) -> list[str]:
    """The distinct URLs of a row's media. Not its document's, which serves many rows."""
    sources: list[str] = []
    if isinstance(row, Mapping):
        replace_sources({**row, "document": None}, sources.append)
    return list(dict.fromkeys(filter(is_remote, sources)))
