"""Time and memory at ten times the usual size, and how soon a request past a limit is refused."""

from __future__ import annotations

import resource
import struct
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import media
from benchmarks.harness import Settings, added_memory, duration, in_new_process, megabytes, print_table, ratio
from benchmarks.peers import MEGAPIXEL, load_mmproc

Messages = list[dict[str, Any]]
CAP = 2 << 30


def ask(kind: str, *sources: object, **options: Any) -> Messages:
    return [{"role": "user", "content": [{"type": kind, kind: source, **options} for source in sources]}]


def say(text: str, turns: int = 1) -> Messages:
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn in range(turns)]


def measure(checkpoint: str, messages: Messages, rounds: int) -> tuple[float, int]:
    """The best time, and the memory that the first call adds."""
    processor = load_mmproc(checkpoint, 2, limit_mm_per_prompt={"image": 1000})
    samples = media.ROOT / "samples" / "media"
    processor(ask("image", samples / "cat.jpg") + ask("video", samples / "clip.mp4"))
    memory, times = added_memory(lambda: processor(messages)), []
    for number in range(rounds):
        start = time.perf_counter()
        processor(messages + say(str(number)))  # the text of a request that repeats is kept
        times.append(time.perf_counter() - start)
    return min(times), memory


def growth(quick: bool) -> dict[str, list[Messages]]:
    """Each kind of work at a usual size and at ten times that."""
    prose = (media.ROOT / "LICENSE").read_text()[:10_000]
    cases = {
        "Text: 0.1 and 1 million characters": [say(prose * count) for count in (10, 100)],
        "Messages: 100 and 1,000": [say(prose[:500], count) for count in (100, 1000)],
    }
    if quick:
        return cases
    photos = [media.jpeg(640, 480, seed) for seed in range(160)]
    sizes = (4000, 3000), (12_649, 9487)
    return cases | {
        "A JPEG to 1 MP: 12 and 120 MP": [ask("image", media.jpeg(*s), max_pixels=MEGAPIXEL) for s in sizes],
        "640×480 JPEGs: 16 and 160": [ask("image", *photos[:count]) for count in (16, 160)],
        "360p at 2 fps: 30 s and 5 min": [ask("video", media.video(s, 640, 360), fps=2) for s in (30, 300)],
        "360p to 64 frames: 12 min and 2 h": [
            ask("video", media.video(s, 640, 360), num_frames=64) for s in (720, 7200)
        ],
    }


def excesses(folder: Path, quick: bool) -> dict[str, Messages]:
    """A request past each default limit on size."""
    photo, clip = media.ROOT / "samples/media/cat.jpg", media.ROOT / "samples/media/clip.mp4"
    claim = bytearray(photo.read_bytes())
    struct.pack_into(">HH", claim, claim.index(b"\xff\xc0") + 5, 60_000, 60_000)

    def padded(path: Path, size: int) -> Path:
        with open(folder / path.name, "wb") as file:
            file.write(path.read_bytes())
            file.truncate(size)  # sparse, so it takes no disk
        return folder / path.name

    film = clip if quick else media.video(7200, 640, 360)
    large = {"min_pixels": 12 * MEGAPIXEL, "max_pixels": 12 * MEGAPIXEL}
    return {
        "A header that claims 3.6 gigapixels": ask("image", bytes(claim)),
        "A 3 GB image file": ask("image", padded(photo, 3 << 30)),
        "A 100 GB video file": ask("video", padded(clip, 100 << 30)),
        "A million frames of a two-hour film": ask("video", film, num_frames=10**6),
        "Eight clips enlarged past the decoded total": ask("video", *[clip] * 8, num_frames=48, **large),
        "100 million characters": say("x" * 10**8),
        "100,000 messages": say("x", 10**5),
    }


def refuse(checkpoint: str, requests: dict[str, Messages]) -> list[list[str]]:
    resource.setrlimit(resource.RLIMIT_AS, (CAP, CAP))
    from mmproc.errors import LimitError

    processor, rows = load_mmproc(checkpoint, 2), []
    for name, messages in requests.items():
        start = time.perf_counter()
        try:
            processor(messages)
        except LimitError as error:
            limit = str(error).rpartition("Limits.")[2].rstrip(")")
            rows.append([name, f"`{limit}`", duration(time.perf_counter() - start)])
        else:
            raise AssertionError(f"not refused: {name}")
    return rows


def run(settings: Settings) -> None:
    checkpoint, rows = settings.checkpoint("qwen2_5_vl"), []
    for name, pair in growth(settings.quick).items():
        times, memory = zip(
            *(in_new_process(measure, checkpoint, m, settings.rounds(2)) for m in pair), strict=True
        )
        rows.append([name, duration(times[1]), ratio(times[1] / times[0]), *map(megabytes, memory)])
    header = ["Work", "Time of the larger", "Growth", "Added memory: the smaller", "The larger"]
    print_table("Ten times the usual size, on two threads", header, rows)
    with tempfile.TemporaryDirectory() as folder:
        rows = in_new_process(refuse, checkpoint, excesses(Path(folder), settings.quick))
    print_table("Refusals in a process capped at 2 GB", ["Request", "Limit", "Time"], rows)
