"""Starts and stops a vLLM engine for a checkpoint, and translates its errors."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mmproc import checks
from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import CheckpointError, DeviceError, MMProcError, OptionError, RequestError
from mmproc.generation.engine_options import refuse_unknown

# Each holds unless the user has set it. Standard output is kept for the job's own report.
_ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_LOGGING_LEVEL": "WARNING",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
_DEFAULTS: Mapping[str, Any] = {
    # The files that mmproc reads, where a repository also has those of Mistral's own format.
    "config_format": "hf",
    "load_format": "hf",
    "tokenizer_mode": "hf",
    # vLLM mirrors this cache in its front end and its core. A row that reached only the first would put
    # them out of step.
    "mm_processor_cache_gb": 0,
    "max_logprobs": 100,
    "disable_log_stats": True,
}


def start_engine(checkpoint: Checkpoint, options: Mapping[str, Any]) -> Any:
    """An `LLMEngine`. `options` are those of vLLM's `LLM`, and `device`, which must be vLLM's own."""
    arguments = engine_arguments(checkpoint, options)
    import vllm

    try:
        return vllm.LLM(**arguments).llm_engine
    except Exception as error:  # it has no class of its own for these
        raise CheckpointError(f"vLLM could not start on {checkpoint.name}: {error}") from error


def load_renderer(arguments: Mapping[str, Any]) -> Any:
    """The front end that an engine with these arguments would have. It takes no device and no weights."""
    from vllm import EngineArgs
    from vllm.config import DeviceConfig, VllmConfig
    from vllm.renderers import renderer_from_config

    known = {field.name for field in dataclasses.fields(EngineArgs)} - {"structured_outputs_config"}
    model_config = EngineArgs(
        **{name: arguments[name] for name in known & arguments.keys()}
    ).create_model_config()
    return renderer_from_config(VllmConfig(model_config=model_config, device_config=DeviceConfig("cpu")))


def engine_arguments(checkpoint: Checkpoint, options: Mapping[str, Any]) -> dict[str, Any]:
    """The checked keywords for `LLM`. This imports vLLM."""
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    refuse_data_parallel(options)
    location = _location(checkpoint)
    import vllm
    from vllm.platforms import current_platform

    given = {name: value for name, value in options.items() if value is not None}
    device = given.pop("device", current_platform.device_type)
    if device != current_platform.device_type:
        raise OptionError(
            f"this vLLM runs on {current_platform.device_type!r}, not {device!r}; "
            "CUDA_VISIBLE_DEVICES picks GPUs"
        )
    known = {field.name for field in dataclasses.fields(vllm.EngineArgs)} | set(checks.keywords(vllm.LLM))
    refuse_unknown(given, known - {"model", "revision"}, "option of vLLM")
    structured_outputs = checks.mapping("structured_outputs_config", given.get("structured_outputs_config"))
    given["structured_outputs_config"] = {"backend": "guidance", **structured_outputs}
    return {**_DEFAULTS, **location, **given}


def refuse_data_parallel(options: Mapping[str, Any]) -> None:
    if options.get("data_parallel_size") not in (None, 1):
        raise OptionError(
            "data_parallel_size is not supported, since vLLM's LLM refuses it; a job with --ray starts as "
            "many engines as fit, and a server needs a process for each replica"
        )


def has_died(engine: Any) -> bool:
    """Whether the engine's own process has ended. One that runs in this process has none."""
    return bool(getattr(getattr(engine.engine_core, "resources", None), "engine_dead", False))


def stop_engine(engine: Any) -> None:
    """End the engine's processes, and so free its devices."""
    engine.engine_core.shutdown()


@contextmanager
def as_our_errors() -> Iterator[None]:
    """Inside, vLLM's refusal of a request is a `RequestError`, and its engine's death a `DeviceError`."""
    from vllm.exceptions import VLLMValidationError
    from vllm.v1.engine.exceptions import EngineDeadError

    try:
        yield
    except MMProcError:
        raise
    except EngineDeadError as error:
        raise DeviceError(f"vLLM failed: {error}") from error
    except (ValueError, VLLMValidationError) as error:
        raise RequestError(f"vLLM refused it: {error}") from error


def _location(checkpoint: Checkpoint) -> dict[str, Any]:
    """The options with which vLLM finds this very checkpoint."""
    base = checkpoint.base
    if checkpoint.adapter or checkpoint.borrowed:
        raise OptionError(
            "vLLM needs a whole model in one place; merge any adapter, and save its processor too"
        )
    if base.commit is None:
        return {"model": str(base.folder)}
    if base.hub.subfolder:
        raise OptionError("vLLM loads no subfolder of a hub model; download it, and give that folder")
    return {
        "model": base.name,
        "revision": base.commit,
        "tokenizer_revision": base.commit,
        "hf_token": base.hub.token,
        "download_dir": None if base.hub.cache_dir is None else str(base.hub.cache_dir),
    }
