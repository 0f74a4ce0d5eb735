"""The two stages of a job, for Ray Data pipelines. Other columns pass through both."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mmproc import checks
from mmproc.backends import backend_spec
from mmproc.backends.base import BackendSpec
from mmproc.batch.job_options import JobOptions
from mmproc.batch.programs import Program
from mmproc.batch.rows.tables.records import row_of_record
from mmproc.checkpoint.files import FINE_TUNE_OPTIONS
from mmproc.errors import MissingDependencyError, OptionError
from mmproc.processing.examples import without_empty_media
from mmproc.protocols.config.generation_config import GenerationConfig

try:
    import ray
    from ray.data import ActorPoolStrategy, Dataset

    from mmproc.batch.ray_data.actors import Generate, Preprocess, RunProgram
except ImportError as error:
    raise MissingDependencyError("running on Ray needs mmproc's 'ray' extra") from error

__all__ = ["generate_stage", "preprocess_stage"]

BATCH_ROWS = 8
_BATCHES_IN_ENGINE = 32
_MOST_WORKERS_OF_AN_ENGINE = 8  # as in a job on one machine
# Ray Data's own default is no limit, so an engine that dies on every try would keep a job busy for ever.
_RETRIES: dict[str, Any] = {"max_restarts": 3, "max_task_retries": 3}


def preprocess_stage(
    dataset: Dataset,
    model: str | os.PathLike[str],
    *,
    to_row: Callable[[dict[str, Any]], Any] | None = None,
    drop: Sequence[str] = (),
    backend: str | BackendSpec | None = None,
    allow_text_only: bool = False,
    **options: Any,
) -> Dataset:
    """Prepare each record on CPU actors. Adds `inputs` (safetensors bytes), `error_code` and `error`.

    `to_row` makes a batch row of a record; by default that is its standard columns, as in docs/records.md.
    `drop` names columns to leave behind. `allow_text_only` and `options` are `run_batch`'s.
    `backend` is that of the `generate_stage` that follows.
    """
    spec = backend if isinstance(backend, BackendSpec) else backend_spec(backend, {})
    if options.get("queue_bytes"):
        raise OptionError("queue_bytes has no effect on Ray, whose object store bounds the queue")
    cpus = _in_cluster("CPU")
    options = _with_portable_names(options)
    job_options = JobOptions.from_keywords({"num_threads": 1} | options, default_workers=cpus * 3 // 4)
    make_row = partial(
        _row_of, to_row=to_row, allow_text_only=checks.flag("allow_text_only", allow_text_only)
    )
    return dataset.map_batches(
        Preprocess,
        fn_constructor_args=(_portable(model), job_options, Path.cwd(), make_row, drop, spec),
        batch_format="pyarrow",
        batch_size=BATCH_ROWS,
        compute=ActorPoolStrategy(size=job_options.workers),
        # Actors that held every CPU would starve the reader.
        num_cpus=1 if job_options.workers < cpus else 0,
    )


def generate_stage(
    dataset: Dataset,
    model: str | os.PathLike[str],
    config: GenerationConfig | None = None,
    *,
    backend: str | None = None,
    engines: int | None = None,
    device: str | None = None,
    **engine_options: Any,
) -> Dataset:
    """Answer prepared records, with an engine on each GPU, or one on the CPU if the cluster has none.

    Replaces `inputs` by `text`, `response` (OpenAI's, as JSON) and `waited_seconds` (how long the engine had
    stood idle before this record). A failed record has `error_code` and `error` instead.
    With `backend="vllm"` the engines are vLLM's, and each takes as many GPUs as its options ask for.
    """
    spec = backend_spec(backend, {"device": device, **engine_options})
    return answer_stage(dataset, model, spec, config, engines)


def answer_stage(
    dataset: Dataset,
    model: str | os.PathLike[str],
    backend: BackendSpec,
    config: GenerationConfig | None = None,
    engines: int | None = None,
) -> Dataset:
    """`generate_stage` for any back end. Each actor starts one, with the `device` option that it is given."""
    config = checks.instance_or_default("config", config, GenerationConfig)
    return _engine_stage(dataset, Generate, model, backend, checks.integer("engines", engines or 0), config)


def program_stage(
    dataset: Dataset, model: str, backend: BackendSpec, program: Program, options: Mapping[str, Any]
) -> Dataset:
    """Both stages in one, since a row goes back and forth between them. Each engine has its own workers."""
    options = {"num_threads": 1} | _with_portable_names(options)
    workers = min(_in_cluster("CPU") // max(_in_cluster("GPU"), 1) // 2, _MOST_WORKERS_OF_AN_ENGINE)
    job_options = JobOptions.from_keywords(options, default_workers=workers)
    return _engine_stage(dataset, RunProgram, model, backend, 0, program, job_options)


def _engine_stage(
    dataset: Dataset,
    actor: type,
    model: str | os.PathLike[str],
    backend: BackendSpec,
    engines: int,
    *arguments: Any,
) -> Dataset:
    gpus_each = backend.kind.gpus(backend.options)
    device, actors = _device_and_actors(backend.options.get("device"), engines, gpus_each)
    backend = replace(backend, options={**_with_portable_names(backend.options), "device": device})
    if backend.processor_options is not None:
        backend = replace(backend, processor_options=_with_portable_names(backend.processor_options))
    return dataset.map_batches(
        actor,
        fn_constructor_args=(_portable(model), backend, *arguments, os.environ.get("OMP_NUM_THREADS")),
        batch_format="pyarrow",
        batch_size=None,
        compute=ActorPoolStrategy(size=actors, max_concurrent_calls_per_actor=_BATCHES_IN_ENGINE),
        num_cpus=0,
        num_gpus=gpus_each if device == "cuda" else 0,
        **_RETRIES,
    )


def _device_and_actors(device: str | None, engines: int, gpus_each: int) -> tuple[str, int]:
    """The device, and how many actors: `engines` if above 0, else what the GPUs allow, or one on the CPU."""
    if device not in (None, "cpu", "cuda"):
        raise OptionError(
            f"on Ray, device is 'cpu' or 'cuda', got {device!r}; CUDA_VISIBLE_DEVICES picks GPUs"
        )
    gpus = 0 if device == "cpu" else _in_cluster("GPU")
    if 0 < gpus < gpus_each and not engines:
        raise OptionError(f"an engine needs {gpus_each} GPUs, and this Ray cluster has {gpus}")
    if gpus:
        return "cuda", engines or gpus // gpus_each
    if device != "cuda":
        return "cpu", engines or 1
    if not engines:  # with a stated number, a cluster that scales may still add the GPUs
        raise OptionError("device is 'cuda', but this Ray cluster has no GPU")
    return "cuda", engines


def _row_of(record: dict[str, Any], to_row: Callable[[Any], Any] | None, allow_text_only: bool) -> Any:
    if to_row is None:
        return row_of_record(record, allow_text_only)
    row = to_row(record)
    return without_empty_media(row) if allow_text_only and isinstance(row, Mapping) else row


def _in_cluster(resource: str) -> int:
    if not ray.is_initialized():
        raise OptionError(
            "call ray.init() before adding mmproc's stages, which size themselves to the cluster"
        )
    return int(ray.cluster_resources().get(resource, 0))


def _with_portable_names(options: Mapping[str, Any]) -> dict[str, Any]:
    if any(isinstance(options.get(name), str) for name in ("token", "hf_token")):
        raise OptionError("Ray would store a token with its tasks; set HF_TOKEN on its nodes instead")
    return {**options, **{name: _portable(options[name]) for name in FINE_TUNE_OPTIONS if options.get(name)}}


def _portable(model: str | os.PathLike[str]) -> str:
    """The model's name in a form that holds in any working directory."""
    folder = os.path.expanduser(model)
    return os.path.abspath(folder) if os.path.isdir(folder) else os.fspath(model)
