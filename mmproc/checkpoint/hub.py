"""Fetches a checkpoint's small files from the Hugging Face hub, or finds them in its cache."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path, PurePosixPath
from typing import Any

from mmproc import checks
from mmproc.errors import CheckpointError, OptionError

_SMALL_FILES = (
    "config.json",
    "*_config.json",
    "chat_template.*",
    "tokenizer.*",
    "added_tokens.json",
    "special_tokens_map.json",
    "vocab.json",
    "merges.txt",
    "*.ttf",
    "modules.json",  # this and the next three are sentence-transformers'
    "config_sentence_transformers.json",
    "[0-9]_*/config.json",
    "additional_chat_templates/*.jinja",
)
_GATED_ADVICE = "If the model is gated or private, get access on its page, and set HF_TOKEN or pass token"


@dataclass(frozen=True)
class HubOptions:
    """Where a checkpoint's files are to come from, under the names that transformers uses."""

    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    subfolder: str | None = None
    local_files_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.token, str | bool | None):
            raise OptionError(f"token must be a string, true or false, got a {type(self.token).__name__}")
        if isinstance(self.token, str):
            token = self.token.strip()
            if not (token.isascii() and token.isprintable()):  # an HTTP library would print it in its error
                raise OptionError("token must be one line of ASCII text")
            object.__setattr__(self, "token", token or None)
        if not isinstance(self.cache_dir, str | os.PathLike | None):
            raise checks.refusal("cache_dir", "a folder", self.cache_dir)
        if self.cache_dir is not None:
            object.__setattr__(self, "cache_dir", os.path.expanduser(self.cache_dir))
        object.__setattr__(self, "subfolder", _subfolder(self.subfolder))
        checks.flag("local_files_only", self.local_files_only)

    def __getstate__(self) -> dict[str, Any]:
        return without_token(vars(self))

    def __deepcopy__(self, memo: Any) -> HubOptions:
        """A copy stays in this process, so it keeps the token."""
        return self

    @property
    def access(self) -> dict[str, Any]:
        """The keywords that the hub client and transformers both take."""
        return {"token": self.token, "cache_dir": self.cache_dir, "local_files_only": self.local_files_only}


HUB_OPTIONS = tuple(option.name for option in fields(HubOptions))


def without_token(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as a pickle may hold them. Whoever loads it uses their own `HF_TOKEN`."""
    return {**options, "token": None} if isinstance(options.get("token"), str) else dict(options)


def fetch_snapshot(repository: str, hub: HubOptions, patterns: Sequence[str] = _SMALL_FILES) -> Path:
    """The folder in the hub's cache that holds the repository's matching files. Its name is the commit."""
    from huggingface_hub import snapshot_download
    from tqdm import tqdm

    class Silent(tqdm):  # type: ignore[misc]
        """The files are small and mostly cached, so a bar would only flash at every start."""

        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **{**options, "disable": True})

    prefix = f"{hub.subfolder}/" if hub.subfolder else ""
    try:
        path = snapshot_download(
            repository,
            revision=hub.revision,
            allow_patterns=[prefix + pattern for pattern in patterns],
            ignore_patterns=[f"{prefix}*/*"],
            tqdm_class=Silent,
            **hub.access,
        )
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        # Offline, it calls a snapshot incomplete that has only the files which transformers needed.
        if incomplete := getattr(error, "snapshot_path", None):
            return Path(incomplete)
        raise CheckpointError(
            f"{repository} is not a folder, and the hub did not give it: {_cause(error)}"
        ) from error
    return Path(str(path))


def _cause(error: Exception) -> str:
    cause = " ".join(line for line in str(error).splitlines()[:3] if line)
    responses = [getattr(each, "response", None) for each in (error, error.__cause__)]
    is_denied = any(response is not None and response.status_code in (401, 403) for response in responses)
    return f"{cause} {_GATED_ADVICE}" if is_denied else cause


def _subfolder(value: Any) -> str | None:
    if value is None:
        return None
    if isinstance(value, str | os.PathLike):
        path = PurePosixPath(value)
        if not path.is_absolute() and ".." not in path.parts:
            return "/".join(path.parts) or None
    raise checks.refusal("subfolder", "a path within the checkpoint", value)
