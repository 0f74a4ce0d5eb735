"""Fixtures and markers for every test. Heavy packages are imported only by the tests that need them.

`make test` leaves the tests marked `slow` to `make test-slow`. Write `@pytest.mark.slow` on a test that
takes two seconds or more, as any does that starts a process with torch. A hook below marks the
cases that repeat a test on further checkpoints.
"""

import gc
import inspect
import os
import re
from functools import cache
from pathlib import Path

import pytest

if "PYTEST_XDIST_WORKER" in os.environ:  # read when torch or NumPy is imported, here and in child processes
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 - at Ray's own 15, the other tests starve its workers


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


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """A case is slow if its id names a family's further checkpoint, or if it uses the makers' configs."""
    from tests.support.checkpoints import ALL_NAMES, ONE_PER_FAMILY

    further = {*ALL_NAMES, "real", "real_configs"} - ONE_PER_FAMILY
    for item in items:
        words = re.findall(r"\w+", item.name.partition("[")[2])
        if further.intersection(words) or "real_configs" in inspect.signature(item.function).parameters:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that torch and transformers made on import


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("real_model") and (fault := hub_fault()):
        pytest.skip(f"the Hugging Face hub cannot be reached: {fault}")
