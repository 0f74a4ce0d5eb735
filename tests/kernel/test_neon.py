"""The NEON path gives the portable path's bytes, under emulation. On ARM, the other tests run it directly."""

import shutil
import subprocess
from pathlib import Path

import pytest

HERE = Path(__file__).parent
NATIVE = HERE.parents[1] / "mmproc" / "kernel" / "native"
COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


@pytest.mark.slow
@pytest.mark.skipif(
    not all(map(shutil.which, [COMPILER, EMULATOR])), reason=f"needs {COMPILER} and {EMULATOR}"
)
def test_neon_equals_portable_under_qemu(tmp_path):
    sources = [
        HERE / "compare_paths.c",
        *(NATIVE / f"{name}.c" for name in ("axis", "neon", "portable", "resize")),
    ]
    flags = ["-std=c11", "-O3", "-ffp-contract=off", "-static", f"-I{NATIVE}"]
    subprocess.run([COMPILER, *flags, *sources, "-lm", "-o", tmp_path / "compare"], check=True)

    run = subprocess.run([EMULATOR, tmp_path / "compare"], capture_output=True, text=True)

    assert run.stdout == "300 cases agree\n", run.stderr
