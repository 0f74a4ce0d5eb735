"""The GPU's paths. Most tests run twice: on the pretend GPU, and, marked `gpu`, on a real one."""

import math
import warnings
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace

import peft
import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from benchmarks import gpu_check
from benchmarks.harness import Settings
from mmproc import Engine, GenerationConfig
from mmproc.generation.decoding.drafts import Drafter, Guess
from mmproc.generation.device import accelerate, gpu_layers
from mmproc.generation.device.attention import portable_kernel
from mmproc.generation.device.recurrent import LayerState
from mmproc.generation.device.startup_checks import PORTABLE, AttentionPath, check_attention
from mmproc.models import AttentionLayer, ModelRegistry
from mmproc.registry import family_name
from tests.generation.audit import audit
from tests.generation.pretend_gpu import UPLOAD, pretend_gpu
from tests.generation.support import (
    QWEN,
    all_tokens,
    answer,
    assert_idle,
    chat,
    finish,
    image,
    new_engine,
    processor,
    prompts,
    shared_engine,
)
from tests.support.checkpoints import ALL_NAMES, tiny_checkpoint
from tests.support.families import QUIRKS

pytestmark = pytest.mark.filterwarnings("error:.*failed its start-up check")

RECURRENT, WINDOWED, EXPERTS = "qwen3_5", "gemma4", "qwen3_vl_moe"
SMALL = {"kv_cache_tokens": 2048, "max_num_seqs": 4}
LONG = GenerationConfig(max_new_tokens=20, do_sample=False, ignore_eos=True, logprobs=0)
REPEATS = LONG.update(logit_bias={300: 100, 301: 100})  # of two tokens, so drafts are often right


@contextmanager
def real_gpu():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # or float32 is not what a CPU computes
        yield


on_cuda = pytest.mark.parametrize(
    "cuda",
    [pytest.param(pretend_gpu, id="pretend"), pytest.param(real_gpu, id="cuda", marks=pytest.mark.gpu)],
)


@cache
def questions(name):
    conversations = [chat("Say something."), chat(image(), "What is this?"), chat("Go on, and on.")]
    return [processor(name)(messages, mm_processor_kwargs=QUIRKS[name].light) for messages in conversations]


def tiny_model(name, dtype=torch.float32, **changes):
    config = AutoConfig.from_pretrained(tiny_checkpoint(name))
    if not changes:
        return AutoModelForImageTextToText.from_pretrained(tiny_checkpoint(name), dtype=dtype)
    for section, values in changes.items():
        getattr(config, section).update(values)
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_config(config, dtype=dtype)


def assert_alike(results, expected):
    assert all_tokens(results) == all_tokens(expected)
    for ours, theirs in zip(results, expected, strict=True):
        logprobs = [[each.logprob for each in result.logprobs or ()] for result in (ours, theirs)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=5e-3)


def waits_in_a_step(engine):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            engine.step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [str(each.message) for each in caught if "called a synchronizing" in str(each.message)]


def serve(engine, name):
    """Beams and samples; answers that pass a page and a window; and two that repeat, and so are drafted."""
    text, picture, other = questions(name)
    beams = GenerationConfig(max_new_tokens=4, num_beams=2, do_sample=False, no_repeat_ngram_size=2)
    samples = GenerationConfig(max_new_tokens=3, do_sample=True, seed=2, top_k=9, num_return_sequences=2)
    return [
        *engine.generate([picture, other], [beams, samples]),
        *engine.generate([text, picture, other], [LONG, LONG, LONG.update(max_new_tokens=7)]),
        *engine.generate([text], REPEATS.update(max_new_tokens=12)),
        *engine.generate([text], LONG.update(max_new_tokens=12, logit_bias={300: 100})),  # no draft is wrong
    ]


@cache
def served_on_the_cpu(name):
    if family_name(processor(name).checkpoint) not in ModelRegistry:
        pytest.skip("the paged back end does not run this family")
    with new_engine(name, drafts=False, accelerate=False, **SMALL) as engine:
        return serve(engine, name)


def check_family(name, device, gpu):
    """Returns the engine's fast paths, and the waits in each of six decode steps."""
    expected = served_on_the_cpu(name)
    with gpu, new_engine(name, device, "float32", **SMALL) as engine:
        assert_alike(serve(engine, name), expected)
        assert engine.info.accepted_tokens or not engine.info.drafts
        audit(engine._backend.scheduler)
        assert_idle(engine)
        text, _, other = questions(name)
        engine.add_request(text, REPEATS)
        # Long enough to outlast the steps even if all its drafts are right.
        engine.add_request(other, LONG.update(max_new_tokens=200, repetition_penalty=1.3))
        engine.step()
        return set(engine.info.accelerations), [waits_in_a_step(engine) for _ in range(6)]


def families(quick):
    return [pytest.param(name, marks=[] if name in quick else pytest.mark.slow) for name in ALL_NAMES]


@on_cuda
@pytest.mark.parametrize("name", families(quick=[WINDOWED]))
def test_cuda_gives_the_cpus_tokens_from_graphs_and_waits_once_a_step(name, cuda):
    paths, waits = check_family(name, "cuda", cuda())
    assert {"triton_attention", "cuda_graphs", "overlapped_steps", "fused_norms"} <= paths
    assert [len(causes) for causes in waits] == [1] * 6


@pytest.mark.parametrize("name", families(quick=[]))
def test_mps_gives_the_cpus_tokens_and_is_read_once_a_step(name):
    _, waits = check_family(name, "mps", pretend_gpu("mps"))
    assert [sum(UPLOAD not in cause for cause in causes) for causes in waits] == [1] * 6


@on_cuda
@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN, RECURRENT, WINDOWED, EXPERTS, "gemma3"])
def test_half_precision_is_as_near_to_float32_with_the_fast_paths_as_without(name, cuda):
    def logprobs(engine):
        """Of forced tokens, so that every engine decodes the same ones."""
        options = {"max_new_tokens": 2, "forced_eos_token_id": 9, "logprobs": 0}
        configs = [GenerationConfig(forced_bos_token_id=token_id, **options) for token_id in range(20, 36)]
        results = engine.generate(questions(name)[:2] * 8, configs)
        return torch.tensor([each.logprob for result in results for each in result.logprobs])

    exact = logprobs(shared_engine(name))
    with cuda():
        with new_engine(name, "cuda", **SMALL) as engine:
            assert {"triton_attention", "cuda_graphs"} <= set(engine.info.accelerations)
            is_packed = engine._backend.adapter.packed_vision and engine.info.dtype == "bfloat16"
            assert ("packed_vision" in engine.info.accelerations) == is_packed
            fast = logprobs(engine)
        with new_engine(name, "cuda", accelerate=False, **SMALL) as engine:
            plain = logprobs(engine)
    assert (fast - exact).abs().mean() < 2 * (plain - exact).abs().mean()


@pytest.mark.parametrize(
    ("capability", "is_batched"), [((7, 5), True), ((8, 0), True), ((9, 0), False), ((12, 0), True)], ids=str
)
@pytest.mark.slow
def test_experts_replay_from_graphs_on_every_card(capability, is_batched):
    with pretend_gpu(capability=capability) as gpu, new_engine(EXPERTS, "cuda", **SMALL) as engine:
        assert ("batched_experts" in engine.info.accelerations) == is_batched
        before = gpu.replays
        answer(engine, questions(EXPERTS)[0], max_new_tokens=3, ignore_eos=True)
        assert gpu.replays == before + 2


@pytest.mark.parametrize("tokens", [1, 2, 9], ids=["one copied", "two copied", "all run"])
def test_batched_experts_are_transformers(tokens):
    model = tiny_model(EXPERTS, text_config={"num_experts": 16, "num_local_experts": 16})
    experts = model.get_decoder().layers[0].mlp.experts
    assert len(experts.down_proj) == 16
    weights, chosen = torch.rand(tokens, 16).topk(2)
    routed = torch.randn(tokens, experts.down_proj.shape[1]), chosen, weights
    with torch.inference_mode():
        torch.testing.assert_close(gpu_layers._run_experts(experts, 9, *routed), experts(*routed))


@on_cuda
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "seed": 3, "top_k": 3, "frequency_penalty": 0.7, "repetition_penalty": 1.2},
        {"do_sample": True, "seed": 4, "no_repeat_ngram_size": 2, "forced_eos_token_id": 9},
        {"response_format": {"type": "json_object"}, "ignore_eos": False},
    ],
    ids=["penalties", "bans", "format"],
)
def test_a_step_with_drafts_waits_once_and_keeps_every_rule(options, cuda, monkeypatch):
    text, config = questions(QWEN)[0], LONG.update(**options)
    expected = shared_engine().generate([text], config)

    def guess(drafter, most, least_chance):
        """The CPU's own tokens, with every fifth wrong."""
        tokens = list(enumerate(expected[0].token_ids))[len(drafter._sequence.token_ids) : -1]
        return [Guess(token_id if index % 5 else 7, 0.9) for index, token_id in tokens[:most]]

    monkeypatch.setattr(Drafter, "guess", guess)
    with cuda(), new_engine(QWEN, "cuda", "float32", **SMALL) as engine:
        assert_alike(engine.generate([text], config), expected)
        assert 0 < engine.info.accepted_tokens < engine.info.drafted_tokens
        engine.add_request(text, config)
        engine.step()
        accepted = engine.info.accepted_tokens
        assert len(waits_in_a_step(engine)) == 1 and engine.info.accepted_tokens == accepted + 3


# ---- Steps that are launched ahead ----


@on_cuda
@pytest.mark.parametrize("name", [RECURRENT, pytest.param(WINDOWED, marks=pytest.mark.slow)])
def test_requests_stop_leave_and_arrive_while_a_step_is_ahead(name, cuda):
    text, picture, other = questions(name)
    (whole,) = shared_engine(name).generate([text], LONG)
    work = {
        "stops": (text, LONG.update(ignore_eos=False, eos_token_id=whole.token_ids[3])),
        "stays": (picture, LONG),
        "arrives": (text, LONG),
    }
    expected = shared_engine(name).generate(*map(list, zip(*work.values(), strict=True)))
    with cuda(), new_engine(name, "cuda", "float32", drafts=False, **SMALL) as engine:
        ids = [engine.add_request(*work[key]) for key in ("stops", "stays")]
        leaves, results, steps_ahead = engine.add_request(other, LONG), {}, 0
        for index in range(9):
            results |= {output.request_id: output.result for output in engine.step() if output.result}
            steps_ahead += engine._backend._ahead is not None
            audit(engine._backend.scheduler)
            if index == 2:
                engine.abort(leaves)
            if index == 5:
                ids.append(engine.add_request(*work["arrives"]))
        results |= finish(engine)
        assert_alike([results[each] for each in ids], expected)
        assert steps_ahead >= 5
        assert_idle(engine)


def test_pages_that_were_filled_ahead_are_reused():
    text = questions(QWEN)[0]
    (first,) = shared_engine().generate([text], LONG.update(max_new_tokens=40))
    longer = text.with_tokens(first.token_ids)
    with pretend_gpu(), new_engine(QWEN, "cuda", "float32", drafts=False, **SMALL) as engine:
        engine.generate([text], LONG.update(max_new_tokens=40))
        results = engine.generate([longer], LONG)
    assert results[0].usage.cached_tokens > len(longer) - 17
    assert_alike(results, shared_engine().generate([longer], LONG))


@pytest.mark.slow
def test_a_full_pool_or_a_failed_step_loses_no_step_ahead(monkeypatch):
    text, _, other = questions(QWEN)
    config = LONG.update(max_new_tokens=40)
    expected = shared_engine().generate([text, other], config)
    options = {"kv_cache_tokens": len(text) + len(other) + 48, "max_num_seqs": 2, "drafts": False}
    with pretend_gpu(), new_engine(QWEN, "cuda", "float32", **options) as engine:
        assert_alike(engine.generate([text, other], config), expected)
        assert engine.info.preemptions
        adapter, calls = engine._backend.adapter, iter(range(1000))
        logits = adapter.logits
        monkeypatch.setattr(adapter, "logits", lambda hidden: logits(hidden) if next(calls) != 5 else 1 / 0)
        assert_alike(engine.generate([text, other], config), expected)
        audit(engine._backend.scheduler)
        assert_idle(engine)


# ---- A model that the caller holds ----


@on_cuda
def test_set_adapter_reaches_decode_steps(cuda):
    torch.manual_seed(0)
    lora = {"r": 4, "lora_alpha": 64, "target_modules": ["q_proj", "v_proj"], "init_lora_weights": False}
    model = peft.get_peft_model(tiny_model(QWEN), peft.LoraConfig(**lora), "first")
    model.add_adapter("second", peft.LoraConfig(**lora))
    text, config = questions(QWEN)[:1], LONG.update(max_new_tokens=5)
    with cuda():
        model.to("cuda")
        with Engine(model, processor(QWEN), kv_cache_tokens=256, max_num_seqs=1) as engine:
            first = engine.generate(text, config)
            model.set_adapter("second")
            second = engine.generate(text, config)
            assert "cuda_graphs" in engine.info.accelerations
        with Engine(model, processor(QWEN), accelerate=False, **SMALL) as engine:
            assert_alike(second, engine.generate(text, config))
    assert all_tokens(first) != all_tokens(second)


def test_a_state_dict_fits_while_the_engine_is_open():
    model = tiny_model(QWEN, vision_config={"intermediate_size": 20})  # a width that could be padded
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    with pretend_gpu(), Engine(model.to("cuda"), processor(QWEN), **SMALL):
        assert {name: tensor.shape for name, tensor in model.state_dict().items()} == shapes


@pytest.mark.parametrize("name", [QWEN, "internvl"])
def test_two_engines_give_a_shared_model_back_as_it_came(name):
    def state(model):
        modules = [
            (type(each), "forward" in vars(each), vars(each).get("rope_type")) for each in model.modules()
        ]
        return modules, model.config.vision_config._attn_implementation

    model = tiny_model(name, torch.bfloat16)
    before = state(model)
    with pretend_gpu():
        model.to("cuda")
        engines = [Engine(model, processor(name), kv_cache_tokens=256, max_num_seqs=1) for _ in range(2)]
        assert state(model) != before
        for engine in engines:
            engine.close()
    assert state(model) == before


# ---- The start-up checks ----


def test_a_kernel_that_is_wrong_or_broken_is_passed_over_with_a_warning(monkeypatch):
    wrong = AttentionPath("wrong", lambda q, k, v, step, scale: portable_kernel(q, k, v, step, 1), 16)
    broken = AttentionPath("broken", lambda *_: 1 / 0, 16)
    right = AttentionPath("right", portable_kernel, 256)
    for candidates, expected in (((wrong, broken), PORTABLE), ((wrong, broken, right), right)):
        monkeypatch.setattr(accelerate, "CANDIDATES", candidates)
        with pytest.warns(RuntimeWarning) as caught:
            assert accelerate.choose_attention(shared_engine()._backend.adapter).name == expected.name
        assert ["differs" in str(each.message) for each in caught] == [True, False]


@pytest.mark.slow
def test_a_kernel_that_fails_at_one_head_size_serves_the_other_layers(monkeypatch):
    sizes = set()

    def only_small_heads(query, *rest):
        assert query.shape[2] == 16, "out of shared memory"
        sizes.add(query.shape[2])
        return portable_kernel(query, *rest)

    text = questions(WINDOWED)[:1]
    expected = shared_engine(WINDOWED).generate(text, LONG)
    with pretend_gpu(), monkeypatch.context() as patch:
        patch.setattr(accelerate, "CANDIDATES", (AttentionPath("small", only_small_heads, 16),))
        with pytest.warns(RuntimeWarning, match="heads of size 32"):
            engine = new_engine(WINDOWED, "cuda", "float32", **SMALL)
        sizes.clear()
        assert_alike(engine.generate(text, LONG), expected)
    assert sizes == {16} and "cuda_graphs" not in engine.info.accelerations


def test_a_graph_that_leaves_out_a_write_is_dropped(monkeypatch):
    mix = LayerState.mix

    def forgetful(self, *arguments):
        if torch.cuda.is_current_stream_capturing():
            self = self._replace(slots={name: slots.clone() for name, slots in self.slots.items()})
        return mix(self, *arguments)

    monkeypatch.setattr(LayerState, "mix", forgetful)
    with pretend_gpu(), pytest.warns(RuntimeWarning, match="CUDA graph capture.*differs"):
        assert "cuda_graphs" not in new_engine(RECURRENT, "cuda", "float32", **SMALL).info.accelerations


def test_a_norm_that_computes_something_else_is_kept(monkeypatch):
    adapter = new_engine(accelerate=False)._backend.adapter
    monkeypatch.setattr(type(adapter.decoder.norm), "forward", lambda self, rows: rows * self.weight)
    assert not gpu_layers.fuse_norms(adapter, ExitStack())


def test_mlps_are_padded_to_the_alignment_and_give_the_same_tokens(monkeypatch):
    def widths():
        return [len(each.up_proj.weight) for each in adapter.model.modules() if hasattr(each, "up_proj")]

    monkeypatch.setattr(gpu_layers, "_ALIGNMENT", 7)
    engine = new_engine(accelerate=False)
    adapter = engine._backend.adapter
    before = widths()
    assert gpu_layers.align_mlps(adapter, ExitStack())
    assert widths() == [7 * math.ceil(width / 7) for width in before]
    assert_alike(engine.generate(questions(QWEN), LONG), shared_engine().generate(questions(QWEN), LONG))


def test_the_pretend_gpu_keeps_a_gpus_rules():
    with pretend_gpu():
        values, graph = torch.arange(3.0, device="cuda"), torch.cuda.CUDAGraph()
        with pytest.raises(RuntimeError, match="same device"):
            values + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            values.numpy()
        for waits in (values.tolist, lambda: values[values > 0], lambda: torch.ones(3).to("cuda")):
            with pytest.raises(RuntimeError, match="synchronizing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
                waits()
        with torch.cuda.graph(graph):
            doubled = values * 2
        values += 1
        graph.replay()
        assert doubled.tolist() == [2, 4, 6]
    with pretend_gpu("mps"), pytest.raises(TypeError, match="float64"):
        torch.ones(1, device="mps").double()


# ---- `make gpu-check` ----


@pytest.mark.slow
def test_the_gpu_check_prints_its_table(monkeypatch, capsys):
    pytest.importorskip("skimage")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pretend_gpu():
        gpu_check.run(Settings(quick=True))
    rows = [line for line in capsys.readouterr().out.splitlines() if "new tokens" in line]
    assert [row.count("tokens/s") for row in rows] == [2] * 6
    assert all("cuda_graphs" in row and "%" in row for row in rows[::2])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "billions", "gigabytes"),
    [("Qwen2.5-VL-3B", 3.75, 6.2), ("Qwen3.5-4B", 4.5, 8.4), ("Gemma 4 E2B", 4.8, 4.6)],
)
def test_the_gpu_checks_models_have_their_real_sizes(name, billions, gigabytes):
    with torch.device("meta"):
        model = gpu_check.random_model(gpu_check.MODELS[name], torch.bfloat16)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.05)
    assert gpu_check.bytes_for_a_token(model) / 1e9 == pytest.approx(gigabytes, abs=0.1)


# ---- What only a real GPU can show ----


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "layer", "dtype"),
    [
        (9, AttentionLayer(3, 64), None),
        (16, AttentionLayer(2, 128), None),
        (28, AttentionLayer(4, 128), torch.float16),
        (16, AttentionLayer(4, 256), None),
        (8, AttentionLayer(1, 256, window=512), None),
        (8, AttentionLayer(1, 512), None),
        (32, AttentionLayer(1, 80), torch.float32),
    ],
    ids=str,
)
def test_the_triton_kernel_in_real_models_shapes(heads, layer, dtype):
    dtype = dtype or (torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16)
    adapter = SimpleNamespace(num_heads=heads, dtype=dtype, device="cuda")
    check_attention(adapter, accelerate.CANDIDATES[0], layer)


@pytest.mark.gpu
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
