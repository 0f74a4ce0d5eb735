"""Finds the files that a folder's path or a hub id stands for, and the model behind a PEFT adapter."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmproc.checkpoint.hub import HubOptions, fetch_snapshot
from mmproc.errors import CheckpointError, OptionError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


@dataclass(frozen=True)
class Location:
    """`name` is the hub id or folder as given, and `folder` is where its small files are on this machine."""

    name: str
    folder: Path
    hub: HubOptions
    commit: str | None
    """The commit of a hub repository; None for a folder."""

    @classmethod
    def find(cls, option: str, value: str | os.PathLike[str], hub: HubOptions) -> Location:
        """Find a folder, or fetch a hub repository's small files. `option` names the value in errors."""
        if not isinstance(value, str | os.PathLike) or not os.fspath(value):
            raise OptionError(f"{option} must be a hub id or a folder, got {value!r}")
        name = os.fspath(value)
        folder = Path(os.path.expanduser(name))
        commit = None
        if os.path.isdir(folder):
            if hub.revision is not None:
                raise OptionError(f"revision applies to a hub id, and {name} is a folder")
        elif os.path.exists(folder):
            raise CheckpointError(f"{name} is a file; give the checkpoint's folder")
        elif isinstance(value, str) and _HUB_ID.fullmatch(name):
            folder = fetch_snapshot(name, hub)
            commit = folder.name
        else:
            raise CheckpointError(f"no checkpoint folder at {name}")
        return cls(name, folder.absolute() / (hub.subfolder or ""), hub, commit)

    def __str__(self) -> str:
        return f"the subfolder {self.hub.subfolder} of {self.name}" if self.hub.subfolder else self.name

    def has(self, *patterns: str) -> bool:
        """Whether a file's name matches any of the glob patterns."""
        return any(path.is_file() for pattern in patterns for path in self.folder.glob(pattern))

    def text(self, filename: str) -> str | None:
        """A file's text, or None if there is no such file."""
        try:
            return (self.folder / filename).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, ValueError) as error:
            raise CheckpointError(f"cannot read {filename} of {self.name}: {error}") from None

    def json(self, filename: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if there is no such file."""
        text = self.text(filename)
        try:
            value = {} if text is None else json.loads(text)
        except ValueError as error:
            raise CheckpointError(f"{filename} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(value, dict):
            raise CheckpointError(f"{filename} of {self.name} must hold a JSON object")
        return value

    def pretrained_arguments(self) -> tuple[str, dict[str, Any]]:
        """The name and keywords with which transformers' `from_pretrained` finds these very files."""
        if self.commit is None:
            return str(self.folder), {}
        return self.name, {"revision": self.commit, "subfolder": self.hub.subfolder or "", **self.hub.access}


ADAPTER_CONFIG = "adapter_config.json"
_MODEL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADVICE = "give the base as the model, and this as the adapter (--adapter)"


def is_adapter(location: Location) -> bool:
    """Whether it is an adapter alone. A whole model with one beside it is left for transformers to load."""
    if not location.has(ADAPTER_CONFIG):
        return False
    may_have_weights = location.commit is not None or location.has(*_MODEL_WEIGHTS)
    return not (location.has("config.json") and may_have_weights)


def find_base(adapter: Location) -> Location:
    """The model that the adapter's config names, at the revision that it names."""
    config = adapter.json(ADAPTER_CONFIG)
    name = config.get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        raise CheckpointError(f"{adapter} is an adapter that names no base model; {_ADVICE}")
    revision = None if os.path.isdir(name) else config.get("revision")
    try:
        return Location.find("the base", name, replace(adapter.hub, revision=revision, subfolder=None))
    except CheckpointError as error:
        raise CheckpointError(
            f"cannot find the base of the adapter {adapter} ({error}); {_ADVICE}"
        ) from error
