"""Windows, recurrent state and two-way images under load, and models that pages cannot serve."""

import random
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5

from mmproc import Engine, GenerationConfig
from mmproc.errors import ContextLengthError, OptionError
from mmproc.generation.device import runner
from mmproc.generation.device.attention import portable_kernel
from mmproc.generation.device.memory import MemoryLayout, PoolSizer
from mmproc.generation.device.startup_checks import AttentionPath
from mmproc.generation.engine_options import EngineOptions
from mmproc.generation.paged import PagedBackend
from mmproc.models import CannotPageError, ModelRegistry
from tests.generation.audit import audit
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
    reference_model,
    reference_output,
    reference_tokens,
    shared_engine,
)
from tests.support.checkpoints import tiny_checkpoint
from tests.support.families import QUIRKS

GREEDY = GenerationConfig(max_new_tokens=12, do_sample=False)
RECURRENT, TWO_WAY, SHARED_KV = "qwen3_5", "gemma4_moe", "gemma4"


def stills(name):
    conversations = [
        chat("Say something."),
        chat(image(), "What is this?"),
        chat(image(), "And what colour is it, if you look at it for long enough?"),
        chat("Look:", image(1, 90, 200), "Well?"),
    ]
    return [processor(name)(messages, mm_processor_kwargs=QUIRKS[name].light) for messages in conversations]


def changed_model(name, **changes):
    """The tiny checkpoint's weights under a decoder config with these changes."""
    config = AutoConfig.from_pretrained(tiny_checkpoint(name))
    for key, value in changes.items():
        setattr(config.get_text_config(), key, value)
    return AutoModelForImageTextToText.from_pretrained(tiny_checkpoint(name), config=config)


def stock_tokens(model, inputs, count):
    output = model.generate(**inputs.to_transformers(), max_new_tokens=count, do_sample=False)
    return output[0, len(inputs) :].tolist()


def why_not_paged(model):
    with pytest.raises(CannotPageError) as refusal:
        PagedBackend(ModelRegistry.get(QWEN)(model), processor(QWEN), EngineOptions(), 512)
    return str(refusal.value)


def fill_with_nan(engine):
    """So that a read of what no sequence wrote shows. A state's last slots are for zeros and for padding."""
    memory = engine._backend.runner.memory
    with torch.inference_mode():
        for tensor in [
            *memory.kv.values(),
            *(s[:-2] for layer in memory.states.values() for s in layer.values()),
        ]:
            tensor.fill_(torch.nan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "step_tokens"), [(RECURRENT, 19), (RECURRENT, 500), (TWO_WAY, 19), (SHARED_KV, 50)]
)
def test_churn_loses_no_state_and_changes_no_answer(name, step_tokens):
    rng, inputs = random.Random(step_tokens), stills(name)
    configs = [
        GREEDY.update(max_new_tokens=40),
        GREEDY.update(num_beams=3),
        GenerationConfig(max_new_tokens=20, do_sample=True, seed=1, num_return_sequences=3),
    ]
    engine = new_engine(name, kv_cache_tokens=max(map(len, inputs)) + 112, max_step_tokens=step_tokens)
    fill_with_nan(engine)
    asked, results, aborted = {}, {}, set()
    for _ in range(120):
        if rng.random() < 0.2:
            request = rng.choice(inputs), rng.choice(configs)
            asked[engine.add_request(*request)] = request
        if rng.random() < 0.07 and (unfinished := [each for each in asked if each not in results]):
            aborted.add(victim := rng.choice(unfinished))
            engine.abort(victim)
        results |= {output.request_id: output.result for output in engine.step() if output.result}
        audit(engine._backend.scheduler)
    results |= finish(engine)
    assert all(store.pool.available == store.pool.num_pages for store in engine._backend.scheduler.stores)
    assert results.keys() == asked.keys() - aborted
    assert (
        aborted and engine.info.preemptions and any(result.usage.cached_tokens for result in results.values())
    )

    alone = new_engine(name, prefix_cache=False, max_num_seqs=1)
    distinct = list(
        {(id(prompt), id(config)): (prompt, config) for prompt, config in asked.values()}.values()
    )
    answers = all_tokens(alone.generate(*zip(*distinct, strict=True)))
    expected = {
        (id(prompt), id(config)): tokens for (prompt, config), tokens in zip(distinct, answers, strict=True)
    }
    assert all_tokens(results.values()) == [expected[tuple(map(id, asked[each]))] for each in results]


@pytest.mark.parametrize("name", [RECURRENT, TWO_WAY, "lfm2_vl"])
def test_beams_give_transformers_tokens_and_scores(name):
    options, inputs = {"max_new_tokens": 8, "num_beams": 3, "do_sample": False}, stills(name)[1]
    result = answer(shared_engine(name), inputs, **options)
    expected = reference_output(tiny_checkpoint(name), inputs, output_scores=True, **options)
    assert result.token_ids == expected.sequences[0, len(inputs) :].tolist()
    assert result.score == pytest.approx(expected.sequences_scores.item(), abs=1e-3)


@pytest.mark.parametrize(("name", "least_short_of_end"), [(RECURRENT, 15), (TWO_WAY, 0)])
def test_questions_that_arrive_together_compute_their_image_once(name, least_short_of_end):
    inputs = [processor(name)(chat(image(0, 300, 300), f"{n} " * 20)) for n in range(3)]
    engine = new_engine(name)
    names = [engine.add_request(each, GREEDY) for each in inputs]
    results = finish(engine)
    image_end = sum(inputs[0].items[0].spans[-1])
    assert all(results[each].usage.cached_tokens >= image_end - least_short_of_end for each in names[1:])
    expected = [
        reference_tokens(tiny_checkpoint(name), each, max_new_tokens=12, do_sample=False) for each in inputs
    ]
    assert [results[each].token_ids for each in names] == expected


def test_sequences_that_decode_pass_a_recurrent_layer_as_one_batch():
    engine, shapes = new_engine(RECURRENT), []
    for inputs in stills(RECURRENT):
        engine.add_request(inputs, GREEDY.update(ignore_eos=True))
    engine.step()
    mixer = engine._backend.adapter.layer_specs[0].mixer
    mixer.out_proj.register_forward_pre_hook(lambda _, arguments: shapes.append(arguments[0].shape[:2]))
    engine.step()
    assert shapes == [(4, 1)]


def test_recurrent_layers_call_the_functions_for_which_flash_linear_attention_stands_in(monkeypatch):
    engine, kernels = shared_engine(RECURRENT), {}
    for kind in ("chunk", "recurrent"):
        name = f"torch_{kind}_gated_delta_rule"
        kernels[kind] = Mock(wraps=getattr(modeling_qwen3_5, name))
        monkeypatch.setattr(modeling_qwen3_5, name, kernels[kind])
    answer(engine, chat("Which kernels run?"), max_new_tokens=2, ignore_eos=True)
    assert kernels["chunk"].called and kernels["recurrent"].called


def test_a_windowed_layers_memory_does_not_grow_with_the_context():
    small, large = (new_engine(TWO_WAY, kv_cache_tokens=tokens, max_num_seqs=4) for tokens in (2**13, 2**16))
    sizes = [
        {shape.is_windowed: kv.nbytes for shape, kv in engine._backend.runner.memory.kv.items()}
        for engine in (small, large)
    ]
    assert sizes[1][True] == sizes[0][True] and sizes[1][False] > 7 * sizes[0][False]


def test_a_request_with_more_sequences_than_the_states_allow_is_refused():
    with pytest.raises(ContextLengthError, match="max_num_seqs"):
        new_engine(RECURRENT, max_num_seqs=4).add_request(chat("Hello"), GenerationConfig(num_beams=17))


@pytest.mark.parametrize("name", [QWEN, RECURRENT, TWO_WAY])
@pytest.mark.parametrize("budget", [2**20, 2**23, 2**30])
def test_the_pools_stay_within_their_share_of_memory(name, budget):
    with torch.inference_mode():
        layout = MemoryLayout(shared_engine(name)._backend.adapter)
    capacity = PoolSizer(layout, 16, 32, 2048, budget).at_most(2**15)
    used = capacity.num_states * layout.bytes_per_state + 16 * (
        capacity.num_pages * layout.bytes_per_token(False)
        + capacity.num_window_pages * layout.bytes_per_token(True)
    )
    assert used <= budget and (capacity.num_pages == 2**11 or used > 0.9 * budget)


def test_a_fast_kernel_gets_only_the_layers_that_it_can_serve(monkeypatch):
    batches = []

    def causal_only(query, keys, values, batch, scale):
        batches.append((batch.window, batch.reach, keys.shape[2:]))
        return portable_kernel(query, keys, values, batch, scale)

    fast = AttentionPath("fast", causal_only, 16, shapes=frozenset({(2, 16)}))
    monkeypatch.setattr(runner, "install_fast_paths", lambda *_: (fast, []))
    for name in (TWO_WAY, "gemma3"):
        engine, inputs = new_engine(name), stills(name)[1]
        expected = reference_tokens(tiny_checkpoint(name), inputs, max_new_tokens=4, do_sample=False)
        assert answer(engine, inputs, max_new_tokens=4, do_sample=False).token_ids == expected
        assert set(batches) == {(None, None, (2, 16))}
        batches.clear()


def test_a_window_that_only_the_config_names_is_served():
    model = changed_model("pixtral", sliding_window=8)
    inputs = stills("pixtral")[1]
    expected = stock_tokens(model, inputs, 12)
    assert expected != stock_tokens(reference_model(tiny_checkpoint("pixtral")), inputs, 12)
    assert (
        Engine(model, processor("pixtral"), max_step_tokens=7).generate([inputs], GREEDY)[0].token_ids
        == expected
    )


def test_dynamic_rope_runs_up_to_where_it_would_change():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model, name = changed_model("pixtral", rope_parameters=rope, max_position_embeddings=48), "pixtral"
    inputs = stills(name)[0]
    expected = stock_tokens(model, inputs, 48 - len(inputs))
    with Engine(model, processor(name)) as engine:
        assert answer(engine, inputs, do_sample=False).token_ids == expected
        assert engine.info.max_model_len == 48
    with pytest.raises(OptionError, match=r"max_model_len=49 .* RoPE"):
        Engine(model, processor(name), max_model_len=49)


@pytest.mark.parametrize(
    "keyword", [{"softcap": 30.0}, {"s_aux": torch.ones(2)}, {"is_causal": False}], ids=str
)
def test_an_attention_keyword_that_is_not_implemented_is_refused_and_the_model_is_left_alone(keyword):
    model, inputs = changed_model(QWEN), stills(QWEN)[0]
    expected = stock_tokens(model, inputs, 4)
    attention = model.get_decoder().layers[1].self_attn
    hook = attention.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | keyword), with_kwargs=True
    )
    assert next(iter(keyword)) in why_not_paged(model)
    hook.remove()
    assert stock_tokens(model, inputs, 4) == expected


def test_layers_that_pages_cannot_serve_are_refused(monkeypatch):
    model = changed_model(QWEN)
    with monkeypatch.context() as patch:
        patch.setattr(model.get_decoder().config, "layer_types", ["full_attention", "chunked_attention"])
        assert "chunked_attention" in why_not_paged(model)
    model.get_decoder().layers[1].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    assert "layer 1 does not call" in why_not_paged(model)


@pytest.mark.parametrize("name", [RECURRENT, SHARED_KV])
def test_the_last_engine_to_close_gives_the_model_back_as_it_was(name):
    model, inputs = changed_model(name), stills(name)[1]
    expected = stock_tokens(model, inputs, 12)
    model.get_decoder().train()

    def state():
        return [(type(module), module.training, sorted(vars(module))) for module in model.modules()]

    before = state()
    first, second = Engine(model, processor(name)), Engine(model, processor(name))
    first.close()
    assert second.generate([inputs], GREEDY)[0].token_ids == expected
    assert_idle(second)
    second.close()
    assert state() == before
    assert stock_tokens(model.eval(), inputs, 12) == expected


@pytest.mark.parametrize("name", [RECURRENT, SHARED_KV, "lfm2_vl"])
def test_bfloat16_is_as_near_to_float32_as_in_transformers(name):
    model, inputs = changed_model(name), stills(name)[1]

    def stock_logprobs():
        with torch.no_grad():
            return model(**inputs.with_tokens([20]).to_transformers()).logits[0, -2:].float().log_softmax(1)

    exact = stock_logprobs()
    model = AutoModelForImageTextToText.from_pretrained(tiny_checkpoint(name), dtype=torch.bfloat16)
    stock_error = (stock_logprobs() - exact).abs().mean().item()
    engine = Engine(model, processor(name), max_step_tokens=30)
    logprobs = answer(engine, inputs, max_new_tokens=2, forced_bos_token_id=20, logprobs=20).logprobs
    errors = [
        abs(top.logprob - exact[place, top.token_id]) for place in (0, 1) for top in logprobs[place].top
    ]
    assert sum(errors) / len(errors) < 2 * stock_error
