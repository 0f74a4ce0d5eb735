"""Builds the native kernel. Everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

SOURCES = "mmproc/image_processors/native"
# Fused multiply-adds would round the filter weights differently from one CPU to the next.
# Python's own -fwrapv would keep the portable loops from being vectorised.
UNIX_FLAGS = ["-std=c11", "-O3", "-ffp-contract=off", "-fno-wrapv", "-fvisibility=hidden"]
WINDOWS = sys.platform == "win32"

kernel = Extension(
    "mmproc.image_processors._kernel",
    sources=sorted(glob(f"{SOURCES}/*.c")),
    depends=[f"{SOURCES}/kernel.h"],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],  # one build loads on Python 3.11 and later
    py_limited_api=True,
    extra_compile_args=["/std:c11", "/utf-8"] if WINDOWS else UNIX_FLAGS,
    libraries=[] if WINDOWS else ["m"],
)
setup(ext_modules=[kernel], options={"bdist_wheel": {"py_limited_api": "cp311"}})
