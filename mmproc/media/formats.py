"""What a file is, told by its first bytes."""

from __future__ import annotations

import re

HEAD_BYTES = 1024
PDF = "a PDF"
VIDEO = "a video"
AUDIO = "audio"

_IMAGE_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "AVIF": rb"....ftyp(....){0,8}avi[fs]",
    "HEIC": rb"....ftyp(hei[cxms]|hev[cxms]|m[is]f1)",
    "JPEG 2000": rb"\xff\x4f\xff\x51|\0\0\0\x0cjP  ",
    "PNM": rb"P[1-6f]\s",
    "ICO": rb"\0\0\x01\0[^\0]\0",
    "QOI": rb"qoif",
    "JPEG XL": rb"\xff\x0a|\0\0\0\x0cJXL ",
}
IMAGE_FORMATS = frozenset(_IMAGE_SIGNATURES)
_OTHER_SIGNATURES = {
    AUDIO: (
        rb"(RIFF|RF64)....WAVE|fLaC|ID3[\x02-\x04]\0|\xff[\xe2\xe3\xf0-\xf3\xf8-\xfb]|....ftypM4[AB] "
        rb"|FORM....AIF[FC]|caff\0\x01|#!AMR|OggS\0\x02.{22}(Opus|\x01vor|\x7fFLA)"
        # A WebM whose tracks, all listed before its first cluster, are of sound alone.
        rb"|\x1a\x45\xdf\xa3(?!.*\x86.V_)(?>.*?\x86.A_).*\x1f\x43\xb6\x75"
    ),
    VIDEO: rb"....(ftyp|moov|mdat)|\x1a\x45\xdf\xa3|RIFF....AVI |FLV\x01",
    "an SVG drawing": rb"\s*<svg",
    "a web page or XML": rb"(\xef\xbb\xbf)?\s*<[!?a-zA-Z]",
    "a playlist": rb"#EXTM3U|ffconcat",
    "a Git LFS pointer": rb"version https://git-lfs",
    "a ZIP archive": rb"PK\x03\x04",
    PDF: rb"%PDF|[^\0]*%PDF-\d",  # viewers forgive text before it, such as a server's headers
}
_PATTERNS = {
    name: re.compile(signature, re.DOTALL)
    for name, signature in (_IMAGE_SIGNATURES | _OTHER_SIGNATURES).items()
}


def identify(head: bytes) -> str | None:
    """The name of an image format, or a phrase for a file that is often mistaken for media."""
    return next((name for name, pattern in _PATTERNS.items() if pattern.match(head)), None)


def mismatch(head: bytes, wanted: str) -> str:
    """Why a file that begins with `head` is not `wanted`."""
    if not head:
        return "the file is empty"
    message = f"not {wanted} in a supported format"
    kind = identify(head)
    if kind is None:
        return message
    if kind in IMAGE_FORMATS:
        return f"{message}: it is an image ({kind})"
    return f"{message}: it is {kind}"
