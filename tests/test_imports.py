"""Imports point one way, and preprocessing stays light."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.checkpoints import ALL_NAMES
from tests.support.media import SAMPLES

ROOT = Path(__file__).parents[1]
PREPROCESS = """
import sys
from mmproc import MultiModalProcessor

media, *folders = sys.argv[1:]
for folder in folders:
    processor = MultiModalProcessor.from_pretrained(folder)
    parts = [{"type": "image", "image": f"{media}/cat.jpg"}]
    if "video" in processor.get_mm_max_tokens_per_item(100):
        parts.append({"type": "video", "video": f"{media}/clip.mp4"})
    messages = [{"role": "user", "content": parts}]
    processor(messages).to_transformers(return_tensors="np")
    processor.plan(messages)
assert "mmproc.fastdeploy" not in sys.modules
for folder in folders:
    MultiModalProcessor.from_pretrained(folder).process_request_dict({"prompt": "Hi"})
print(*sys.modules)
"""


def modules_after(script, *arguments):
    run = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    return set(run.stdout.split())


def test_preprocessing_imports_neither_torch_nor_transformers(checkpoint):
    modules = modules_after(PREPROCESS, SAMPLES, *map(checkpoint, ALL_NAMES))
    assert "mmproc.families.ernie.tokens" in modules
    assert not modules & {"torch", "transformers"}


def test_the_command_line_starts_without_heavy_packages():
    modules = modules_after("import sys, mmproc.cli.app; print(*sys.modules)")
    assert "mmproc.cli.batch" in modules
    assert not modules & {"torch", "transformers", "numpy", "av", "ray", "zmq"}


@pytest.mark.slow
def test_imports_point_one_way():
    command = [Path(sys.executable).with_name("lint-imports"), "--no-cache"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
