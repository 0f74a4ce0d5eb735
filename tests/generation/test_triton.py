"""The Triton kernel with no GPU: compiled for real cards, and run in Triton's interpreter."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

pytestmark = pytest.mark.slow
triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402
from triton.compiler import ASTSource  # noqa: E402

from mmproc.generation.device import triton_attention  # noqa: E402

# The most shared memory that a program may take, by compute capability.
CARDS = {
    75: 65_536,  # T4, RTX 20
    80: 166_912,  # A100
    86: 101_376,  # A10, RTX 30
    89: 101_376,  # L4, L40, RTX 40
    90: 232_448,  # H100
    120: 101_376,  # RTX 50
}
# KV heads, the queries of each, and their size. Only the last bears on shared memory, and every family's
# published checkpoints have one of these four.
HEADS = {"SmolVLM2": (3, 3, 64), "Qwen2.5-VL": (2, 8, 128), "Qwen3.5": (4, 4, 256), "Gemma 4": (1, 8, 512)}
TYPE_NAMES = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16", torch.int32: "i32"}


class Compiler:
    """Stands in for a kernel: a launch compiles it, for the arguments that it is launched with."""

    def __init__(self, kernel, capability):
        self.kernel, self.target = kernel, GPUTarget("cuda", capability, 32)

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *arguments, **options):
        signature, constants, attributes = {}, {}, {}
        for parameter, value in zip(self.kernel.params, arguments, strict=True):
            is_pointer = isinstance(value, torch.Tensor)
            if parameter.is_constexpr:
                signature[parameter.name], constants[parameter.name] = "constexpr", value
            elif is_pointer:
                signature[parameter.name] = "*" + TYPE_NAMES[value.dtype]
            else:
                signature[parameter.name] = "i32" if isinstance(value, int) else "fp32"
            if is_pointer or parameter.name in ("token_stride", "head_stride"):  # as a real launch finds them
                attributes[parameter.num,] = [["tt.divisibility", 16]]
        source = ASTSource(self.kernel, signature, constants, attributes)
        self.shared_bytes = triton.compile(source, self.target, options).metadata.shared


def shared_bytes(monkeypatch, capability, dtype, heads, queries, page_size=16):
    """What the kernels need when `triton_kernel` launches them on this card."""
    kv_heads, group, size = heads
    query = torch.empty(queries, kv_heads * group, size, dtype=dtype)
    keys = query.new_empty(1, page_size, kv_heads, size)
    table = torch.zeros(1, 1, dtype=torch.int32)
    step = SimpleNamespace(starts=table, lengths=table, pages=table, max_queries=queries)
    card = triton_attention.Card(capability // 10, CARDS[capability])
    compilers = {
        name: Compiler(getattr(triton_attention, name), capability) for name in ("_attend", "_merge")
    }
    with monkeypatch.context() as patch:
        patch.setattr(triton_attention, "card_of", lambda _: card)
        for name, compiler in compilers.items():
            patch.setattr(triton_attention, name, compiler)
        triton_attention.triton_kernel(query, keys, keys, step, 1.0)
    return compilers["_attend"].shared_bytes


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("model", HEADS)
def test_the_kernel_compiles_within_a_cards_shared_memory(monkeypatch, model, capability):
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    for queries in (100, 1):
        assert shared_bytes(monkeypatch, capability, dtype, HEADS[model], queries) <= CARDS[capability]


def test_the_kernel_compiles_for_a_windows_pages_of_one_token(monkeypatch):
    assert shared_bytes(monkeypatch, 86, torch.bfloat16, (1, 8, 256), 1, page_size=1) <= CARDS[86]


def test_the_kernel_compiles_in_float32_at_the_largest_size(monkeypatch):
    assert shared_bytes(monkeypatch, 86, torch.float32, HEADS["Gemma 4"], 1) <= CARDS[86]


def test_the_kernel_in_tritons_interpreter():
    """With the smallest blocks that a card is given, and a window."""
    code = """
import torch, types
from mmproc.generation.device import accelerate, startup_checks, triton_attention
from mmproc.models import AttentionLayer
triton_attention._MAX_SPLITS = 4
adapter = types.SimpleNamespace(num_heads=6, device="cpu", dtype=torch.float32)
for shared_bytes, window in ((100_000, None), (8_000, 100)):
    triton_attention.card_of = lambda _: triton_attention.Card(8, shared_bytes)
    startup_checks.check_attention(adapter, accelerate.CANDIDATES[0], AttentionLayer(2, 24, window))
"""
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)
