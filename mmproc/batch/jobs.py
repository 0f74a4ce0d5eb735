"""The kinds of job: answer the rows, embed them, preprocess them, or only check them."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from mmproc import checks
from mmproc.backends import backend_spec, server_spec
from mmproc.backends.base import BackendSpec, Outcome, Prepared
from mmproc.backends.engine import EngineBackend
from mmproc.batch.answer import answer_locally
from mmproc.batch.job_options import JobOptions, job_option_names
from mmproc.batch.output.digests import model_digest, model_files, option_digest
from mmproc.batch.output.export import check_export, export_results
from mmproc.batch.output.ledger import Ledger, resume
from mmproc.batch.output.provenance import PageCounts, Provenance
from mmproc.batch.output.records import ANSWER_KIND, SHARD_KIND, Stamp, batch_response, is_cut_short
from mmproc.batch.output.shards import ShardWriter, claim_folder
from mmproc.batch.pool import WorkerPool
from mmproc.batch.prepare import Preparer
from mmproc.batch.programs import Program, run_locally
from mmproc.batch.progress import Progress, Summary, count_answer, count_prepared
from mmproc.batch.rows.inputs import ALLOW_OPTIONS, Rows, StrPath, open_rows, with_media_policy
from mmproc.batch.rows.row import Row
from mmproc.batch.rows.row_options import ROW_OPTIONS, RowOptions
from mmproc.cores import available_cores
from mmproc.errors import OptionError
from mmproc.generation.engine_options import ENGINE_OPTIONS, refuse_unknown
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.openai.responses import Failure
from mmproc.readouts.retrieval import Embedder, EmbedOptions


def run_batch(
    model: StrPath,
    rows: Rows,
    output: StrPath,
    config: GenerationConfig | None = None,
    *,
    prompt: str | None = None,
    retry_failed: bool = False,
    retry_truncated: bool = False,
    sample: int | None = None,
    export: StrPath | None = None,
    ray: bool | str = False,
    backend: str | None = None,
    base_url: str | None = None,
    served_model_name: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    engine_options: Mapping[str, Any] | None = None,
    progress: bool = False,
    program: Program | None = None,
    **options: Any,
) -> Summary:
    """Answer each row, and append the results to `output` in OpenAI's Batch format. Call again to resume.

    `rows` is a file, a folder, a table or any iterable of rows. `config` holds defaults that rows override.
    `sample` runs only that many rows, spread over the input, and projects the whole job from them.
    `export` names a table to write the results to as well. `ray` is True for a local Ray, or a cluster's
    address. `options` are those of docs/batch.md, docs/tables.md and `MultiModalProcessor.from_pretrained`.
    With `backend="vllm"` vLLM answers, and with `base_url` a server: see docs/big-models.md.
    With `labels`, each row gets their probabilities in place of an answer: see docs/labels.md.
    With a `program`, each row may ask several times: see `programs.py`.
    A bad row becomes an error row; `MMProcError` means that the job could not start or go on.
    """
    path = _output_path(output)
    if path.suffix == ".gz":
        raise OptionError(f"{output}: results are appended as plain JSON Lines; name the output .jsonl")
    sample = None if sample is None else checks.count("sample", sample)
    engine_options = dict(checks.mapping("engine_options", engine_options))
    for name, value in (("device", device), ("dtype", dtype)):
        engine_options[name] = engine_options.get(name) if value is None else value
    options["config"] = config
    if options.get("max_model_len") is None:  # rows are fitted to what the engine will take
        options["max_model_len"] = engine_options.get("max_model_len")
    row_options, options = _split_options(rows, prompt, options)
    spared_cores = 1 if options.get("embedding") is None else 0  # with no decoding, the model often waits
    job_options = JobOptions.from_keywords(options, default_workers=min(available_cores() - spared_cores, 8))
    if base_url is None:
        spec = _engine_spec(backend, served_model_name, engine_options, job_options.max_model_len)
    elif backend is None and not ray:
        spec = server_spec(base_url, served_model_name, engine_options)
    else:
        raise OptionError("with base_url a server answers the rows, so backend and ray cannot apply")

    with ExitStack() as stack:
        phases = stack.enter_context(Progress(shown=progress))
        page_counts = PageCounts()
        source = stack.enter_context(open_rows(rows, row_options, job_options, page_counts.get))
        of_vectors = job_options.embedding is not None
        table = None if export is None else check_export(export, path, source, of_vectors=of_vectors)
        preparer = Preparer(model, job_options, source.base_dir, "answer", spec)
        digested = {**spec.kind.digested(spec.options), "program": program and program.digested}
        if isinstance(preparer.readouts, Embedder):
            digested["vectors"] = preparer.readouts.digested
        stamp = _stamp(ANSWER_KIND, preparer, digested)
        ledger = Ledger(path, stamp, retry_failed, retry_truncated, _provenance(preparer, page_counts))
        remainder = stack.enter_context(resume(source, ledger, sample))
        summary = remainder.summary
        if remainder.rows is None:
            ledger.begin()
        else:
            phases.enter("loading the model")
            with _answering(remainder.rows, preparer, spec, summary, ray, options, program) as outcomes:
                ledger.begin()  # only now, so that a job that cannot start changes nothing
                phases.enter("answering", summary, remainder.total)
                for row, outcome in outcomes:
                    _write_answer(row, outcome, ledger, summary)
        if table is not None:
            phases.enter("exporting")
            export_results(path, table)
        return summary


def embed(
    model: StrPath,
    rows: Rows,
    output: StrPath,
    *,
    pooling: str | None = None,
    instruction: str | None = None,
    prompt_name: str | None = None,
    dimensions: int | None = None,
    **options: Any,
) -> Summary:
    """Like `run_batch`, whose keywords it takes, but each row gets a vector, as from `Engine.embed`."""
    if options.get("prompt") is None and options.get("prompt_template") is None:
        options["prompt"] = ""  # a row needs no question
    embedding = EmbedOptions(pooling, instruction, prompt_name, dimensions)
    return run_batch(model, rows, output, embedding=embedding, **options)


def preprocess(
    model: StrPath,
    rows: Rows,
    output: StrPath,
    *,
    prompt: str | None = None,
    retry_failed: bool = False,
    progress: bool = False,
    **options: Any,
) -> Summary:
    """Like `run_batch`, without the model: write each row's `ModelInputs` to a folder that `Shards` reads."""
    row_options, options = _split_options(rows, prompt, options)
    job_options = JobOptions.from_keywords(options, default_workers=min(available_cores(), 16))
    with ExitStack() as stack:
        phases = stack.enter_context(Progress(shown=progress))
        page_counts = PageCounts()
        source = stack.enter_context(open_rows(rows, row_options, job_options, page_counts.get))
        preparer = Preparer(model, job_options, source.base_dir, "preprocess")
        index_path = claim_folder(_output_path(output))
        stamp = _stamp(SHARD_KIND, preparer, engine_options={})
        index = Ledger(index_path, stamp, retry_failed, provenance=_provenance(preparer, page_counts))
        remainder = stack.enter_context(resume(source, index))
        summary = remainder.summary
        writer = ShardWriter(index)
        index.begin()
        if source.repeatable and index.ordering.is_reordered:
            index.renumber(source)
        if remainder.rows is None:
            return summary

        phases.enter("preprocessing", summary, remainder.total)
        with writer, WorkerPool(preparer, remainder.rows) as pool:
            _write_shards(pool, writer, index, summary)
        return summary


def dry_run(
    model: StrPath, rows: Rows, *, prompt: str | None = None, progress: bool = False, **options: Any
) -> Summary:
    """Check every row from its files' headers and total the prompt tokens, with no weights and no output."""
    row_options, options = _split_options(rows, prompt, options)
    job_options = JobOptions.from_keywords(options, default_workers=min(available_cores(), 16))
    summary = Summary()
    failures = []
    started = time.monotonic()
    with ExitStack() as stack:
        phases = stack.enter_context(Progress(shown=progress))
        source = stack.enter_context(open_rows(rows, row_options, job_options))
        preparer = Preparer(model, job_options, source.base_dir, "count")
        total = sum(1 for _ in source) if source.repeatable else None
        phases.enter("checking", summary, total)
        pool = stack.enter_context(WorkerPool(preparer, iter(source)))
        for row, prepared in pool:
            count_prepared(summary, prepared)
            if isinstance(prepared, Failure):
                failures.append((row.line, row.id, prepared.message))
    summary.failures = {row_id: f"line {line}: {message}" for line, row_id, message in sorted(failures)}
    summary.without_media = source.without_media
    summary.seconds = time.monotonic() - started
    return summary


def _split_options(
    rows: Rows, prompt: str | None, options: Mapping[str, Any]
) -> tuple[RowOptions, dict[str, Any]]:
    """The options that make rows of the input, and the keywords that are left."""
    refuse_unknown(options, [*ROW_OPTIONS, *ALLOW_OPTIONS, *job_option_names()])
    others = {name: value for name, value in options.items() if name not in ROW_OPTIONS}
    return RowOptions.from_keywords({**options, "prompt": prompt}), with_media_policy(rows, others)


def _engine_spec(
    backend: str | None, served_model_name: str | None, options: Mapping[str, Any], max_model_len: int | None
) -> BackendSpec:
    if served_model_name is not None:
        raise OptionError("served_model_name needs base_url")
    spec = backend_spec(backend, {"max_model_len": max_model_len, **options})
    if spec.kind is EngineBackend:  # the others check their own
        refuse_unknown(options, ["device", "dtype", *ENGINE_OPTIONS], "engine option")
    return spec


def _answering(
    rows: Iterator[Row],
    preparer: Preparer,
    backend: BackendSpec,
    summary: Summary,
    ray: bool | str,
    keywords: Mapping[str, Any],
    program: Program | None,
) -> AbstractContextManager[Iterator[tuple[Row, Outcome]]]:
    if ray:
        from mmproc.batch.ray_data.job import answer_on_ray

        return answer_on_ray(rows, preparer, backend, summary, ray, keywords, program)
    if program:
        return run_locally(program, rows, preparer, backend, summary)
    return answer_locally(rows, preparer, backend, summary)


def _write_answer(row: Row, outcome: Outcome, ledger: Ledger, summary: Summary) -> None:
    failure, completion = (outcome, outcome.completion) if isinstance(outcome, Failure) else (None, outcome)
    provenance = completion.pop("provenance") if completion else None
    fields = completion.pop("fields", {}) if completion else {}  # a program's
    ledger.append(row, {"response": completion and batch_response(completion), **fields}, failure, provenance)
    count_answer(summary, completion, failure)
    if is_cut_short(completion):
        summary.cut_short += 1


def _write_shards(pool: WorkerPool[Prepared], writer: ShardWriter, index: Ledger, summary: Summary) -> None:
    while True:
        ready = pool.take(timeout=1)  # so that a slow row does not keep finished ones off the disk
        if ready is not None:
            row, prepared = ready
            if isinstance(prepared, Failure):
                index.append(row, {}, prepared)
            else:
                writer.add(row, prepared)
            count_prepared(summary, prepared)
        elif pool.exhausted:
            return
        writer.flush_if_due()


def _stamp(kind: str, preparer: Preparer, engine_options: Mapping[str, Any]) -> Stamp:
    model = model_digest(preparer.processor.checkpoint)
    return Stamp(kind, model, option_digest(preparer.options, engine_options))


def _provenance(preparer: Preparer, page_counts: PageCounts) -> Provenance:
    return Provenance(model_files(preparer.processor.checkpoint), preparer.media_policy, page_counts)


def _output_path(output: StrPath) -> Path:
    if not isinstance(output, str | os.PathLike) or os.fspath(output) in ("", "-"):
        raise OptionError(f"the output must be a path, so that the job can resume; got {output!r}")
    return Path(output).expanduser()
