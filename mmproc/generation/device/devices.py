"""Which device and type to run in, how much memory the device has to spare, and whether it has failed."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from mmproc import checks
from mmproc.errors import DeviceError, OptionError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_CGROUP_FILES = [
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
]


def pick_device(device: str | int | torch.device | None) -> torch.device:
    """The device, once it has been seen to work. None or "auto" is a GPU if there is one."""
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.zeros(1, device=device).add_(1).device  # torch accepts names of devices that it lacks
    except Exception as error:
        raise OptionError(f"device {device!r} cannot be used: {str(error).splitlines()[0]}") from None


def pick_dtype(dtype: str | torch.dtype | None, device: torch.device) -> torch.dtype:
    """The type to run in. "auto" is the fastest that the device does well, and so is None on a GPU."""
    if dtype is not None and dtype != "auto":
        name = checks.choice("dtype", str(dtype).removeprefix("torch."), ["auto", *_DTYPES])
        return _DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device)[0] >= 8 else torch.float16
    if dtype == "auto" and device.type == "cpu" and _cpu_has_bfloat16():
        return torch.bfloat16
    return torch.float32


def _cpu_has_bfloat16() -> bool:
    features = _cpu_features()
    if "bf16" in features:  # ARM, where torch uses these instructions only through oneDNN
        return bool(features["bf16"]) and torch.backends.mkldnn.is_available()
    return bool(features.get("avx512_bf16"))


def cpu_product_type(dtype: torch.dtype) -> torch.dtype:
    """The type in which this CPU multiplies large matrices of `dtype` fastest.

    Without AMX, Intel's bfloat16 instructions do half the work a cycle of its float32 ones. AMD's do twice.
    """
    if dtype != torch.bfloat16 or not _cpu_has_bfloat16():
        return torch.float32
    return torch.float32 if cpu_is_intel() and not cpu_has_amx() else dtype


def cpu_is_intel() -> bool:
    """Whether the CPU is known to be Intel's."""
    return bool(_cpu_features().get("cpu_name", "").startswith("Intel"))


def cpu_has_amx() -> bool:
    """Whether the CPU has Intel's matrix units for bfloat16."""
    return bool(_cpu_features().get("amx_bf16"))


def _cpu_features() -> Mapping[str, Any]:
    """Empty under a torch that is too old to tell."""
    return torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}


def free_memory(device: torch.device) -> int:
    """The bytes that the device has to spare. For the host, a container's limit counts."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    free = 8 << 30
    with suppress(AttributeError, OSError, ValueError):
        free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    with suppress(OSError, IndexError):
        free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) << 10
    for names in _CGROUP_FILES:
        with suppress(OSError, ValueError):  # no such limit, or "max"
            limit, used = (int(Path("/sys/fs/cgroup", name).read_text()) for name in names)
            free = min(free, max(limit - used, limit // 4))  # `used` counts file pages that can be dropped
    return free


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed. Outside CUDA's allocator, torch says so only in the message."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    message = str(error).lower()
    return any(words in message for words in ("out of memory", "can't allocate memory", "alloc_failed"))


# After one of these, CUDA fails every later call of the process.
_STICKY_ERRORS = (
    "illegal memory access",
    "illegal instruction",
    "misaligned address",
    "device-side assert",
    "launch failure",
    "launch timed out",
    "ecc error",
    "hardware stack error",
    "invalid program counter",
    "busy or unavailable",
)


def device_fault(error: Exception, device: torch.device) -> DeviceError | None:
    """The error to raise if a step's failure has left the device unusable."""
    if isinstance(error, DeviceError):
        return error
    message = str(error).strip()
    is_sticky = "cuda" in message.lower() and any(words in message.lower() for words in _STICKY_ERRORS)
    if not is_sticky and _still_computes(device):
        return None
    cause = message.partition("\n")[0]
    return DeviceError(f"{device} has failed, and only a new process can use it again: {cause}")


def _still_computes(device: torch.device) -> bool:
    try:
        torch.ones(1, device=device).sum().item()
    except RuntimeError as error:
        return is_out_of_memory(error)
    return True
