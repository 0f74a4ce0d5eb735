"""Builds the C extensions. Everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

KERNEL = "mmproc/kernel/native"
CPU = "mmproc/generation/device/cpu/native"
# Python's own -fwrapv would keep the portable loops from being vectorised.
UNIX_FLAGS = ["-std=c11", "-O3", "-fno-wrapv", "-fvisibility=hidden"]
# Fused multiply-adds would round the filter weights differently from one CPU to the next.
EXACT = ["-ffp-contract=off"]
FUSED = ["-ffp-contract=fast", "-fno-math-errno", "-D_POSIX_C_SOURCE=200809L"]
WINDOWS = sys.platform == "win32"


def extension(name: str, sources: list[str], headers: list[str], flags: list[str] = EXACT) -> Extension:
    return Extension(
        name,
        sources=sources,
        depends=headers,
        define_macros=[("Py_LIMITED_API", "0x030B0000")],  # one build loads on Python 3.11 and later
        py_limited_api=True,
        extra_compile_args=["/std:c11", "/utf-8"] if WINDOWS else UNIX_FLAGS + flags,
        libraries=[] if WINDOWS else ["m"],
    )


extensions = [
    extension("mmproc.kernel._kernel", sorted(glob(f"{KERNEL}/*.c")), glob(f"{KERNEL}/*.h")),
    extension("mmproc.media.native._pixels", ["mmproc/media/native/_pixels.c"], []),
]
if not WINDOWS:  # these are written in GCC's and Clang's vector extensions
    engine = extension(
        "mmproc.generation.device.cpu._cpu", sorted(glob(f"{CPU}/*.c")), glob(f"{CPU}/*.h"), FUSED
    )
    engine.optional = True  # without it, the engine runs on torch's kernels
    spectrogram = extension(
        "mmproc.kernel._spectrogram", ["mmproc/kernel/spectrogram.c"], [], [*EXACT, "-fno-math-errno"]
    )
    spectrogram.optional = True  # without it, NumPy does the work
    extensions += [engine, spectrogram]

setup(
    ext_modules=extensions,
    include_package_data=False,  # keeps the C sources out of the wheel
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
