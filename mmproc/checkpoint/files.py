"""A checkpoint's small files: configs, tokenizer and chat template. Never weights, never remote code."""

from __future__ import annotations

import json
import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mmproc.checkpoint.hub import HubOptions, fetch_snapshot
from mmproc.errors import CheckpointError, OptionError

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
ADAPTER_CONFIG = "adapter_config.json"
_MODEL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_ADVICE = "give the base as the model, and this as the adapter (--adapter)"
FINE_TUNE_OPTIONS = ("adapter", "processor")
"""The keywords of `Checkpoint.open` that each name a further hub id or folder."""
BORROWING_ADVICE = "a fine-tune can borrow its base's with processor=BASE, or --processor BASE"
_FILES_THAT_NAME_A_PROCESSOR = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "tokenizer_config.json",
    "config.json",
)
# A processor's files are of three kinds. Those of one kind are all read from one place.
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "merges.txt")
_MEDIA_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")


@dataclass(frozen=True)
class Checkpoint:
    """A model's files. Those of a fine-tune may lie in several places."""

    name: str
    """The hub id or folder that was given as the model."""
    base: Location
    """Where config.json and the weights are."""
    adapter: Location | None = None
    """A PEFT adapter to merge into the weights."""
    borrowed: Location | None = None
    """Where processor files are borrowed from."""

    @classmethod
    def open(
        cls,
        model: str | os.PathLike[str],
        revision: str | None = None,
        *,
        adapter: str | os.PathLike[str] | None = None,
        processor: str | os.PathLike[str] | None = None,
        **hub_options: Any,
    ) -> Checkpoint:
        """Find a folder, or fetch a hub repository's small files. `model` may be an adapter.

        The other keywords are those of `HubOptions`, of which `revision` and `subfolder` are `model`'s alone.
        """
        given = Location.find("model", model, HubOptions(revision, **hub_options))
        access = replace(given.hub, revision=None, subfolder=None)
        if not _is_adapter(given):
            base = given
            tuned = None if adapter is None else Location.find("adapter", adapter, access)
        elif adapter is None:
            base, tuned = _find_base(given), given
        else:
            raise OptionError(f"{given} is itself an adapter; with another adapter, the model is its base")
        borrowed = None if processor is None else Location.find("processor", processor, access)

        if not isinstance(base.json("config.json").get("model_type"), str):
            raise CheckpointError(f"{base} has no config.json that names a model_type")
        if tuned and not tuned.has(ADAPTER_CONFIG):
            raise CheckpointError(f"{tuned} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
        if borrowed and not borrowed.has(*_VOCABULARY_FILES, *_MEDIA_FILES):
            raise CheckpointError(f"{borrowed} has no processor files to lend")
        return cls(given.name, base, tuned, borrowed)

    @property
    def folder(self) -> Path:
        """The folder of config.json."""
        return self.base.folder

    @property
    def folders(self) -> list[Path]:
        """Every folder that the checkpoint draws on, beginning with `folder`."""
        return [location.folder for location in (self.base, self.adapter, self.borrowed) if location]

    def pretrained_arguments(self) -> tuple[str, dict[str, Any]]:
        """The name and keywords with which transformers' `from_pretrained` finds the base's weights."""
        return self.base.pretrained_arguments()

    def location_of(self, filename: str) -> Location:
        """The location from which a file is read, whether or not it has that file."""
        if filename in (*_VOCABULARY_FILES, *_TOKENIZER_SETTINGS):
            return self._first_with(*_VOCABULARY_FILES)
        if filename in _MEDIA_FILES:
            return self._first_with(*_MEDIA_FILES)
        if filename in _TEMPLATE_FILES:
            return self._first_with(*_TEMPLATE_FILES)
        if filename in ("config.json", "generation_config.json"):
            return self.base
        return self._first_with(filename)

    def _first_with(self, *filenames: str) -> Location:
        if self.adapter is None and self.borrowed is None:
            return self.base
        return next((each for each in self._processor_locations if each.has(*filenames)), self.base)

    @cached_property
    def _processor_locations(self) -> list[Location]:
        """In order of precedence. Borrowed files complete a partial processor, or replace a whole one."""
        own = [self.adapter, self.base] if self.adapter else [self.base]
        if self.borrowed is None:
            return own
        is_whole = all(any(each.has(*kind) for each in own) for kind in (_VOCABULARY_FILES, _MEDIA_FILES))
        return [self.borrowed, *own] if is_whole else [*own, self.borrowed]

    def path(self, filename: str) -> Path:
        """Where a file is, if the checkpoint has it."""
        return self.location_of(filename).folder / filename

    def text(self, filename: str) -> str | None:
        """A file's text, or None if the checkpoint has no such file."""
        return self.location_of(filename).text(filename)

    def json(self, filename: str) -> dict[str, Any]:
        """A JSON file's object, or an empty one if the checkpoint has no such file."""
        return self.location_of(filename).json(filename)

    @cached_property
    def config(self) -> dict[str, Any]:
        """config.json."""
        return self.json("config.json")

    @property
    def model_type(self) -> str:
        return str(self.config["model_type"])

    @cached_property
    def class_names(self) -> tuple[str, ...]:
        """The architectures and then the processor class that the checkpoint names."""
        architectures = self.config.get("architectures") or []
        for filename in _FILES_THAT_NAME_A_PROCESSOR:
            if processor_class := self.json(filename).get("processor_class"):
                return (*architectures, processor_class)
        return tuple(architectures)

    def model_setting(self, name: str) -> Any:
        """A language-model setting, which config.json has at its top level or under `text_config`.

        A model that also speaks has that inside the config of its *thinker*, the part that writes.
        """
        writer = self.config.get("thinker_config") or self.config
        value = (writer.get("text_config") or {}).get(name)
        return self.config.get(name) if value is None else value

    def audio_config(self) -> dict[str, Any]:
        """The feature extractor's settings. Older checkpoints have them in one file with the images'."""
        saved = self.json("processor_config.json")
        settings = saved.get("feature_extractor") or saved.get("audio_processor")
        settings = settings or self.json("preprocessor_config.json")
        return {name: value for name, value in settings.items() if value is not None}

    def media_config(self, modality: str) -> dict[str, Any]:
        """The settings for "image" or "video", from the first file that transformers would take them from."""
        settings = self.json("processor_config.json").get(f"{modality}_processor")
        if not settings and modality == "video":
            settings = self.json("video_preprocessor_config.json")
        settings = settings or self.json("preprocessor_config.json")
        if not settings and modality == "video":
            return self.media_config("image")
        if not settings:
            raise CheckpointError(f"{self.name} has no preprocessor_config.json; {BORROWING_ADVICE}")
        return {name: value for name, value in settings.items() if value is not None}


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


def _is_adapter(location: Location) -> bool:
    """Whether it is an adapter alone. A whole model with one beside it is left for transformers to load."""
    if not location.has(ADAPTER_CONFIG):
        return False
    may_have_weights = location.commit is not None or location.has(*_MODEL_WEIGHTS)
    return not (location.has("config.json") and may_have_weights)


def _find_base(adapter: Location) -> Location:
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
