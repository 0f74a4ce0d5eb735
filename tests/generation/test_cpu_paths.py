"""The CPU's fast paths on whole models. test_every_decoder.py compares their answers with transformers'."""

import copy
import sys

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText

from mmproc import Engine
from mmproc.errors import OptionError
from mmproc.generation.device import accelerate, devices
from mmproc.generation.device.cpu import products
from mmproc.generation.device.cpu.kernels import Kernels
from tests.generation.support import QWEN, answer, chat, image, new_engine, processor
from tests.support.checkpoints import tiny_checkpoint

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the kernels are not built on Windows")
SMALL = {"kv_cache_tokens": 2048, "max_num_seqs": 4, "prefix_cache": False, "vision_cache_bytes": 0}


def load(name=QWEN, dtype=torch.float32):
    return AutoModelForImageTextToText.from_pretrained(tiny_checkpoint(name), dtype=dtype)


def prompt(name=QWEN):
    return processor(name)(chat(image(0, 250, 250), "What is this?"))


def logprobs(engine, name=QWEN):
    """Of forced tokens, so that all engines decode the same ones: one from prefill and one from decode."""
    options = {"max_new_tokens": 2, "forced_bos_token_id": 20, "forced_eos_token_id": 9, "logprobs": 0}
    return [token.logprob for token in answer(engine, prompt(name), **options).logprobs]


def stock_logprobs(model, name=QWEN):
    with torch.no_grad():
        logits = model(**prompt(name).with_tokens([20]).to_transformers(), use_cache=False).logits[0, -2:]
    return pytest.approx(logits.float().log_softmax(1)[[0, 1], [20, 9]].tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("smolvlm", {"fused_layers", "fused_decoder"}),
        ("glm4v", {"fused_layers", "fused_decoder"}),
        ("gemma3", {"fused_layers"}),
        ("ernie4_5_vl", {"fused_layers"}),
        ("qwen3_5", set()),
    ],
)
def test_each_kind_of_decoder_gets_the_paths_that_can_serve_it(name, fused, monkeypatch):
    engine, calls, run = new_engine(name, **SMALL), [], Kernels.decoder_layers
    paths = set(engine.info.accelerations)
    assert paths & {"fused_layers", "fused_decoder"} == fused
    assert {"fast_products", "fused_norms", "in_place_attention"} <= paths
    assert ("fast_patches" in paths) == (name != "ernie4_5_vl")  # whose tower starts with a linear layer
    monkeypatch.setattr(Kernels, "decoder_layers", lambda *given: calls.append(len(given[1])) or run(*given))
    answer(engine, processor(name)(chat("?")), min_new_tokens=2, max_new_tokens=2)
    layers = engine._backend.adapter.num_layers if "fused_decoder" in fused else 1
    assert set(calls) == ({layers} if fused else set())


@pytest.mark.parametrize("cpu", [{"cpu_name": "Intel Xeon"}, {"cpu_name": "AMD EPYC", "avx512_bf16": True}])
@pytest.mark.parametrize("quantization", [None, "int8"])
# bfloat16 rounds these logits to sixteenths, and each engine may be two off.
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 4 / 16)])
def test_the_fast_paths_give_what_the_portable_ones_give(cpu, dtype, tolerance, quantization, monkeypatch):
    monkeypatch.setattr(devices, "_cpu_features", lambda: cpu)
    monkeypatch.setattr(products, "_SLAB_WEIGHTS", 1000)
    fast, portable = (
        new_engine(QWEN, "cpu", dtype, quantization=quantization, accelerate=accelerate, **SMALL)
        for accelerate in (True, False)
    )
    assert "fused_decoder" in fast.info.accelerations and not portable.info.accelerations
    assert logprobs(fast) == pytest.approx(logprobs(portable), abs=tolerance)


@pytest.mark.parametrize("part", ["self_attn.q_proj", "self_attn.k_proj", "mlp", "input_layernorm"])
def test_a_layer_that_computes_something_else_is_not_fused(part):
    model = load()
    model.get_decoder().layers[1].get_submodule(part).register_forward_hook(lambda _, __, output: output * 2)
    expected = stock_logprobs(model)
    engine = Engine(model, processor(QWEN), **SMALL)
    assert ["forward" in vars(layer) for layer in model.get_decoder().layers[:2]] == [True, False]
    assert logprobs(engine) == expected


def test_a_hook_that_is_added_later_is_not_skipped():
    model, reference = load(), load()
    engine = Engine(model, processor(QWEN), **SMALL)
    for each in (model, reference):
        each.get_decoder().layers[1].mlp.down_proj.register_forward_hook(lambda _, __, output: output * 2)
    assert logprobs(engine) == stock_logprobs(reference)


def test_weights_that_are_replaced_later_are_used():
    model, reference = load(), load()
    engine = Engine(model, processor(QWEN), **SMALL)
    reference.get_decoder().layers[1].mlp.down_proj.weight.data *= 2
    model.load_state_dict(reference.state_dict(), assign=True)
    assert logprobs(engine) == stock_logprobs(reference)


def test_a_wrong_kernel_is_passed_over_with_a_warning(monkeypatch):
    linear = Kernels.linear
    monkeypatch.setattr(Kernels, "linear", lambda *given: linear(*given) * 2)
    with pytest.warns(RuntimeWarning, match="fast_products failed"):
        engine = new_engine(**SMALL)
    assert "fast_products" not in engine.info.accelerations
    assert logprobs(engine) == stock_logprobs(load())


def test_without_the_extension_the_engine_runs_on_torch(monkeypatch):
    monkeypatch.setattr(accelerate, "available_kernels", tuple)
    engine = new_engine(**SMALL)
    assert engine.info.accelerations == () and logprobs(engine) == stock_logprobs(load())


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_closing_gives_the_model_back_as_it_was(quantization):
    def state():
        modules = [(name, id(each), type(each), set(vars(each))) for name, each in model.named_modules()]
        weights = [(name, each.data_ptr()) for name, each in model.state_dict().items()]
        return modules, weights, model.config.vision_config._attn_implementation

    model = load("smolvlm")
    expected, before = stock_logprobs(model, "smolvlm"), state()
    with Engine(model, processor("smolvlm"), quantization=quantization, **SMALL) as engine:
        assert (logprobs(engine, "smolvlm") == expected) == (quantization is None)
    assert state() == before
    assert stock_logprobs(model, "smolvlm").expected == expected


def test_int8_is_refused_on_a_model_that_another_engine_uses():
    model = load()
    for first, second in [(None, "int8"), ("int8", None)]:
        engine = Engine(model, processor(QWEN), quantization=first, **SMALL)
        with engine, pytest.raises(OptionError, match="cannot share"):
            Engine(model, processor(QWEN), quantization=second, **SMALL)


def test_a_copy_of_a_fast_layer_uses_its_own_weights():
    head = new_engine(**SMALL)._backend.adapter.model.lm_head
    twin = copy.deepcopy(head)
    with torch.inference_mode():
        twin.weight.zero_()
        assert not twin(torch.ones(head.in_features)).any()


@pytest.mark.parametrize("adds_adapters_first", [True, False])
def test_peft_adapters_may_be_added_switched_and_merged(adds_adapters_first):
    def with_adapters(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        wrapped = peft.get_peft_model(model, config, "first")
        wrapped.add_adapter("second", config)
        return wrapped.eval()

    model, reference = load(), with_adapters(load())
    if adds_adapters_first:
        ours = with_adapters(model)
        with pytest.raises(OptionError, match="PEFT"):
            Engine(model, processor(QWEN), quantization="int8", **SMALL)
    engine = Engine(model, processor(QWEN), **SMALL)
    if not adds_adapters_first:
        ours = with_adapters(model)
    seen = []
    for adapter in ("first", "second"):
        ours.set_adapter(adapter)
        reference.set_adapter(adapter)
        seen.append(logprobs(engine))
        assert seen[-1] == stock_logprobs(reference)
    assert seen[0] != pytest.approx(seen[1], abs=1e-3)
    ours.merge_and_unload(safe_merge=True)  # the old layers come back, with new weights
    assert logprobs(engine) == stock_logprobs(reference)
