"""The digest of a job's options never moves, or users' half-finished jobs would not resume."""

from dataclasses import dataclass, fields

import numpy as np
import pytest

from mmproc import GenerationConfig, Limits
from mmproc.batch.job_options import JobOptions, processor_option_names
from mmproc.batch.output import digests as declared
from mmproc.batch.output.digests import option_digest
from mmproc.generation.engine_options import ENGINE_OPTIONS

EVERY_SAMPLING_OPTION = {
    "max_new_tokens": 9, "min_new_tokens": 1, "max_length": 90, "min_length": 2,
    "decode_strategy": "sampling",
    "do_sample": True, "temperature": 2, "top_k": 3, "top_p": 1, "min_p": 0, "seed": 4,
    "num_return_sequences": 2,
    "repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": -1, "no_repeat_ngram_size": 2,
    "logit_bias": {10: 1, 9: -1.5}, "bad_words": "né", "bad_words_ids": [[1, 2]], "stop": "猫",
    "stop_token_ids": 5, "ignore_eos": False, "bos_token_id": 1, "eos_token_id": [2, 3], "pad_token_id": -1,
    "forced_bos_token_id": 1, "forced_eos_token_id": 2, "logprobs": True, "skip_special_tokens": False,
    "response_format": {"type": "json_object"}, "reasoning_max_tokens": 0, "reasoning_closing": "So",
}  # fmt: skip
EVERY_BEAM_OPTION = {
    "num_beams": 4, "num_beam_groups": 2, "diversity_rate": 1, "length_penalty": 2, "early_stopping": "never",
}  # fmt: skip
EVERY_PROMPT_OPTION = {
    "max_model_len": 512, "overflow": "shrink", "chat_template_kwargs": {"b": 1, "a": False},
    "mm_processor_kwargs": {"fps": 1}, "video_backend": "pyav", "apply_color_profile": False,
    "background": (0, 0, 0), "fast_decode": True, "trust_control_tokens": True,
}  # fmt: skip
DEFAULT_DIGEST = "9840529a"


def digest(engine_options=None, **keywords):
    return option_digest(JobOptions.from_keywords(keywords, default_workers=1), engine_options or {})


def test_digests_are_those_that_the_first_release_computed():
    assert digest() == DEFAULT_DIGEST
    assert digest(config=GenerationConfig(**EVERY_SAMPLING_OPTION)) == "8397c700"
    assert digest(config=GenerationConfig(**EVERY_BEAM_OPTION)) == "79dca3f8"
    assert digest(**EVERY_PROMPT_OPTION) == "2d270735"


def test_every_option_is_declared_as_shaping_results_or_not():
    assert set(declared.JOB_OPTIONS) == {option.name for option in fields(JobOptions)}
    assert set(declared.PROCESSOR_OPTIONS) == set(processor_option_names())
    assert set(declared.ENGINE_OPTIONS) == {"device", "dtype", *ENGINE_OPTIONS}


@pytest.mark.parametrize("name", EVERY_PROMPT_OPTION)
def test_an_option_that_shapes_results_moves_the_digest(name):
    assert digest(**{name: EVERY_PROMPT_OPTION[name]}) != DEFAULT_DIGEST


def test_other_options_leave_it():
    neutral = {
        "workers": np.int64(3),
        "queue_bytes": 1,
        "row_timeout": np.inf,
        "cache": False,
        "token": "hf_x",
    }
    engine = {"dtype": "bfloat16", "max_num_seqs": 2}
    assert digest(engine, **neutral, limits=Limits(), fast_decode=None) == DEFAULT_DIGEST


def test_a_new_option_joins_only_when_it_is_set():
    @dataclass(frozen=True)
    class LaterOptions(JobOptions):
        flavour: str = "plain"

    assert option_digest(LaterOptions(workers=1), {"topping": None}) == DEFAULT_DIGEST
    assert option_digest(LaterOptions(workers=1, flavour="mint"), {}) != DEFAULT_DIGEST
    assert option_digest(LaterOptions(workers=1), {"topping": "nuts"}) != DEFAULT_DIGEST
