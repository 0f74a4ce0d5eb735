"""Run the benchmarks and print their tables as Markdown. Needs Linux and the `bench` extra."""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import UPDATE_DOCS, Settings, print_table

# Each part is a module here with a function `run(settings)`.
PREPROCESSING = [
    "images",
    "video",
    "startup",
    "threads",
    "overhead",
    "families",
    "fast_decode",
    "audio",
    "kernel",
]
GENERATION = [
    "generation",
    "convert",
    "engines",
    "engine_agreement",
    "drafts",
    "hybrid",
    "readouts",
    "gpu_check",
    "server",
]
PARTS = [*PREPROCESSING, "loader", "scaling", "cache", "batch", "fetch", *GENERATION]
PACKAGES = ["transformers", "torch", "torchvision", "torchcodec", "qwen-vl-utils", "pillow", "av"]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parts = f"any of {', '.join(PARTS)}; 'preprocessing' means the first {len(PREPROCESSING)} (default: all)"
    parser.add_argument("parts", nargs="*", metavar="PART", help=parts)
    parser.add_argument(
        "--checkpoints",
        type=Path,
        default=os.environ.get("MMPROC_TEST_CHECKPOINTS") or None,
        help="a folder of checkpoints named by family, such as qwen2_5_vl, to use in place of the hub's "
        "(default: $MMPROC_TEST_CHECKPOINTS)",
    )
    parser.add_argument("--update-docs", action="store_true", help="put the figures in docs/ and the README")
    parser.add_argument("--quick", action="store_true", help="one round each, to see that everything runs")
    parser.add_argument("--in-process", action="store_true", help="run in this process, for a profiler")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*PARTS, "preprocessing"}:
        parser.error(f"unknown part {unknown.pop()!r}: choose {parts}")
    if arguments.checkpoints and not arguments.checkpoints.is_dir():
        parser.error(f"{arguments.checkpoints} is not a folder")
    groups = [PREPROCESSING if name == "preprocessing" else [name] for name in arguments.parts or PARTS]
    arguments.parts = [name for group in groups for name in group]
    return arguments


def print_machine() -> None:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    cpu = next((line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine())
    packages = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    row = [f"{cpu}, {len(os.sched_getaffinity(0))} cores", platform.python_version(), packages]
    print_table("Machine", ["CPU", "Python", "Packages"], [row])


def main() -> None:
    arguments = parse_arguments()
    settings = Settings(arguments.checkpoints, arguments.quick)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if arguments.update_docs:
        os.environ[UPDATE_DOCS] = "1"
    if arguments.in_process:
        for name in arguments.parts:
            importlib.import_module(f"benchmarks.{name}").run(settings)
        return
    print_machine()
    # A process for each part, so that none inherits another's heap or thread pools.
    command = [sys.executable, "-m", "benchmarks", "--in-process", *["--quick"] * settings.quick]
    command += [f"--checkpoints={settings.checkpoints}"] if settings.checkpoints else []
    if failed := [name for name in arguments.parts if subprocess.run([*command, name]).returncode]:
        sys.exit(f"these parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
