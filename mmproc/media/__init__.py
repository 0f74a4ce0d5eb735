"""Images, videos and sound from any source, as a viewer or a player gives them.

Reading has three steps, so that a caller can stop early: `open_source` finds the bytes, `open_image`,
`open_video` and `open_audio` read headers, and their readers decode. Each decoder and the HTTP client load on
first use.

Imports point one way: `load` and `pages`, `audio`, `video`, `images`, `documents`, `sources`, then the rest.
"""

from mmproc.media.audio.reader import AudioReader, open_audio, open_soundtrack
from mmproc.media.decode_options import DecodeOptions
from mmproc.media.images.reader import ImageReader, is_pdf, open_image
from mmproc.media.load import Video, load_audio, load_image, load_video
from mmproc.media.pages import choose_pages, count_pages
from mmproc.media.sources.base import Source
from mmproc.media.sources.policy import MediaPolicy
from mmproc.media.sources.resolve import open_source
from mmproc.media.sources.storage import object_store, storage_errors
from mmproc.media.sources.urls import is_object_url, is_remote
from mmproc.media.video.base import VideoReader
from mmproc.media.video.reader import open_video

__all__ = [
    "AudioReader",
    "DecodeOptions",
    "ImageReader",
    "MediaPolicy",
    "Source",
    "Video",
    "VideoReader",
    "choose_pages",
    "count_pages",
    "is_object_url",
    "is_pdf",
    "is_remote",
    "load_audio",
    "load_image",
    "load_video",
    "object_store",
    "open_audio",
    "open_image",
    "open_soundtrack",
    "open_source",
    "open_video",
    "storage_errors",
]
