"""Gives a video's sound an item of its own, or says that the model will not hear it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from mmproc.errors import OptionError, located
from mmproc.image_processors import ImageProcessor
from mmproc.media import open_soundtrack
from mmproc.media.sources.base import Encoded
from mmproc.processing.items.loader import Loader, uuid_miss
from mmproc.processing.items.opening import Item, Opener
from mmproc.processing.items.uuids import from_record, to_record
from mmproc.processing.kinds.audio import AudioHeader
from mmproc.processing.kinds.video import SOUND_OPTION, VideoHeader
from mmproc.processing.parts import MediaPart

_SOUND_LEFT_OUT = "left out the sound of the video at "
"""How the sentence in `changes` begins. Outputs and shards have no other record of it, so it is fixed."""

_ROUNDING_SECONDS = 0.001
_SILENCE = AudioHeader("", duration=0)


def is_sound_left_out(change: str) -> bool:
    """Whether one of a result's `changes` says that the model did not hear a video."""
    return change.startswith(_SOUND_LEFT_OUT)


@dataclass(frozen=True)
class Soundtracks:
    """A video that comes as a uuid has its sound's header in a record of its own, under the file's digest."""

    family: ImageProcessor
    opener: Opener
    loader: Loader
    deafness: str | None
    """Why this prompt can hold no video's sound, if it cannot."""

    def find(self, items: Iterable[Item], *, remember: bool) -> tuple[list[Item], dict[MediaPart, str]]:
        """An item for each video's sound, and a sentence for each video whose sound has to be left out."""
        sounds, left_out = [], {}
        for video in items:
            part = video.part
            if not isinstance(video.header, VideoHeader) or video.options.get(SOUND_OPTION) is False:
                continue
            if self.deafness is None:
                sound = self._recall(video) if video.reader is None else self._open(video, remember)
                assert isinstance(sound.header, AudioHeader)
                if sound.header.window(self.family, sound.options):
                    sounds.append(sound)
            elif video.options.get(SOUND_OPTION):
                raise OptionError(f"{part.where}: its sound is asked for, but {self.deafness}")
            elif video.header.has_sound:
                left_out[part] = f"{_SOUND_LEFT_OUT}{part.where}, since {self.deafness}"
        return sounds, left_out

    def _open(self, video: Item, remember: bool) -> Item:
        sound, allowed = _silent(video), self.opener.decoding.allow_damaged
        assert isinstance(video.header, VideoHeader)
        if video.header.has_sound and isinstance(video.source, Encoded):
            with located(sound.part.where):
                reader = open_soundtrack(video.source, self.opener.limits, allow_damaged=allowed)
            sound.header, sound.reader = AudioHeader.of(reader) if reader else _SILENCE, reader
        if remember and video.part.uuid is not None and self.loader.cache is not None:
            self.loader.cache.put({self._key(video): to_record(sound)})
        return sound

    def _recall(self, video: Item) -> Item:
        assert self.loader.cache is not None
        sound, (record,) = _silent(video), self.loader.cache.get([self._key(video)])
        if record is None:
            raise uuid_miss([video.part])
        return from_record(record, sound.part, sound.options)

    def _key(self, video: Item) -> str:
        return self.loader.keys.of_uuid("sound", video.digest().hex())


def _silent(video: Item) -> Item:
    """The item of the video's sound, over the same seconds, before it is known to have any."""
    assert video.part.sound is not None
    times = {name: video.options[name] for name in ("start_time", "end_time") if name in video.options}
    assert video.header.clip is not None
    if abs(times.get("end_time", 0) - video.header.clip.end) <= _ROUNDING_SECONDS:
        times.pop("end_time", None)  # the last window of a video has any sound that outlasts its frames
    return Item(video.part.sound, {**times, "of_video": True}, _SILENCE, video.known_digest, video.source)
