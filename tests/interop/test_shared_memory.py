"""A worker uses a batch's memory again, but never while any process can still see the batch."""

import os
import sys

import pytest
import torch
from torch.utils.data import DataLoader

from mmproc.interop import shared_memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares this way")
MILLION = 1 << 20


def numbered(number):
    """A tensor full of its number, in one of three sizes, and the inode that holds it if it is shared."""
    tensor, array = shared_memory.empty((1 + number % 3, MILLION), torch.uint8)
    array[:] = number
    inode = os.fstat(tensor.untyped_storage()._get_shared_fd()).st_ino if tensor.is_shared() else None
    return tensor, inode


def loader(count, collate=numbered):
    return DataLoader(range(count), batch_size=None, num_workers=1, collate_fn=collate)


def test_dropped_batches_are_used_again():
    inodes = set()
    for number, (tensor, inode) in enumerate(loader(60)):
        assert tensor.shape == (1 + number % 3, MILLION) and (tensor == number).all()
        inodes.add(inode)
    assert None not in inodes and len(inodes) < 15


def test_a_view_of_a_batch_keeps_its_values():
    """More are kept than the pool has blocks, so the last ones travel the ordinary way."""
    kept = [(tensor.numpy()[0, -5:], inode) for tensor, inode in loader(40)]
    assert [view.tolist() for view, _ in kept] == [[number] * 5 for number in range(40)]
    assert kept[0][1] is not None and kept[-1][1] is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64])
def test_any_tensor_can_be_made_ready(dtype):
    original = torch.arange(MILLION).view(1024, 1024).to(dtype).T
    assert shared_memory.ready_to_send(original) is original

    def collate(_):
        ready = shared_memory.ready_to_send(original)
        return ready, ready.is_shared()

    ((received, was_shared),) = loader(1, collate)
    assert was_shared and received.dtype == dtype and torch.equal(received, original)


def test_outside_a_worker_memory_is_used_again_once_nothing_views_it():
    shape = (3, 501, 503)
    first = shared_memory.empty(shape, torch.float32)[0].fill_(1)
    address, corner = first.data_ptr(), first[0, :2].numpy()
    del first
    second = shared_memory.empty(shape, torch.float32)[0].fill_(2)
    assert (corner == 1).all()
    del corner
    third = shared_memory.empty(shape, torch.float32)[0].fill_(3)
    assert third.data_ptr() == address and (second == 2).all()
