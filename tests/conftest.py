"""Fixtures and markers for every test. Heavy packages are imported only by the tests that need them."""

import os
from functools import cache
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # read when torch is imported, here and in child processes
    os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def checkpoint():
    """`checkpoint(name)` is the folder of a tiny random-weight checkpoint. Don't change its files."""
    from tests.support.checkpoints import tiny_checkpoint

    return tiny_checkpoint


@pytest.fixture(scope="session")
def real_configs():
    """`real_configs(name)` is a checkpoint with the maker's own configs, vocabulary and template."""

    def find(name):
        root = os.environ.get("MMPROC_TEST_CHECKPOINTS")
        if not root or not Path(root, name).is_dir():
            pytest.skip(f"MMPROC_TEST_CHECKPOINTS does not name a folder that holds {name}")
        return Path(root, name)

    return find


@cache
def hub_fault():
    """Why the hub gives no answer, or None. An HTTP error is an answer: that test runs, and fails."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        get_hf_file_metadata(
            hf_hub_url("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "config.json"), timeout=60
        )
    except HfHubHTTPError:
        pass
    except Exception as error:  # the classes depend on the hub client's HTTP library
        return repr(error)
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("real_model") and (fault := hub_fault()):
        pytest.skip(f"the Hugging Face hub cannot be reached: {fault}")
