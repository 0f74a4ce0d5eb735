"""Each other family beside its own transformers processor."""

from __future__ import annotations

from benchmarks import media
from benchmarks.harness import Settings, duration, on_cores, print_table, ratio, require_equal, time_in_turn
from benchmarks.peers import Request, Transformers, load_mmproc

NAMES = {
    "qwen2_vl": "Qwen2-VL",
    "qwen3_vl": "Qwen3-VL",
    "paddleocr_vl": "PaddleOCR-VL",
    "ernie4_5_vl": "ERNIE-4.5-VL",
    "smolvlm": "SmolVLM2",
}
WITHOUT_VIDEO = {"paddleocr_vl"}


def measure(checkpoint: str, requests: dict[str, Request], cores: int, rounds: int) -> list[list[str]]:
    rows = []
    with on_cores(cores):
        ours, theirs = load_mmproc(checkpoint, cores), Transformers(checkpoint, cores)
        for name, request in requests.items():
            routes = theirs.routes(request)
            calls = {
                "float32": lambda messages=request.ours: ours(messages).to_transformers(),
                "uint8": lambda messages=request.ours: ours(messages),
            }
            require_equal(calls["float32"](), routes["path"]())
            times = time_in_turn(routes | calls, rounds, turn_seconds=0.08)
            baseline = min(times[route] for route in routes)
            gains = [f"{duration(times[call])} ({ratio(baseline / times[call])})" for call in calls]
            rows.append([name, duration(baseline), *gains])
    return rows


def run(settings: Settings) -> None:
    videos = {"10 s of 720p": Request(media.video(10))}
    images = {
        "640×480 JPEG": Request(media.jpeg(640, 480)),
        "1080p JPEG": Request(media.jpeg(1920, 1080)),
        "A4 200 dpi PNG": Request(media.page()),
    }
    header = ["Family", "File", "transformers", "mmproc, float32", "mmproc, uint8"]
    # Video comes first: a thread pool that starts on one core would stay there.
    for title, requests, cores, skipped in [
        ("Other families: video, two cores", videos, 2, WITHOUT_VIDEO),
        ("Other families: images, one thread", images, 1, set()),
    ]:
        rows = [
            [name, *row]
            for family, name in NAMES.items()
            if family not in skipped
            for row in measure(settings.checkpoint(family), requests, cores, settings.rounds(3))
        ]
        print_table(title, header, rows)
