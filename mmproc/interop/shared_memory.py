"""Memory for a batch's large tensors, used again once the batch is dropped.

torch sends a tensor by copying it into new shared memory. The operating system takes longer to hand out and
take back those pages than we take to decode and resize the picture. So on Linux a worker keeps a few blocks
and lends them out. torch sends a tensor that is already shared as a file descriptor, with no copy.
Any other process keeps its last two dropped blocks, to spare the page faults of new ones.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections import deque
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from mmproc.kernel.operations import empty_patches

_SMALLEST_BYTES = 1 << 20
_CLOSE_ON_EXEC = 1
_MOST_BLOCKS = 32  # while all of them are out, tensors get ordinary memory
_LARGEST_SPARE_BYTES = 128 << 20
_spares: deque[NDArray[np.uint8]] = deque(maxlen=2)  # a batch has pixels, and perhaps a mask or thumbnails


def empty(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[torch.Tensor, NDArray[Any]]:
    """An uninitialised tensor, and an array of the same memory to fill it through.

    The array is the faster to write, and is valid only while the tensor lives. It has bfloat16 as uint16.
    """
    size = math.prod(shape) * dtype.itemsize
    loan = _pool.lend(size) if _is_worth_sharing(size) else None
    if loan is None:
        memory = _private_memory(size)
        loan = torch.from_numpy(memory), memory
    tensor, memory = loan
    stored_type = torch.empty(0, dtype=torch.uint16 if dtype == torch.bfloat16 else dtype).numpy().dtype
    return tensor.view(dtype).view(shape), memory.view(stored_type).reshape(shape)


def ready_to_send(tensor: torch.Tensor) -> torch.Tensor:
    """In a worker, a copy of a large tensor that costs nothing more to send. Elsewhere, the tensor itself."""
    if not tensor.is_cpu or tensor.is_shared() or not _is_worth_sharing(tensor.nbytes):
        return tensor
    copy, array = empty(tuple(tensor.shape), tensor.dtype)
    torch.from_numpy(array).view(tensor.dtype).copy_(tensor)
    return copy


def _private_memory(size: int) -> NDArray[np.uint8]:
    """`size` bytes. Their block becomes a spare when this array goes, with its tensor's storage."""
    is_reused = _SMALLEST_BYTES <= size <= _LARGEST_SPARE_BYTES
    block = _take_spare(size) if is_reused else None
    if block is None:
        block = empty_patches((-(-size // 4),), "float32").view(np.uint8)
    memory = block[:size]
    if is_reused:
        weakref.finalize(memory, _spares.append, block)
    return memory


def _take_spare(size: int) -> NDArray[np.uint8] | None:
    """One that is at most a quarter too large. There is no lock, since a finalizer may run at any point."""
    for _ in range(len(_spares)):
        try:
            block = _spares.popleft()
        except IndexError:  # another thread took it
            break
        if size <= len(block) <= 1.25 * size:
            return block
        _spares.append(block)
    return None


def _is_worth_sharing(size: int) -> bool:
    if size < _SMALLEST_BYTES or sys.platform != "linux" or get_worker_info() is None:
        return False
    return bool(torch.multiprocessing.get_sharing_strategy() == "file_descriptor")


def _create_memory_file() -> int:
    """Its descriptor. Pythons built for old systems, such as conda's, have no `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"mmproc", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


class _Block:
    """A file in memory, which stays mapped here. Only the pages that have been written take up room."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._file = os.fdopen(_create_memory_file(), "r+b", buffering=0)
        self._file.truncate(capacity)
        self._memory = np.frombuffer(mmap.mmap(self._file.fileno(), capacity), np.uint8)

    def lend(self, size: int) -> tuple[torch.Tensor, NDArray[np.uint8]] | None:
        """The first `size` bytes, or None if any process still has a tensor of the last loan.

        Each loan opens the file anew and locks it. Every copy of that descriptor shares the lock, in whatever
        process, and Linux releases it when the last is closed and unmapped.
        """
        import fcntl  # Windows has none

        with open(f"/proc/self/fd/{self._file.fileno()}", "r+b", buffering=0) as loan:
            try:
                fcntl.flock(loan, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return None
            # torch maps a copy of the descriptor, as it does for a batch that it receives.
            storage = torch.UntypedStorage._new_shared_fd_cpu(loan.fileno(), size)  # type: ignore[attr-defined]
        return torch.empty(0, dtype=torch.uint8).set_(storage), self._memory[:size]

    def close(self) -> None:
        self._file.close()


class _Pool:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []  # from the smallest
        self._lock = threading.Lock()

    def lend(self, size: int) -> tuple[torch.Tensor, NDArray[np.uint8]] | None:
        """From the smallest free block that is large enough, or else a new one if there is room for it."""
        with self._lock:
            for block in self._blocks:
                if block.capacity >= size and (loan := block.lend(size)):
                    return loan
            self._drop_a_free_block()
            if len(self._blocks) == _MOST_BLOCKS:
                return None
            block = _Block(2 * size)  # so that a somewhat larger batch fits too
            self._blocks = sorted([*self._blocks, block], key=lambda block: block.capacity)
            return block.lend(size)

    def _drop_a_free_block(self) -> None:
        """So the pool never has more blocks than were once out together."""
        for block in self._blocks:
            if block.lend(1):
                self._blocks.remove(block)
                block.close()
                return


_pool = _Pool()  # only a worker fills it, and it goes with that process
