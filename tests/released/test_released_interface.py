"""Programs and plug-ins written for the release still run. The interface may grow, but not change."""

import inspect
from pkgutil import resolve_name

import pytest

from mmproc import Engine, GenerationConfig
from tests.released import plugin, scenes, surface

RELEASED = scenes.stored("surface.json")


@pytest.mark.parametrize("module", RELEASED["exports"])
def test_names_are_still_exported(module):
    found = resolve_name(module)
    for name in RELEASED["exports"][module]:
        assert hasattr(found, name)
        assert name in getattr(found, "__all__", dir(found))


@pytest.mark.parametrize("name", RELEASED["bases"])
def test_classes_keep_their_bases(name):
    for base in RELEASED["bases"][name]:
        assert issubclass(resolve_name(name), resolve_name(base))


@pytest.mark.parametrize("name", RELEASED["members"])
def test_classes_keep_their_members(name):
    assert set(RELEASED["members"][name]) <= surface.members(resolve_name(name))


@pytest.mark.parametrize("name", RELEASED["calls"])
def test_calls_keep_their_parameters(name):
    call, now = RELEASED["calls"][name], surface.parameters(resolve_name(name))
    positional = [each.name for each in now if each.kind is each.POSITIONAL_OR_KEYWORD]

    assert call["positions"].items() <= {each: index for index, each in enumerate(positional)}.items()
    inspect.Signature(now).bind(*[None] * call["required"], **dict.fromkeys(call["keywords"]))


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags(command):
    assert set(RELEASED["flags"][command]) <= surface.flags(command)


def test_the_engine_keeps_its_options_and_its_results_their_fields(root):
    engine = Engine.from_pretrained(
        root / "checkpoints" / scenes.MODEL,
        device="cpu",
        max_num_seqs=2,
        max_step_tokens=64,
        kv_cache_tokens=256,
        max_model_len=128,
        prefix_cache=False,
        vision_cache_bytes=2**20,
        accelerate=False,
        reasoning_parser=None,
        tool_parser=None,
    )
    config = GenerationConfig(max_new_tokens=1, logprobs=1)
    engine.add_request(engine.processor(scenes.chat()), config, request_id="a")
    outputs = []
    while engine.num_unfinished:
        outputs += engine.step()
    result = outputs[-1].result

    answer = {"text", "token_ids", "finish_reason", "content", "reasoning", "tool_calls", "logprobs", "score"}
    assert {"request_id", "text", "result"} <= set(dir(outputs[-1]))
    assert {*answer, "outputs", "usage", "error"} <= set(dir(result))
    assert answer <= set(dir(result.outputs[0]))
    assert {"prompt_tokens", "completion_tokens", "total_tokens", "cached_tokens"} <= set(dir(result.usage))
    assert len(result.logprobs[0].top) == 1
    assert not engine.info.accelerations


@pytest.mark.usefixtures("fixed_decoder_versions")
def test_a_plug_in_gives_the_same_results(root):
    assert plugin.results(root) == scenes.stored("plugin_results.json")
