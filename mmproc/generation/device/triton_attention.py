"""Paged variable-length attention in Triton, which comes with torch's CUDA builds. Takes any page size."""

# mypy: ignore-errors
# A kernel's annotations are Triton's constants, not types.

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

_MAX_SPLITS = 32
_PROGRAMS = 512  # enough to fill a large GPU
_BLOCKS = ((64, 64), (64, 32), (32, 32), (32, 16), (16, 16))  # rows and keys, the fastest first
_DECODE_BLOCKS = ((16, 64), (16, 32), (16, 16))
_MOST_ACCUMULATED = 64 * 256  # 128 floats for each of a program's threads, which have 255 registers


@triton.jit(do_not_specialize=["pages_stride", "splits"])
def _attend(
    query, keys, values, output, weights, starts, lengths, pages,
    token_stride, head_stride, pages_stride, scale, splits,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """One block of (token, head) rows of one sequence and KV head, over one share of the keys."""
    block, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    sequence, kv_head = tl.program_id(1), tl.program_id(2)
    first = tl.load(starts + sequence)
    count = tl.load(starts + sequence + 1) - first
    if block * ROWS < count * GROUP:
        rows = block * ROWS + tl.arange(0, ROWS)
        token, head = rows // GROUP, kv_head * GROUP + rows % GROUP
        step_row = (first + token).to(tl.int64)
        dims = tl.arange(0, WIDTH)[None, :]
        in_bounds = (token < count)[:, None] & (dims < SIZE)
        query_offsets = (step_row * token_stride + head * head_stride)[:, None] + dims
        query_block = tl.load(query + query_offsets, in_bounds, 0.0)

        before = tl.load(lengths + sequence) - count
        end = before + tl.minimum(count, (block * ROWS + ROWS - 1) // GROUP + 1)
        share = tl.cdiv(tl.cdiv(end, splits), KEYS) * KEYS
        row_max = tl.full((ROWS,), -1e30, tl.float32)
        row_sum = tl.zeros((ROWS,), tl.float32)
        accumulator = tl.zeros((ROWS, WIDTH), tl.float32)
        for start in range(split * share, tl.minimum(end, (split + 1) * share), KEYS):
            index = start + tl.arange(0, KEYS)
            page = tl.load(pages + sequence * pages_stride + index // PAGE, index < end, 0).to(tl.int64)
            offsets = (((page * PAGE + index % PAGE) * KV_HEADS + kv_head) * SIZE)[:, None] + dims
            written = (index < end)[:, None] & (dims < SIZE)
            key = tl.load(keys + offsets, written, 0.0)
            value = tl.load(values + offsets, written, 0.0)
            scores = tl.dot(query_block, tl.trans(key), input_precision="ieee") * scale
            scores = tl.where(index[None, :] <= (before + token)[:, None], scores, float("-inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            rescale, probs = tl.exp(row_max - new_max), tl.exp(scores - new_max[:, None])
            row_sum = row_sum * rescale + tl.sum(probs, 1)
            rescaled = accumulator * rescale[:, None]
            accumulator = rescaled + tl.dot(probs.to(value.dtype), value, input_precision="ieee")
            row_max = new_max

        row_sum = tl.maximum(row_sum, 1e-30)  # a share may have no keys
        target = (step_row * KV_HEADS * GROUP + head) * splits + split
        tl.store(output + target[:, None] * SIZE + dims, accumulator / row_sum[:, None], in_bounds)
        if SPLIT:
            tl.store(weights + target, row_max + tl.log(row_sum), token < count)


@triton.jit(do_not_specialize=["splits"])
def _merge(parts, weights, output, splits, SIZE: tl.constexpr, WIDTH: tl.constexpr, MAX_SPLITS: tl.constexpr):
    """Joins one (token, head) row's shares, weighted by their softmax denominators."""
    row, split, dims = tl.program_id(0), tl.arange(0, MAX_SPLITS), tl.arange(0, WIDTH)
    source = row * splits + split
    weight = tl.load(weights + source, split < splits, float("-inf"))
    weight = tl.exp(weight - tl.max(weight, 0))
    in_bounds = (split < splits)[:, None] & (dims < SIZE)[None, :]
    part = tl.load(parts + source[:, None] * SIZE + dims[None, :], in_bounds, 0.0)
    tl.store(output + row * SIZE + dims, tl.sum(part * weight[:, None], 0) / tl.sum(weight, 0), dims < SIZE)


class Card(NamedTuple):
    """What a GPU's blocks are chosen from."""

    major: int
    """Of its compute capability."""
    shared_bytes: int
    """The most shared memory that one program may take."""


@cache
def card_of(device):
    limit = triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]
    return Card(torch.cuda.get_device_capability(device)[0], limit)


def _shared_bytes(rows, keys, width, itemsize, card):
    """What Triton sets aside for `_attend`. tests/generation/test_triton.py holds this to its compiler."""
    if card.major < 8:  # no tensor cores are used: the queries, and the keys or the values, in float32
        return (rows + keys) * width * 4
    if card.major in (9, 10) and rows == 64 and itemsize == 2:  # the next keys and values load meanwhile
        return (rows + 4 * keys) * width * itemsize
    return ((rows + 2 * keys) * width + rows * keys) * itemsize + rows * 4  # with the scores and their sums


def choose_blocks(width, itemsize, decoding, card):
    """The most rows and keys that a program can work on at once."""
    for rows, keys in _DECODE_BLOCKS if decoding else _BLOCKS:
        fits_registers = rows * width <= _MOST_ACCUMULATED and keys * itemsize <= 128
        if fits_registers and _shared_bytes(rows, keys, width, itemsize, card) <= card.shared_bytes:
            return rows, keys
    raise ValueError(f"heads of size {width} do not fit in {card.shared_bytes} bytes of shared memory")


def triton_kernel(query, keys, values, step, scale):
    """A `Kernel`. Its launches depend on shapes alone, so a CUDA graph can replay them."""
    tokens, heads, size = query.shape
    _, page_size, kv_heads, _ = keys.shape
    group, sequences = heads // kv_heads, len(step.lengths)
    width = max(16, triton.next_power_of_2(size))
    if query.stride(2) != 1:
        query = query.contiguous()
    output = parts = weights = query.new_empty(query.shape)
    decoding = step.max_queries == 1
    rows, block_keys = choose_blocks(width, query.element_size(), decoding, card_of(query.device))
    splits = 1
    if decoding:  # few queries cannot fill the GPU, so several programs share each one's keys
        splits = min(_MAX_SPLITS, triton.cdiv(_PROGRAMS, sequences * kv_heads))
        parts = query.new_empty((tokens, heads, splits, size), dtype=torch.float32)
        weights = parts.new_empty((tokens, heads, splits))
    grid = (triton.cdiv(step.max_queries * group, rows) * splits, sequences, kv_heads)
    _attend[grid](
        query, keys, values, parts, weights, step.starts, step.lengths, step.pages,
        query.stride(0), query.stride(1), step.pages.stride(0), scale, splits,
        kv_heads, group, size, page_size, rows, block_keys, width, decoding,
        num_stages=2,
    )  # fmt: skip
    if decoding:
        max_splits, warps = (4, 1) if splits <= 4 else (_MAX_SPLITS, 4)
        _merge[(tokens * heads,)](parts, weights, output, splits, size, width, max_splits, num_warps=warps)
    return output
