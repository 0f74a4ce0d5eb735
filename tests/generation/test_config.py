import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

from mmproc import GenerationConfig
from mmproc.errors import OptionError, OptionWarning
from mmproc.protocols.config import fields

pytestmark = pytest.mark.filterwarnings("error::mmproc.errors.OptionWarning")


@pytest.mark.parametrize(
    ("options", "strategy"),
    [
        ({}, "greedy_search"),
        ({"temperature": 0.7}, "greedy_search"),
        ({"do_sample": True}, "sampling"),
        ({"decode_strategy": "sampling"}, "sampling"),
        ({"do_sample": True, "temperature": 0}, "greedy_search"),
        ({"decode_strategy": "sampling", "top_k": 1}, "greedy_search"),
        ({"num_beams": 2}, "beam_search"),
    ],
)
def test_strategy(options, strategy):
    assert GenerationConfig(**options).decode_strategy == strategy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"max_tokens": 1}, "did you mean 'max_new_tokens'"),
        ({"self": 1}, "unknown generation option"),
        ({"max_new_tokens": 0}, "max_new_tokens cannot be 0"),
        ({"max_new_tokens": True}, "max_new_tokens cannot be True"),
        ({"max_new_tokens": "3"}, "max_new_tokens cannot be '3'"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": float("inf")}, "temperature"),
        ({"num_beams": 129}, "<= 128"),
        ({"do_sample": True, "num_return_sequences": 129}, "<= 128"),
        ({"top_p": 1.5}, "top_p"),
        ({"stop": ["a", ""]}, "stop"),
        ({"stop": "\ud800"}, "stop"),
        ({"stop": object()}, "stop"),
        ({"stop_token_ids": [[]]}, "stop_token_ids"),
        ({"bad_words_ids": [1, 2]}, "bad_words_ids"),
        ({"early_stopping": "always"}, "early_stopping"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "more than max_new_tokens"),
        ({"decode_strategy": "greedy_search", "do_sample": True}, "contradicts do_sample"),
        ({"decode_strategy": "sampling", "num_beams": 2}, "contradicts num_beams"),
        ({"decode_strategy": "beam_search"}, "contradicts num_beams"),
        ({"do_sample": True, "num_beams": 2}, "does not sample"),
        ({"num_beams": 3, "num_beam_groups": 2, "diversity_rate": 1}, "multiple"),
        ({"num_beams": 4, "num_beam_groups": 2}, "diversity_rate"),
        ({"num_beams": 2, "num_return_sequences": 3}, "more than num_beams"),
        ({"temperature": 0, "num_return_sequences": 2}, "temperature=0.0 is greedy"),
        ({"ignore_eos": True, "response_format": {"type": "json_object"}}, "ignore_eos"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(OptionError, match=message):
        GenerationConfig(**options)


@pytest.mark.parametrize(
    ("options", "unread"),
    [
        ({"do_sample": False, "temperature": 0.5}, "temperature"),
        ({"num_beams": 2, "top_p": 0.5}, "top_p"),
        ({"do_sample": True, "length_penalty": 2}, "length_penalty"),
        ({"num_beams": 2, "diversity_rate": 1}, "diversity_rate"),
    ],
)
def test_an_ignored_option_warns(options, unread):
    with pytest.warns(OptionWarning, match=f"ignores {unread}"):
        GenerationConfig(**options)


def test_it_is_immutable_and_shares_nothing():
    stop, form = ["a"], {"type": "json_schema", "json_schema": {"schema": {"type": "string"}}}
    config = GenerationConfig(stop=stop, response_format=form, max_new_tokens=np.int64(4))
    before = config.to_json()
    stop.append("b")
    form["json_schema"]["schema"].clear()
    config.response_format.clear()
    with pytest.raises(AttributeError, match="immutable"):
        config.seed = 1
    with pytest.raises(AttributeError, match="immutable"):
        del config.stop
    assert config.update(stop=None, seed=2).to_dict(diff=True).keys() == {
        "response_format",
        "max_new_tokens",
        "seed",
    }
    with pytest.raises(OptionError, match="min_new_tokens"):
        config.update(min_new_tokens=5)
    assert config.to_json() == before


def test_round_trips():
    config = GenerationConfig(
        do_sample=True, stop="x", stop_token_ids=[1, [2, 3]], logit_bias={5: 1}, logprobs=0
    )
    assert json.loads(config.to_json(diff=True)) == {
        "do_sample": True,
        "stop": ["x"],
        "stop_token_ids": [1, [2, 3]],
        "logit_bias": {"5": 1.0},
        "logprobs": 0,
    }
    assert config.to_dict().keys() == fields.TYPES.keys()
    assert all(hasattr(config, name) for name in fields.TYPES)
    copies = [GenerationConfig.from_dict(config.to_dict(diff)) for diff in (True, False)]
    assert {config, *copies, pickle.loads(pickle.dumps(config))} == {config}
    assert config != config.update(seed=1)
    assert GenerationConfig.from_dict({"seed": 1, "x": 2}, True) == (GenerationConfig(seed=1), {"x": 2})


def test_an_openai_body():
    body = {"max_completion_tokens": 5, "n": 2, "temperature": 1, "logprobs": True, "top_logprobs": 3}
    config, unused = GenerationConfig.from_openai({**body, "stop": None, "user": "u"}, return_unused=True)
    assert config == GenerationConfig(
        max_new_tokens=5, num_return_sequences=2, temperature=1, do_sample=True, logprobs=3
    )
    assert unused == {"user": "u"}
    assert GenerationConfig.from_openai({"temperature": 0, "top_p": 1}).decode_strategy == "greedy_search"
    assert GenerationConfig.from_openai({"n": 2}).decode_strategy == "sampling"
    with pytest.raises(OptionError, match="contradicts"):
        GenerationConfig.from_openai({**body, "max_tokens": 6})
    with pytest.raises(OptionError, match="needs logprobs"):
        GenerationConfig.from_openai({**body, "logprobs": False})


def test_a_default_never_contradicts_the_caller():
    sampling = GenerationConfig(do_sample=True, top_p=0.5, max_new_tokens=4)
    assert GenerationConfig(num_beams=2).with_defaults(sampling).decode_strategy == "beam_search"
    assert GenerationConfig(do_sample=False).with_defaults(sampling).decode_strategy == "greedy_search"
    assert GenerationConfig(min_new_tokens=9).with_defaults(sampling).max_new_tokens is None
    assert GenerationConfig(max_length=99).with_defaults(sampling).max_new_tokens is None
    groups = GenerationConfig(num_beams=4, num_beam_groups=2, diversity_rate=1)
    assert GenerationConfig().with_defaults(groups) == groups
    assert sampling.with_defaults(groups).decode_strategy == "sampling"


def test_the_checkpoints_defaults(checkpoint, tmp_path):
    shutil.copy(checkpoint("qwen3_vl") / "config.json", tmp_path)
    model = json.loads((tmp_path / "config.json").read_text())
    model["text_config"].update(top_p=0.3, repetition_penalty=1.2, max_length=20, eos_token_id=7)
    (tmp_path / "config.json").write_text(json.dumps(model))
    saved = {"top_p": 0.9, "top_k": 5, "do_sample": True, "use_cache": False, "transformers_version": "5"}
    (tmp_path / "generation_config.json").write_text(json.dumps(saved))
    config = GenerationConfig.from_pretrained(tmp_path, top_k=3)
    assert (config.top_k, config.top_p, config.repetition_penalty, config.max_length) == (3, 0.9, 1.2, None)
    assert GenerationConfig.from_model_config(model).top_p == 0.3

    (tmp_path / "generation_config.json").write_text('{"typical_p": 0.5}')
    with pytest.warns(OptionWarning, match="typical_p"):
        GenerationConfig.from_pretrained(tmp_path)


def test_without_torch_the_config_works_and_the_engine_names_the_extra():
    code = """
import sys
sys.modules["torch"] = None
from mmproc import GenerationConfig, MMProcError
GenerationConfig(max_new_tokens=1)
try:
    from mmproc import Engine
except MMProcError as error:
    print(type(error).__name__, error)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.startswith("MissingDependencyError") and "mmproc[torch]" in printed
