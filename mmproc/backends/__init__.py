"""Who answers, for jobs and for the server: mmproc's engine, vLLM, or a remote server.

`base.py` has their one interface. Each imports its heavy parts only when it is chosen.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmproc import checks
from mmproc.backends.base import BackendSpec
from mmproc.backends.engine import EngineBackend
from mmproc.errors import OptionError


def backend_spec(name: str | None, options: Mapping[str, Any]) -> BackendSpec:
    """An engine by its name, which is "mmproc" by default."""
    if name is None or checks.choice("backend", name, ["mmproc", "vllm"]) == "mmproc":
        return BackendSpec(EngineBackend, options)
    from mmproc.backends.vllm import VllmBackend

    return BackendSpec(VllmBackend, options)


def server_spec(base_url: str, served_model_name: str | None, options: Mapping[str, Any]) -> BackendSpec:
    """A server that speaks OpenAI's API."""
    from mmproc.backends.remote.backend import RemoteBackend

    for name in ("device", "dtype"):
        if options.get(name) is not None:
            raise OptionError(f"{name} cannot apply with base_url, since the server runs the model")
    return BackendSpec(
        RemoteBackend, {"served_model_name": served_model_name, **options, "base_url": base_url}
    )
