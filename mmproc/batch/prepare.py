"""The work that a worker does on one row."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from mmproc.backends.base import BackendSpec, Prepared
from mmproc.batch.job_options import JobOptions
from mmproc.batch.rows.fingerprints import WINDOW_ID, describe_document, describe_files
from mmproc.batch.rows.requests import RowRequest, parse_row
from mmproc.batch.rows.windows import KeptDownloads
from mmproc.cache import MemoryCache
from mmproc.cores import available_cores
from mmproc.errors import MissingDependencyError, OptionError, RequestError
from mmproc.generation.decoding.grammar import check_response_format
from mmproc.inputs import ModelInputs
from mmproc.media import Source, is_remote, open_source
from mmproc.processing.examples import with_unlearnt_turns
from mmproc.processing.messages import has_answer
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.protocols.config.room import context_limit, prompt_limit
from mmproc.protocols.openai.requests import ChatRequest
from mmproc.readouts.labels import Labeller
from mmproc.readouts.retrieval import Embedder

# Enough for several questions in a row about one file, and small times many workers. Without the
# bound on items, small pictures that never come again would go on filling it all through a long job.
_CACHE_BYTES = 64 * 2**20
_CACHE_ITEMS = 512


class Preparer:
    """A job's processor and options. Called with a row, it returns `Prepared` or raises the row's error.

    It pickles, and each worker gets a copy. For the `purpose` "count" it reads only the files' headers.
    With a `backend`, it makes rows of the form that this takes.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        options: JobOptions,
        base_dir: Path,
        purpose: Literal["answer", "preprocess", "count"] = "answer",
        backend: BackendSpec | None = None,
    ) -> None:
        _check_schema(options.config)  # or every row would fail
        self.options = options
        self.media_policy = options.media_policy(base_dir)
        self._purpose = purpose
        self._document: tuple[str, Source] | None = None
        self._recordings = KeptDownloads(self.media_policy, options.limits)
        processor_options = {
            "cache": MemoryCache(_CACHE_BYTES, _CACHE_ITEMS),
            "num_threads": max(1, available_cores() // options.workers),
            **options.processor,
            "media_policy": self.media_policy,
        }
        self.processor = MultiModalProcessor.from_pretrained(model, **processor_options)
        self._max_model_len = context_limit(options.max_model_len, self.processor.context_length)
        self.readouts = _readouts(self.processor, options, purpose, backend)
        """What makes the prompts, in a job that reads them and writes no answers."""
        self._packer = None
        if backend is not None:
            given = {**options.processor, "max_model_len": options.max_model_len}
            self._packer = backend.kind.packer(self.processor, backend.options, options.config, given)

    def __call__(self, row: Any) -> Prepared:
        row = self.with_document_downloaded(row)
        if self.options.embedding:
            row = _with_text_as_prompt(row)
        request = parse_row(row, with_completion=self._purpose == "preprocess")
        if self._purpose == "count":
            return self.prepare(self._with_recording_kept(row, request))
        provenance, messages = self.files_of(request.messages)
        prepared = self.prepare(self._with_recording_kept(row, replace(request, messages=messages)))
        provenance |= self.document_of(row)
        return prepared._replace(as_function_call=request.as_function_call, provenance=provenance)

    def files_of(self, messages: Any) -> tuple[dict[str, Any], Any]:
        """A provenance, and the messages to prepare. Call it before decoding, so that any change shows."""
        files, messages = describe_files(messages, self.media_policy, self.options.limits)
        return {"files": files} if files else {}, messages

    def document_of(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """For the provenance of a row that stands for some of a document's pages."""
        document = row.get("document")
        if isinstance(document, str | os.PathLike | Source) and row.get("pages") is not None:
            return {"document": describe_document(document, self.media_policy, self.options.limits)}
        return {}

    def prepare(self, request: RowRequest) -> Prepared:
        """One request, with the job's options under its own."""
        config = request.config.with_defaults(self.options.config)
        call_options = self._call_options(request, config)
        if self.readouts is not None and self._purpose == "answer":
            _refuse_generation_options(config)
            inputs, readout = self.readouts.prepare(request.messages, **call_options)
            return Prepared(len(inputs), config, inputs, readout=readout)
        if self._purpose != "preprocess":
            _check_schema(config)  # first here, where a crash of the grammar's compiler costs one row
        if self._packer is not None:
            return self._packer(request, config, call_options)
        if self._purpose == "count":
            return Prepared(self.processor.count_tokens(request.messages, **call_options), config)
        if self._purpose == "preprocess" and self.processor.is_native and has_answer(request.messages):
            inputs = with_unlearnt_turns(self._with_turns(request.messages, call_options), request.unlearnt)
        else:
            inputs = self.processor(request.messages, return_text_layers=True, **call_options)
        return Prepared(len(inputs), config, inputs)

    def with_document_downloaded(self, row: Any) -> Any:
        """A document's pages come one after another, so the last download serves them all."""
        url = row.get("document") if isinstance(row, dict) else None
        if not isinstance(url, str) or not is_remote(url):
            return row
        if self._document is None or self._document[0] != url:
            self._document = url, open_source(url, self.media_policy, self.options.limits)
        return {**row, "document": self._document[1]}

    def _with_recording_kept(self, row: Any, request: RowRequest) -> RowRequest:
        if WINDOW_ID.fullmatch(str(row.get("custom_id"))):
            return replace(request, messages=self._recordings.put_in(request.messages))
        return request

    def _with_turns(self, messages: Any, call_options: Mapping[str, Any]) -> ModelInputs:
        """Inputs with each message's token range, for labels, unless the template does not show them."""
        try:
            return self.processor(messages, return_turns=True, **call_options)
        except RequestError:  # any other fault of the row is raised again
            return self.processor(messages, **call_options)

    def _call_options(self, request: ChatRequest, config: GenerationConfig) -> dict[str, Any]:
        """The keywords for the processor's call: the row's own, over the job's."""
        options: dict[str, Any] = {"max_model_len": self._max_model_len, "overflow": self.options.overflow}
        options |= request.processor_options

        # A row that is only preprocessed may never be answered, unless it asks for an answer's length.
        expects_answer = self._purpose != "preprocess" or config.max_new_tokens is not None
        if expects_answer and self.readouts is None:
            options["max_model_len"] = prompt_limit(self._max_model_len, options["overflow"], config)

        rows_kwargs = request.processor_options.get("chat_template_kwargs", {})
        if isinstance(rows_kwargs, Mapping):  # the processor refuses anything else
            options["chat_template_kwargs"] = {**self.options.chat_template_kwargs, **rows_kwargs}
        return options


def _readouts(
    processor: MultiModalProcessor, options: JobOptions, purpose: str, backend: BackendSpec | None
) -> Labeller | Embedder | None:
    if options.labels is None and options.embedding is None:
        return None
    what = "labels" if options.labels else "vectors"
    if purpose == "preprocess" or (options.labels and options.embedding):
        raise OptionError(f"{what} cannot apply to this kind of job")
    if backend is not None and not backend.kind.gives_readouts:
        name = backend.kind.__name__.removesuffix("Backend").lower()
        raise OptionError(f"the {name} back end cannot give {what}; use mmproc's own engine")
    _refuse_generation_options(options.config)
    return (
        Embedder(processor, options.embedding) if options.embedding else Labeller(processor, options.labels)
    )


def _refuse_generation_options(config: GenerationConfig) -> None:
    if given := config.to_dict(diff=True):
        raise OptionError(f"{', '.join(given)} cannot apply, since labels and vectors are not generated")


def _with_text_as_prompt(row: Any) -> Any:
    """In a row to embed, `text` is another name for `prompt`, which the job leaves empty."""
    if not isinstance(row, dict) or row.get("text") is None or row.get("prompt") != "":
        return row
    return {name: value for name, value in row.items() if name != "text"} | {"prompt": row["text"]}


def _check_schema(config: GenerationConfig) -> None:
    with suppress(MissingDependencyError):  # the base install has no grammar library
        check_response_format(config.response_format)
