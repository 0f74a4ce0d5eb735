"""The guide's commands and the manual's example, as real processes, with a tiny model on one device."""

import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from tests.batch.helpers import read_output, text_of
from tests.vllm.support import NEEDS_VLLM, SMALL, wide_checkpoint

pytestmark = NEEDS_VLLM

ROOT = Path(__file__).parents[2]
GUIDE = (ROOT / "docs/guides/big-job.md").read_text()
OPTIONS = SMALL | {"dtype": "float32"}
MODULES = {"mmproc": "mmproc", "vllm": "vllm.entrypoints.cli.main"}
# As users have it, vLLM's engine is a process of its own.
ENVIRONMENT = {"PYTHONPATH": str(ROOT), "VLLM_ENABLE_V1_MULTIPROCESSING": "1", "no_proxy": "127.0.0.1"}


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def command(holding, port=0):
    """The guide's first command that holds these words."""
    text = next(block for block in blocks(GUIDE, "sh") if holding in block).replace("\\\n", "")
    text = text.replace("8000", str(port)).replace(
        "Qwen/Qwen2.5-VL-72B-Instruct", str(wide_checkpoint("qwen2_5_vl"))
    )
    text = text.replace('{"tensor_parallel_size": 4}', json.dumps(OPTIONS)).replace(
        "--tensor-parallel-size 4", ""
    )
    program, *arguments = shlex.split(text)
    return [sys.executable, "-m", MODULES[program], *arguments]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("guide")
    (path / "samples").symlink_to(ROOT / "samples")
    return path


def run(arguments, folder, **variables):
    result = subprocess.run(
        arguments, cwd=folder, env=os.environ | ENVIRONMENT | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


def captions(path):
    return {name: text_of(record) for name, record in read_output(path).items()}


@pytest.fixture(scope="module")
def local_job(folder):
    run(command("--dry-run"), folder)
    return run(command("captions.jsonl"), folder)


def test_the_job_ends_as_the_guide_says(folder, local_job):
    (summary,) = blocks(GUIDE, "text")
    assert local_job.stdout.startswith(summary.strip()) and "resized pictures" not in local_job.stderr
    assert len(set(captions(folder / "captions.jsonl").values())) == 5


def test_ray_gives_the_same_captions(folder, local_job):
    pytest.importorskip("ray")
    run(command("--ray"), folder)
    assert captions(folder / "on-ray.jsonl") == captions(folder / "captions.jsonl")


@contextmanager
def vllm_serve(folder, key):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    flags = ["--api-key", key]
    for name, value in OPTIONS.items():
        flag = "--" + name.replace("_", "-")
        flags += [flag] if value is True else [flag, json.dumps(value).strip('"')]
    server = psutil.Popen([*command("vllm serve", port), *flags], cwd=folder, env=os.environ | ENVIRONMENT)
    try:
        while not is_up(port):
            assert server.poll() is None
            time.sleep(0.5)
        yield port
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in (*server.children(recursive=True), server):
                process.kill()
        server.wait()


def is_up(port):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    return False


def test_vllm_serve_gives_the_same_captions(folder, local_job):
    with vllm_serve(folder, key="sk-for-the-tests") as port:
        result = run(command("--base-url", port), folder, OPENAI_API_KEY="sk-for-the-tests")
    assert "warning" not in result.stderr
    served = captions(folder / "served.jsonl")
    for name, caption in captions(folder / "captions.jsonl").items():
        # vLLM leaves out the last tokens if they end in half a character, as a random model's often do.
        assert caption.startswith(served[name]) and len(served[name]) > len(caption) / 2


def test_the_example_runs(folder):
    (code,) = blocks((ROOT / "docs/big-models.md").read_text(), "py")
    code = code.replace("Qwen/Qwen2.5-VL-3B-Instruct", str(wide_checkpoint("qwen2_5_vl")))
    (folder / "example.py").write_text(code.replace("LLM(model)", f"LLM(model, **{OPTIONS})"))
    assert run([sys.executable, "example.py"], folder, VLLM_LOGGING_LEVEL="ERROR").stdout.strip()
