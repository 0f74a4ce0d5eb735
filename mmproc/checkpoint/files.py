"""A checkpoint's small files: configs, tokenizer and chat template. Never weights, never remote code."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from mmproc.checkpoint.hub import HubOptions
from mmproc.checkpoint.location import ADAPTER_CONFIG, Location, find_base, is_adapter
from mmproc.errors import CheckpointError, OptionError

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
    lender: Location | None = None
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
        if not is_adapter(given):
            base = given
            tuned = None if adapter is None else Location.find("adapter", adapter, access)
        elif adapter is None:
            base, tuned = find_base(given), given
        else:
            raise OptionError(f"{given} is itself an adapter; with another adapter, the model is its base")
        lender = None if processor is None else Location.find("processor", processor, access)

        if not isinstance(base.json("config.json").get("model_type"), str):
            raise CheckpointError(f"{base} has no config.json that names a model_type")
        if tuned and not tuned.has(ADAPTER_CONFIG):
            raise CheckpointError(f"{tuned} is not a PEFT adapter: it has no {ADAPTER_CONFIG}")
        if lender and not lender.has(*_VOCABULARY_FILES, *_MEDIA_FILES):
            raise CheckpointError(f"{lender} has no processor files to lend")
        return cls(given.name, base, tuned, lender)

    @property
    def folder(self) -> Path:
        """The folder of config.json."""
        return self.base.folder

    @property
    def folders(self) -> list[Path]:
        """Every folder that the checkpoint draws on, beginning with `folder`."""
        return [location.folder for location in (self.base, self.adapter, self.lender) if location]

    def pretrained_arguments(self) -> tuple[str, dict[str, Any]]:
        """The name and keywords with which transformers' `from_pretrained` finds the base's weights."""
        return self.base.pretrained_arguments()

    def location_of(self, filename: str) -> Location:
        """The place from which a file is read, whether or not it has that file."""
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
        if self.adapter is None and self.lender is None:
            return self.base
        return next((each for each in self._processor_locations if each.has(*filenames)), self.base)

    @cached_property
    def _processor_locations(self) -> list[Location]:
        """In order of precedence. A lender fills the gaps of a partial processor, or replaces a whole one."""
        own = [self.adapter, self.base] if self.adapter else [self.base]
        if self.lender is None:
            return own
        is_whole = all(any(each.has(*kind) for each in own) for kind in (_VOCABULARY_FILES, _MEDIA_FILES))
        return [self.lender, *own] if is_whole else [*own, self.lender]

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
        """A language-model setting, which config.json has at its top level or under `text_config`."""
        value = (self.config.get("text_config") or {}).get(name)
        return self.config.get(name) if value is None else value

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
