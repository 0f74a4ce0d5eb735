"""Each other family beside its own transformers processor, and the swap of `AutoProcessor`."""

from __future__ import annotations

import copy
import statistics
import sys

from benchmarks import media
from benchmarks.harness import (
    Settings,
    duration,
    headline,
    on_cores,
    print_table,
    ratio,
    require_equal,
    time_in_turn,
)
from benchmarks.peers import Request, Tensors, Transformers, load_mmproc
from mmproc import AutoProcessor

NAMES = {
    "qwen2_vl": "Qwen2-VL",
    "qwen3_vl": "Qwen3-VL",
    "paddleocr_vl": "PaddleOCR-VL",
    "ernie4_5_vl": "ERNIE-4.5-VL",
    "smolvlm": "SmolVLM2",
}
WITHOUT_VIDEO = {"paddleocr_vl"}
# These are measured where --checkpoints has a folder of that name with the maker's configs.
FOLDERS = {
    "qwen3_5": "Qwen3.5",
    "qwen3_5_moe": "Qwen3.5 MoE",
    "gemma4": "Gemma 4 E2B",
    "gemma4_moe": "Gemma 4 26B-A4B",
    "gemma4_unified": "Gemma 4 12B",
    "gemma3": "Gemma 3",
    "glm4v": "GLM-4.1V",
    "glm4v_moe": "GLM-4.5V",
    "glm46v": "GLM-4.6V",
    "glm_ocr": "GLM-OCR",
    "mistral3": "Mistral 3",
    "pixtral": "Pixtral",
    "lighton_ocr": "LightOnOCR",
    "deepseek_ocr2": "DeepSeek-OCR-2",
    "internvl": "InternVL",
    "minicpmv4_6": "MiniCPM-V 4.6",
    "lfm2_vl": "LFM2-VL",
    "llava": "LLaVA-1.5",
    "llava_next": "LLaVA-NeXT",
    "llava_onevision": "LLaVA-OneVision",
    "llama4": "Llama 4",
    "idefics3_docling": "granite-docling",
}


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


def one_photo(family: str, checkpoint: str, rounds: int) -> tuple[float, float, float]:
    """transformers' seconds for a 1080p JPEG, and the gains of the swap and of our own processor."""
    request, own = Request(media.jpeg(1920, 1080)), load_mmproc(checkpoint, 1)
    theirs = Transformers(checkpoint, 1)
    swapped = copy.copy(theirs)
    swapped.processor = AutoProcessor.from_pretrained(checkpoint)
    routes = theirs.routes(request)
    calls = {"swap": lambda: swapped(request), "own": lambda: own(request.ours).to_transformers()}

    # The swap keeps the class that `AutoProcessor` picks. Our own processor follows the family's own class.
    reference = Transformers(checkpoint, 1, "LightOnOcrProcessor") if family == "lighton_ocr" else theirs
    for name, expected in [("swap", theirs), ("own", reference)]:
        require_equal(without_bfloat16(calls[name]()), without_bfloat16(expected(request)))
    times = time_in_turn(routes | calls, rounds, turn_seconds=0.05)
    baseline = min(times[route] for route in routes)
    return baseline, baseline / times["swap"], baseline / times["own"]


def without_bfloat16(tensors: Tensors) -> Tensors:
    """NumPy, which compares them, has no such type."""
    return {
        name: tensor.float() if tensor.is_floating_point() else tensor for name, tensor in tensors.items()
    }


def every_family(settings: Settings) -> None:
    root = settings.checkpoints
    families = NAMES | {name: title for name, title in FOLDERS.items() if root and (root / name).is_dir()}
    if absent := [name for name in FOLDERS if name not in families]:
        print(f"Every family: leaving out {', '.join(absent)}, which --checkpoints lacks", file=sys.stderr)
    with on_cores(1):
        results = {
            title: one_photo(name, settings.checkpoint(name), settings.rounds(7))
            for name, title in families.items()
        }
    rows = [[title, duration(seconds), *map(ratio, gains)] for title, (seconds, *gains) in results.items()]
    _, swap, own = map(statistics.geometric_mean, zip(*results.values(), strict=True))
    rows.append([f"**Geometric mean of {len(results)}**", "", f"**{ratio(swap)}**", f"**{ratio(own)}**"])
    header = ["Family", "transformers", "mmproc's `AutoProcessor`", "`MultiModalProcessor`"]
    print_table("Every family: a 1080p JPEG, one thread", header, rows)
    headline("The swap", ratio(swap))


def run(settings: Settings) -> None:
    videos = {"10 s of 720p": Request(media.video(10))}
    images = {
        "640×480 JPEG": Request(media.jpeg(640, 480)),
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
    every_family(settings)
