"""The digest of a model, by which a later run knows that it has the one that started the job."""

from __future__ import annotations

import re
from pathlib import Path

from blake3 import blake3

from mmproc.checkpoint.files import Checkpoint

_MODEL_FILE = re.compile(r".*config\.json|(tokenizer|chat_template)\..*|.*\.(safetensors|bin)")
_OTHER_MODEL_FILE = re.compile(r"(vocab|added_tokens|special_tokens_map|.*\.index)\.json|merges\.txt")
_HUB_SNAPSHOT = re.compile(r"/snapshots/([0-9a-f]{40}(/.+)?)$")  # a commit, and perhaps a subfolder
_PROBES, _PROBE_BYTES = 256, 2**14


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
