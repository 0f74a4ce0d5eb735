"""The GPU's paths: their logic on the CPU, and the real thing where there is a GPU."""

import math
import os
import subprocess
import sys
import warnings
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import torch

from mmproc import GenerationConfig
from mmproc.generation.device import accelerate
from mmproc.generation.device.attention import portable_kernel
from mmproc.generation.device.graphs import DecodeGraphs
from tests.generation.support import (
    QWEN,
    all_tokens,
    answer,
    assert_idle,
    chat,
    image,
    new_engine,
    prompts,
    reference_tokens,
    shared_engine,
)
from tests.support.checkpoints import NAMES

gpu = pytest.mark.gpu


def mixed_configs(count):
    kinds = [
        {"repetition_penalty": 1.3, "logprobs": 2},
        {"do_sample": True, "seed": 1, "top_p": 0.9, "frequency_penalty": 0.5},
        {"num_beams": 3, "no_repeat_ngram_size": 2},
        {"do_sample": True, "seed": 2, "top_k": 9, "num_return_sequences": 2, "forced_eos_token_id": 3},
        {"response_format": {"type": "json_object"}},
    ]
    return [GenerationConfig(max_new_tokens=6 + 5 * i, **kinds[i % len(kinds)]) for i in range(count)]


@pytest.mark.parametrize("name", ["qwen3_vl_moe", "ernie4_5_vl", "smolvlm"])
def test_padded_static_buffers_give_the_same_tokens(name):
    engine, sizes = new_engine(name, max_num_seqs=12), set()
    runner = engine._backend.runner
    with torch.inference_mode():
        runner.memory.plain_kv.fill_(torch.nan)  # nothing that was not written may be read
    runner.graphs = DecodeGraphs(runner.adapter, runner.memory.plain_kv, portable_kernel, 12, 256)
    fill = runner.graphs._fill
    runner.graphs._fill = lambda *args: (size := fill(*args), sizes.add((len(args[1]), size)))[0]
    inputs, configs = prompts(name), mixed_configs(6)
    expected = shared_engine(name).generate(inputs, configs)
    assert all_tokens(engine.generate(inputs, configs)) == all_tokens(expected)
    assert any(count < size for count, size in sizes) and {size for _, size in sizes} <= {1, 2, 4, 8, 12}


def test_a_kernel_that_is_wrong_or_broken_is_passed_over_with_a_warning(monkeypatch):
    wrong = accelerate.AttentionPath(
        "wrong", lambda q, k, v, step, scale: portable_kernel(q, k, v, step, 1), 16
    )
    broken = accelerate.AttentionPath("broken", lambda *_: 1 / 0, 16)
    right = accelerate.AttentionPath("right", portable_kernel, 256)
    for candidates, expected in (((wrong, broken), accelerate.PORTABLE), ((wrong, broken, right), right)):
        monkeypatch.setattr(accelerate, "CANDIDATES", candidates)
        with pytest.warns(RuntimeWarning) as caught:
            assert accelerate.choose_attention(shared_engine()._backend.adapter) is expected
        assert ["differs" in str(each.message) for each in caught] == [True, False]


def gated_widths(model):
    """The hidden width of each gated MLP that is made of linear layers."""
    projections = [getattr(module, "up_proj", None) for module in model.modules()]
    return [len(layer.weight) for layer in projections if isinstance(layer, torch.nn.Linear)]


def test_the_inputs_that_check_a_capture_tell_places_apart():
    runner = new_engine(max_num_seqs=2)._backend.runner
    graphs, outputs = DecodeGraphs(runner.adapter, runner.memory.plain_kv, portable_kernel, 2, 4), []
    with torch.inference_mode():
        for place in (1, 0, 1):
            graphs._fill_for_test(2, place)
            outputs.append(graphs._forward(2))
    assert torch.equal(outputs[0], outputs[2]) and not torch.allclose(outputs[0], outputs[1])


@pytest.mark.parametrize(
    ("name", "has_gated_mlps"), [(QWEN, True), ("qwen3_vl_moe", False), ("ernie4_5_vl", True)]
)
def test_swapped_layers_give_the_same_tokens(name, has_gated_mlps, monkeypatch):
    monkeypatch.setattr(accelerate, "_ALIGNMENT", 7)
    engine, configs = new_engine(name), mixed_configs(6)
    adapter = engine._backend.adapter
    widths = gated_widths(adapter.model)
    assert accelerate.swap_layers(adapter, "fused_norms", ExitStack())
    assert isinstance(adapter.decoder.norm, torch.nn.RMSNorm)
    assert accelerate.swap_layers(adapter, "aligned_mlps", ExitStack()) == has_gated_mlps
    assert gated_widths(adapter.model) == [7 * math.ceil(width / 7) for width in widths]
    expected = shared_engine(name).generate(prompts(name), configs)
    assert all_tokens(engine.generate(prompts(name), configs)) == all_tokens(expected)


def test_a_norm_that_computes_something_else_is_kept(monkeypatch):
    adapter = new_engine()._backend.adapter
    norm = adapter.decoder.norm
    monkeypatch.setattr(norm, "forward", lambda values: values)
    with pytest.warns(RuntimeWarning, match="fused_norms"):
        assert not accelerate.swap_layers(adapter, "fused_norms", ExitStack())
    assert adapter.decoder.norm is norm


@pytest.mark.slow
def test_the_triton_kernel_in_tritons_interpreter():
    pytest.importorskip("triton")
    code = """
import torch, types
from mmproc.generation.device import accelerate
from mmproc.generation.device import triton_attention
triton_attention._MAX_SPLITS = 4
shape = dict(num_heads=6, num_kv_heads=2, head_dim=24, device="cpu", dtype=torch.float32)
accelerate.check_attention(types.SimpleNamespace(**shape), accelerate.CANDIDATES[0])
"""
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)


@gpu
@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "dtype"),
    [
        (16, 2, 128, torch.bfloat16),
        (28, 4, 128, torch.float16),
        (9, 3, 64, torch.bfloat16),
        (32, 1, 80, torch.float32),
    ],
)
def test_the_triton_kernel_in_real_models_shapes(heads, kv_heads, size, dtype):
    shape = SimpleNamespace(num_heads=heads, num_kv_heads=kv_heads, head_dim=size, dtype=dtype, device="cuda")
    accelerate.check_attention(shape, accelerate.CANDIDATES[0])


@gpu
@pytest.mark.parametrize("name", NAMES)
def test_float32_on_the_gpu_gives_the_cpus_and_transformers_tokens(checkpoint, name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    inputs = prompts(name)
    engine = new_engine(name, "cuda", "float32", kv_cache_tokens=1024, max_step_tokens=100, max_num_seqs=12)
    assert "triton_attention" in engine.info.accelerations
    configs = mixed_configs(len(inputs))
    expected = shared_engine(name).generate(inputs, configs)
    assert all_tokens(engine.generate(inputs, configs)) == all_tokens(expected)
    stock = reference_tokens(checkpoint(name), inputs[3], device="cuda", max_new_tokens=8)
    assert answer(engine, inputs[3], max_new_tokens=8).token_ids == stock
    assert_idle(engine)


@gpu
@pytest.mark.parametrize("name", NAMES)
def test_bfloat16_is_as_near_to_float32_with_the_fast_paths_as_without(name):
    def error(engine):
        total = 0
        for inputs in prompts(name):
            for token_id in range(20, 24):  # forced, so that every engine decodes the same token
                options = {"max_new_tokens": 2, "forced_bos_token_id": token_id, "forced_eos_token_id": 9}
                ours, exact = (
                    answer(e, inputs, logprobs=0, **options) for e in (engine, shared_engine(name))
                )
                total += sum(
                    abs(a.logprob - b.logprob) for a, b in zip(ours.logprobs, exact.logprobs, strict=True)
                )
        return total

    fast = new_engine(name, None, kv_cache_tokens=4096, max_num_seqs=4)
    assert (fast.info.device, fast.info.dtype) == ("cuda:0", "bfloat16")
    assert {"triton_attention", "cuda_graphs", "fused_norms"} <= set(fast.info.accelerations)
    assert ("packed_vision" in fast.info.accelerations) == fast._backend.adapter.packed_vision
    assert error(fast) < 2 * error(new_engine(name, "cuda", kv_cache_tokens=4096, accelerate=False))


@gpu
def test_a_decode_step_waits_for_the_device_once():
    engine = new_engine(QWEN, "cuda", kv_cache_tokens=4096, max_num_seqs=12)
    for inputs, config in zip(prompts(QWEN), mixed_configs(5), strict=False):
        engine.add_request(inputs, config)
    engine.step()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            for _ in range(3):
                engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(each.message) for each in caught) == 3


@gpu
def test_running_out_of_gpu_memory_is_survived():
    engine = new_engine(QWEN, "cuda", "float32", kv_cache_tokens=16384, max_num_seqs=64)
    inputs = [engine.processor(chat(image(seed, 300, 300), "?")) for seed in range(48)]
    config = GenerationConfig(max_new_tokens=4)
    engine.generate(prompts(QWEN), config)  # lets the libraries take their workspaces
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + (24 << 20)) / total)
    try:
        results = engine.generate(inputs, config)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert len(all_tokens(results)) == 48 and engine.info.preemptions > 0
    assert_idle(engine)
