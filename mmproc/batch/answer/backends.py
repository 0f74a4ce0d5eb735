"""Chooses a job's back end. Each is imported only when it is chosen."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmproc import checks
from mmproc.batch.answer.answering import BackendSpec
from mmproc.batch.answer.engine_backend import EngineBackend
from mmproc.errors import OptionError


def backend_spec(name: str | None, options: Mapping[str, Any]) -> BackendSpec:
    """An engine by its name, which is "mmproc" by default."""
    if name is None or checks.choice("backend", name, ["mmproc", "vllm"]) == "mmproc":
        return BackendSpec(EngineBackend, options)
    from mmproc.batch.answer.vllm_backend import VllmBackend

    return BackendSpec(VllmBackend, options)


def server_spec(base_url: str, served_model_name: str | None, options: Mapping[str, Any]) -> BackendSpec:
    """A server that speaks OpenAI's API."""
    from mmproc.batch.answer.remote.backend import RemoteBackend

    for name in ("device", "dtype"):
        if options.get(name) is not None:
            raise OptionError(f"{name} cannot apply with base_url, since the server runs the model")
    return BackendSpec(
        RemoteBackend, {"served_model_name": served_model_name, **options, "base_url": base_url}
    )
