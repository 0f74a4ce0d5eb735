"""From starting Python to the first image's inputs."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks import media
from benchmarks.harness import (
    Settings,
    duration,
    headline,
    megabytes,
    on_cores,
    print_table,
    ratio,
    require_equal,
)
from benchmarks.peers import Request

PROGRAMS = {
    "transformers": """
from transformers import AutoProcessor
ids = AutoProcessor.from_pretrained(checkpoint).apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)["input_ids"][0]
""",
    "mmproc": """
from mmproc import MultiModalProcessor
ids = MultiModalProcessor.from_pretrained(checkpoint, cache=False)(messages).input_ids
""",
}
BEFORE = "import json, os, sys, time; checkpoint, messages = json.loads(sys.argv[1])"
AFTER = """
now = time.time()
from benchmarks.harness import peak_memory
print(json.dumps([now, peak_memory(), ids.tolist()]), flush=True)
os._exit(0)
"""


def launch(peer: str, checkpoint: str, request: Request) -> tuple[float, int, list[int]]:
    """Seconds, peak memory and the ids."""
    program = BEFORE + PROGRAMS[peer] + AFTER
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}  # installed packages have their bytecode
    start = time.time()
    output = subprocess.check_output(
        [sys.executable, "-c", program, json.dumps([checkpoint, request.messages()])], env=environment
    )
    end, memory, ids = json.loads(output)
    return end - start, memory, ids


def run(settings: Settings) -> None:
    checkpoint, request = settings.checkpoint("qwen2_5_vl"), Request(media.jpeg(640, 480))
    if not Path(checkpoint).is_dir():  # keeps the network out of the measurement
        from huggingface_hub import snapshot_download

        checkpoint = snapshot_download(checkpoint, allow_patterns=["*.json", "*.txt", "*.jinja"])
    with on_cores(2):
        require_equal(*({"ids": launch(peer, checkpoint, request)[2]} for peer in PROGRAMS))
        runs = [
            {peer: launch(peer, checkpoint, request) for peer in PROGRAMS} for _ in range(settings.rounds(3))
        ]
    seconds, memory = ({peer: median(run[peer][i] for run in runs) for peer in PROGRAMS} for i in (0, 1))
    rows = [
        [
            peer,
            duration(seconds[peer]),
            ratio(seconds["transformers"] / seconds[peer]),
            megabytes(memory[peer]),
            f"{memory[peer] / memory['transformers']:.0%}",
        ]
        for peer in PROGRAMS
    ]
    print_table(
        "Start-up", ["New process to first image", "Time", "Speed", "Peak memory", "Of transformers'"], rows
    )
    share = memory["mmproc"] / memory["transformers"]
    headline("A new process", ratio(seconds["transformers"] / seconds["mmproc"]), f"{share:.0%}")
