"""What a video's container says and FFmpeg does not report: crops, display delays and its own length.

FFmpeg plays what there is of a cut file and reports a normal end, so its size is compared with what
the container promises.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from itertools import islice
from typing import BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmproc.kernel.layout import Size
from mmproc.media.boxes import ByteRange, boxes, find_boxes, read_box
from mmproc.media.geometry import Crop, clean_aperture, valid_crop

_SEGMENT = 0x18538067  # ids of Matroska's elements; this one holds everything
_TRACKS, _TRACK_ENTRY, _VIDEO = 0x1654AE6B, 0xAE, 0xE0
_SEEK_HEAD, _CUES = 0x114D9B74, 0x1C53BB6B  # where the other parts lie, and the index of keyframes
_WIDTH, _HEIGHT = 0xB0, 0xBA
_MARGINS = (0x54CC, 0x54BB, 0x54DD, 0x54AA)  # left, top, right and bottom
_MAX_CHILDREN = 256  # the tracks come before the frames

CUT_SHORT = "the video is truncated: its data ends early"
_MAX_STEPS = 1_000_000
_LONGEST_PACKET = 66_000
_ASF_FILE_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf11")
_TS_SYNC = b"\x47"
# The length of a packet, and how far before its end its sync byte lies.
_TS_LAYOUTS = ((188, 188), (192, 188), (204, 204))
_OGG_LAST_PAGE = 4  # a flag
_FLV_TAG_HEADER_BYTES = 11

_FIXED_SETTINGS_BYTES = 78  # the fields of an MP4's visual sample entry, before its boxes
_SAMPLE_TABLES = (b"mdia", b"minf", b"stbl")  # their path within a track


def is_cut_short(file: BinaryIO, size: int, demuxer: str) -> bool:
    """Whether a file of `size` bytes ends early. False for a format that cannot tell."""
    check = _CHECKS.get(demuxer)
    return check is not None and check(file, size)


def _read(file: BinaryIO, position: int, count: int) -> bytes:
    file.seek(max(position, 0))
    return file.read(count)


def _mp4(file: BinaryIO, size: int) -> bool:
    """The last box must be whole. An unknown box that overruns is a maker's trailer, and is forgiven."""
    last_kind, last_end = b"", 0
    for kind, body in boxes(file, ByteRange(0, size)):
        last_kind, last_end = kind, body.end
    if last_kind == b"moof":  # a fragment's index, with no data behind it
        return True
    return last_kind in (b"mdat", b"moov") and last_end > size


def _matroska(file: BinaryIO, size: int) -> bool:
    """The segment must be whole. A live recording states no length for it, so its children are walked."""
    position = 0
    for _ in range(_MAX_STEPS):
        if position >= size:
            return position > size
        element = _read_element(file, position)
        if element is None:
            return False
        position = element.start + (element.length or 0)
        if element.id == _SEGMENT and element.length:
            return position > size
    return False


def _avi(file: BinaryIO, size: int) -> bool:
    """Each RIFF chunk must be whole. A file past 1 GB has several."""
    position = 0
    while (head := _read(file, position, 8)).startswith(b"RIFF"):
        length = int.from_bytes(head[4:], "little")
        if length == 0xFFFFFFFF:  # written to a pipe
            break
        position += 8 + length
    return position > size


def _transport_stream(file: BinaryIO, size: int) -> bool:
    """The file must end on a whole packet, of any of the three packet sizes."""
    tail = _read(file, size - 1024, 1024).rjust(1024, _TS_SYNC)
    for packet_length, sync_from_end in _TS_LAYOUTS:
        last_three_syncs = tail[-sync_from_end - 2 * packet_length :: packet_length]
        if last_three_syncs == _TS_SYNC * 3:
            return False
    return True


def _flv(file: BinaryIO, size: int) -> bool:
    """The file must end with the length of its last tag."""
    tag_length = int.from_bytes(_read(file, size - 4, 4))
    tag_start = size - 4 - tag_length
    body_length = int.from_bytes(_read(file, tag_start + 1, 3))
    return _FLV_TAG_HEADER_BYTES + body_length != tag_length


def _asf(file: BinaryIO, size: int) -> bool:
    """The file must be as long as its header says."""
    head = _read(file, 0, 4096)
    properties = head.find(_ASF_FILE_PROPERTIES)
    return properties >= 0 and int.from_bytes(head[properties + 40 : properties + 48], "little") > size


def _ogg(file: BinaryIO, size: int) -> bool:
    """The file must end with a whole page that is marked as the last."""
    tail = _read(file, size - _LONGEST_PACKET, _LONGEST_PACKET)
    page = tail.rpartition(b"OggS\0")[2].ljust(22, b"\0")
    flags, segment_count = page[0], page[21]
    header_length = 22 + segment_count
    body_length = sum(page[22:header_length])
    return len(page) < header_length + body_length or not flags & _OGG_LAST_PAGE


def _program_stream(file: BinaryIO, size: int) -> bool:
    """The file must end on a whole packet."""
    tail = _read(file, size - _LONGEST_PACKET, _LONGEST_PACKET)
    packets = re.finditer(rb"\0\0\x01[\xbb-\xef](..)", tail, re.DOTALL)
    ends = [packet.end() + int.from_bytes(packet[1]) for packet in packets]
    if len(tail) in ends or tail.endswith(b"\0\0\x01\xb9"):  # a whole packet, or the end code
        return False
    return any(end > len(tail) for end in ends)


def _gif(file: BinaryIO, size: int) -> bool:
    """The file must end with an empty block and the trailer."""
    return not _read(file, size - 1024, 1024).rstrip(b"\0\r\n ").endswith(b"\0;")


def _apng(file: BinaryIO, size: int) -> bool:
    """The file must have its closing chunk."""
    return b"IEND" not in _read(file, size - 1024, 1024)


_CHECKS: dict[str, Callable[[BinaryIO, int], bool]] = {
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _avi,
    "mpegts": _transport_stream,
    "flv": _flv,
    "asf": _asf,
    "ogg": _ogg,
    "mpeg": _program_stream,
    "gif": _gif,
    "apng": _apng,
}


def mp4_crop(file: BinaryIO, file_size: int, track_id: int, size: Size) -> Crop | None:
    """The crop of a track whose frames decode to `size`. It is among the boxes of the codec's settings."""
    track = _find_track(file, file_size, track_id) or ByteRange(0, 0)
    table = next(find_boxes(file, track, *_SAMPLE_TABLES, b"stsd"), ByteRange(0, 0))
    _, settings = next(boxes(file, ByteRange(table.start + 8, table.end)), (b"", ByteRange(0, 0)))
    inner_boxes = ByteRange(settings.start + _FIXED_SETTINGS_BYTES, min(settings.end, table.end))
    return clean_aperture(read_box(file, inner_boxes, 32, b"clap"), size)


def has_bad_track_id(file: BinaryIO, size: int) -> bool:
    """Whether a fragmented file has a negative id, on which FFmpeg spins for seconds, deaf to timeouts."""
    movie = next(find_boxes(file, ByteRange(0, size), b"moov"), ByteRange(0, 0))
    fragmented = any(find_boxes(file, movie, b"mvex"))
    return fragmented and any(_track_id(file, track) < 0 for track in find_boxes(file, movie, b"trak"))


def display_delays(file: BinaryIO, size: int, track_id: int, count: int) -> NDArray[np.int64] | None:
    """How long after its decoding time each of `count` samples is shown, or None for an unusual track."""
    track = _find_track(file, size, track_id)
    if track is None:
        return None
    # Each table starts with 4 bytes of version and flags, and 4 that count its entries.
    codec_settings = int.from_bytes(read_box(file, track, 8, *_SAMPLE_TABLES, b"stsd")[4:])
    if codec_settings != 1:  # they change midway
        return None
    table = read_box(file, track, 8 + 8 * count, *_SAMPLE_TABLES, b"ctts")[8:]
    if not table:
        return np.zeros(count, np.int64)
    entries = np.frombuffer(table, [("repeats", ">i4"), ("delay", ">i4")], len(table) // 8)
    repeats = entries["repeats"].astype(np.int64)
    if repeats.sum() != count or repeats.min() < 0:
        return None
    return np.repeat(entries["delay"].astype(np.int64), repeats)


def _find_track(file: BinaryIO, size: int, track_id: int) -> ByteRange | None:
    tracks = find_boxes(file, ByteRange(0, size), b"moov", b"trak")
    return next((track for track in tracks if _track_id(file, track) == track_id), None)


def _track_id(file: BinaryIO, track: ByteRange) -> int:
    header = read_box(file, track, 24, b"tkhd")
    has_long_times = header.startswith(b"\1")  # version 1
    return int.from_bytes(header[20:24] if has_long_times else header[12:16], signed=True)


def matroska_crop(file: BinaryIO, file_size: int, track_number: int, size: Size) -> Crop | None:
    """The crop of a track, counted from 0, whose frames decode to `size`."""
    tracks = _child(file, _child(file, ByteRange(0, file_size), _SEGMENT), _TRACKS)
    video = _child(file, _child(file, tracks, _TRACK_ENTRY, track_number), _VIDEO)
    values = {}
    for kind, body in islice(_children(file, video), _MAX_CHILDREN):
        file.seek(body.start)
        values[kind] = int.from_bytes(file.read(min(body.end - body.start, 8)))
    if (values.get(_WIDTH), values.get(_HEIGHT)) != size:  # the decoder has cropped them already
        return None
    left, top, right, bottom = (values.get(margin, 0) for margin in _MARGINS)
    return valid_crop(Crop(left, top, size[0] - left - right, size[1] - top - bottom), size)


def has_cues(file: BinaryIO, file_size: int) -> bool:
    """Whether a Matroska file has an index that FFmpeg finds. A live recording has none."""
    segment = _child(file, ByteRange(0, file_size), _SEGMENT)
    contents = _child(file, segment, _SEEK_HEAD)
    return _CUES.to_bytes(4) in _read(file, contents.start, min(contents.end - contents.start, 4096))


class _Element(NamedTuple):
    """A Matroska file is a tree of these. A live recording does not state the lengths of the largest."""

    id: int
    start: int
    """Of its body."""
    length: int | None


def _read_element(file: BinaryIO, position: int) -> _Element | None:
    """The header at `position`, if there is one. The leading zeros of its id and length give their widths."""
    file.seek(position)
    head = file.read(12).ljust(12, b"\x80")
    id_width = 9 - head[0].bit_length()
    length_width = 9 - head[id_width].bit_length()
    if id_width > 4 or length_width > 8:
        return None
    all_ones = (1 << (7 * length_width)) - 1
    length = int.from_bytes(head[id_width : id_width + length_width]) & all_ones
    start = position + id_width + length_width
    return _Element(int.from_bytes(head[:id_width]), start, None if length == all_ones else length)


def _children(file: BinaryIO, parent: ByteRange) -> Iterator[tuple[int, ByteRange]]:
    position = parent.start
    while position < parent.end and (element := _read_element(file, position)):
        position = parent.end if element.length is None else min(element.start + element.length, parent.end)
        yield element.id, ByteRange(element.start, position)


def _child(file: BinaryIO, parent: ByteRange, wanted: int, number: int = 0) -> ByteRange:
    """The body of a child with this id, counted from 0. Empty if there is none."""
    bodies = (body for kind, body in islice(_children(file, parent), _MAX_CHILDREN) if kind == wanted)
    return next(islice(bodies, number, None), ByteRange(0, 0))
