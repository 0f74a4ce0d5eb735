"""An engine on the caller's model answers from the weights as they are now."""

import copy

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText

from mmproc import Engine, GenerationConfig
from tests.generation.support import QWEN, answer, chat, image, processor

QUESTION = chat(image(), "What is this, when you look at it closely?")


def optimiser_step(model, fused=False):
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=fused).step()


def fused_optimiser_step(model):
    optimiser_step(model, fused=True)


def load_state_dict(model, assign=False):
    model.load_state_dict({name: 1.5 * value for name, value in model.state_dict().items()}, assign=assign)


def assign_state_dict(model):
    load_state_dict(model, assign=True)


def write_through_data(model):
    model.model.visual.merger.mlp[2].weight.data.neg_()


def replace_a_parameter(model):
    norm = model.get_decoder().layers[0].input_layernorm
    norm.weight = torch.nn.Parameter(-norm.weight.detach())


def replace_the_head(model):
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, model.lm_head.out_features, bias=False)


def add_an_adapter_and_train(model):
    lora = peft.LoraConfig(target_modules=["v_proj", "lm_head"], lora_dropout=0.5, init_lora_weights=False)
    peft.inject_adapter_in_model(lora, model).train()


IN_PLACE = [optimiser_step, fused_optimiser_step, load_state_dict, assign_state_dict, write_through_data]
REPLACING = [replace_a_parameter, replace_the_head, add_an_adapter_and_train]


def logprobs(engine):
    return [token.logprob for token in answer(engine, QUESTION, max_new_tokens=3, logprobs=0).logprobs]


@pytest.fixture
def model(checkpoint):
    torch.manual_seed(0)
    return AutoModelForImageTextToText.from_pretrained(checkpoint(QWEN), dtype=torch.float32)


@pytest.mark.parametrize(
    ("change", "quantization"),
    [*((change, None) for change in IN_PLACE + REPLACING), *((change, "int8") for change in IN_PLACE)],
)
def test_a_change_gives_the_answer_of_a_new_engine(model, change, quantization):
    with Engine(model, processor(QWEN), quantization=quantization) as engine:
        before = logprobs(engine)
        change(model)
        after = logprobs(engine)
        assert answer(engine, QUESTION, max_new_tokens=1).usage.cached_tokens > 0
    with Engine(copy.deepcopy(model), processor(QWEN), quantization=quantization) as fresh:
        assert after == pytest.approx(logprobs(fresh), abs=1e-4)
    assert after != pytest.approx(before, abs=1e-3)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_attn_implementation("sdpa"),
        lambda model: model.resize_token_embeddings(2048, mean_resizing=False),
        lambda model: model.bfloat16(),
    ],
)
def test_a_change_that_the_engine_cannot_follow_is_refused(model, change):
    with Engine(model, processor(QWEN)) as engine:
        change(model)
        (result,) = engine.generate([QUESTION], GenerationConfig(max_new_tokens=2))
    assert "make another" in str(result.error)
