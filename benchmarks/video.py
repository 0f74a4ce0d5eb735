"""A video file to tensors on two cores: time, memory, and memory against the clip's length."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks import harness, media
from benchmarks.harness import Settings, duration, headline, in_new_process, megabytes, print_table, ratio
from benchmarks.peers import Request, Transformers, load_mmproc

CORES = 2
PEERS = ["transformers", "qwen-vl-utils", "mmproc, float32", "mmproc, uint8"]


def load(peer: str, checkpoint: str) -> Callable[[Request], object]:
    if not peer.startswith("mmproc"):
        theirs = Transformers(checkpoint, CORES)
        return theirs if peer == "transformers" else theirs.with_qwen_vl_utils
    ours = load_mmproc(checkpoint, CORES)
    if peer.endswith("uint8"):
        return lambda request: ours(request.ours)
    return lambda request: ours(request.ours).to_transformers("np")


def added_memory(peer: str, checkpoint: str, request: Request) -> int:
    call = load(peer, checkpoint)
    call(Request(media.video(2, 160, 90)))  # loads the decoder's libraries
    return harness.added_memory(lambda: call(request))


def decode(path: Path, skip: str) -> int:
    """Decode with FFmpeg and convert nothing. Returns the number of frames."""
    import av

    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.thread_type, stream.thread_count, stream.codec_context.skip_frame = "FRAME", CORES + 1, skip
        return sum(1 for _ in container.decode(stream))


def with_torchcodec(path: Path, times: Sequence[float]) -> object:
    """Decode the frames at these times to RGB, and resize nothing."""
    from torchcodec.decoders import VideoDecoder

    return VideoDecoder(path, num_ffmpeg_threads=CORES).get_frames_played_at([time + 1e-4 for time in times])


def compare(checkpoint: str, rounds: int) -> None:
    request = Request(media.video(30))
    memory = {peer: in_new_process(added_memory, peer, checkpoint, request) for peer in PEERS}
    calls = {peer: lambda call=load(peer, checkpoint): call(request) for peer in PEERS}  # noqa: B008
    harness.require_equal(calls["mmproc, float32"](), calls["transformers"]())
    sampled = calls["mmproc, uint8"]().items[0].timestamps
    calls["torchcodec alone"] = lambda: with_torchcodec(request.path, sampled)
    for skip, frames in [("DEFAULT", "all {} frames"), ("NONREF", "the {} reference frames")]:
        name = f"Decoding {frames.format(decode(request.path, skip))}"
        calls[name] = lambda skip=skip: decode(request.path, skip)
    times = harness.time_in_turn(calls, rounds)
    rows = [
        [name, duration(seconds), ratio(times["transformers"] / seconds)]
        + (
            [megabytes(memory[name]), f"{memory[name] / memory['transformers']:.0%}"]
            if name in memory
            else ["", ""]
        )
        for name, seconds in times.items()
    ]
    header = ["30 s of 720p H.264 at 2 fps", "Time", "Speed", "Added memory", "Of transformers'"]
    print_table("Video, two cores", header, rows)
    share = memory["mmproc, uint8"] / memory["transformers"]
    headline("30 s of 720p", ratio(times["transformers"] / times["mmproc, uint8"]), f"{share:.0%}")


def compare_sparse(checkpoint: str, rounds: int) -> None:
    request = Request(media.video(300, 1920, 1080), num_frames=16)
    theirs, ours = Transformers(checkpoint, CORES), load_mmproc(checkpoint, CORES)
    harness.require_equal(ours(request.ours).to_transformers("np"), theirs(request))
    sampled = ours(request.ours).items[0].timestamps
    calls = {
        "transformers": lambda: theirs(request),
        "mmproc, uint8": lambda: ours(request.ours),
        "torchcodec alone": lambda: with_torchcodec(request.path, sampled),
    }
    times = harness.time_in_turn(calls, rounds)
    rows = [
        [name, duration(seconds), ratio(times["transformers"] / seconds)] for name, seconds in times.items()
    ]
    print_table("Sparse samples", ["16 frames of 5 minutes of 1080p H.264", "Time", "Speed"], rows)


def compare_lengths(checkpoint: str) -> None:
    clips = {minutes: Request(media.video(60 * minutes), num_frames=64) for minutes in (1, 10)}
    memory = {
        key: in_new_process(added_memory, "mmproc, uint8", checkpoint, clip) for key, clip in clips.items()
    }
    rows = [[f"{minutes} min", megabytes(size), ratio(size / memory[1])] for minutes, size in memory.items()]
    print_table("Long video", ["720p sampled to 64 frames", "Added memory", "Against 1 min"], rows)


def run(settings: Settings) -> None:
    with harness.on_cores(CORES):
        compare(settings.checkpoint("qwen2_5_vl"), settings.rounds(3))
        compare_sparse(settings.checkpoint("qwen2_5_vl"), settings.rounds(2))
        compare_lengths(settings.checkpoint("qwen2_5_vl"))
