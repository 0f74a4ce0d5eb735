"""The digests of a job's options and model, by which a later run knows that it would give the same results.

Users' outputs hold these digests, so they must never change. That of the options is of the JSON of

    [generation options, max_model_len, overflow, chat_template_kwargs, processor options, later options]

The objects hold only options that are set, under their public names, which cannot change. The last is
left out when it is empty. So a new option moves no digest until someone sets it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from blake3 import blake3

from mmproc.batch.job_options import JobOptions
from mmproc.batch.rows.row import digest_of
from mmproc.checkpoint.files import Checkpoint

# Whether each option shapes a row's result. The others decide how quickly the row is done, or whether it
# fails, and may differ when a job resumes. Every generation option shapes results.
JOB_OPTIONS: Mapping[str, bool] = {
    "config": True,
    "max_model_len": True,
    "overflow": True,
    "chat_template_kwargs": True,
    "processor": True,
    "labels": True,
    "embedding": False,  # it counts once the checkpoint has filled in its defaults: `Embedder.digested`
    "workers": False,
    "queue_bytes": False,
    "downloads_per_host": False,
    "row_timeout": False,
}
PROCESSOR_OPTIONS: Mapping[str, bool] = {
    "mm_processor_kwargs": True,
    "video_backend": True,
    "apply_color_profile": True,
    "background": True,
    "fast_decode": True,
    "trust_control_tokens": True,
    "chat_template": True,
    "allow_damaged": True,
    "token": False,
    "cache_dir": False,
    "local_files_only": False,
    "cache": False,
    "num_threads": False,
    "limits": False,
    "limit_mm_per_prompt": False,
    "media_policy": False,
    "revision": False,  # this and the next three are in the model's own digest
    "subfolder": False,
    "adapter": False,
    "processor": False,
}
ENGINE_OPTIONS: Mapping[str, bool] = {
    "device": False,
    "dtype": False,  # so that a job can resume on another kind of device
    "max_model_len": False,  # it becomes the job's own, unless that is set
    "max_num_seqs": False,
    "max_step_tokens": False,
    "kv_cache_tokens": False,
    "vision_cache_bytes": False,
    "prefix_cache": False,
    "drafts": False,
    "accelerate": False,
    "quantization": False,  # like the type, it only rounds
    "reasoning_parser": False,  # a parser is an object, with no stable encoding
    "tool_parser": False,
}
_LISTED_BY_POSITION = ("config", "max_model_len", "overflow", "chat_template_kwargs", "processor")

_MODEL_FILE = re.compile(r".*config\.json|(tokenizer|chat_template)\..*|.*\.(safetensors|bin)")
_OTHER_MODEL_FILE = re.compile(r"(vocab|added_tokens|special_tokens_map|.*\.index)\.json|merges\.txt")
_HUB_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40}(/.+)?)$")  # a commit, and perhaps a subfolder
_PROBES, _PROBE_BYTES = 256, 2**14  # a large file is sampled evenly, 4 MiB in all


def option_digest(options: JobOptions, engine_options: Mapping[str, Any]) -> str:
    """Eight hex digits that depend on the options that shape results, and on no others."""
    encoded: list[Any] = [
        options.config.to_dict(diff=True),
        options.max_model_len,
        options.overflow,
        options.chat_template_kwargs,
        _shaping(options.processor, PROCESSOR_OPTIONS),
    ]
    later = _shaping(_other_job_options(options), JOB_OPTIONS) | _shaping(engine_options, ENGINE_OPTIONS)
    if later:
        encoded.append(later)
    return digest_of(encoded)[:8]


def _other_job_options(options: JobOptions) -> dict[str, Any]:
    """The job's options that have no position of their own in the list, and differ from their defaults."""
    return {
        option.name: getattr(options, option.name)
        for option in fields(options)
        if option.name not in _LISTED_BY_POSITION and getattr(options, option.name) != option.default
    }


def _shaping(options: Mapping[str, Any], declared: Mapping[str, bool]) -> dict[str, Any]:
    """Those that are set and shape results. An undeclared one counts, which errs on the safe side."""
    return {name: value for name, value in options.items() if value is not None and declared.get(name, True)}


def model_digest(checkpoint: Checkpoint) -> str:
    """A hub model is known by its commit, and a folder by its contents, wherever it lies.

    An adapter and borrowed processor files count too. Large files are sampled, so a small change may
    not show here: `provenance.py` finds that, from all of `model_files`.
    """
    digest = blake3()
    for folder in checkpoint.folders:
        _add_folder(digest, folder)
    return digest.hexdigest(4)


def model_files(checkpoint: Checkpoint) -> list[Path]:
    """The weights, configs and vocabulary. A hub model has none here, since its commit says it all."""
    return [
        path
        for folder in checkpoint.folders
        if not _HUB_SNAPSHOT.search(folder.as_posix())
        for path in sorted(folder.iterdir())
        if (_MODEL_FILE.fullmatch(path.name) or _OTHER_MODEL_FILE.fullmatch(path.name)) and path.is_file()
    ]


def _add_folder(digest: blake3, folder: Path) -> None:
    if in_snapshot := _HUB_SNAPSHOT.search(folder.as_posix()):  # its weights may not be downloaded yet
        digest.update(in_snapshot[1].encode())
        return
    for path in sorted(folder.iterdir()):
        if _MODEL_FILE.fullmatch(path.name) and path.is_file():
            size = path.stat().st_size
            digest.update(f"{path.name} {size}".encode(errors="replace"))
            with path.open("rb") as file:
                for offset in range(0, size, max(_PROBE_BYTES, size // _PROBES)):
                    file.seek(offset)
                    digest.update(file.read(_PROBE_BYTES))
