"""The options that say how a job's input becomes rows."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from mmproc import checks
from mmproc.errors import OptionError
from mmproc.media import choose_pages
from mmproc.processing.examples import CONVERSATION_FIELDS, has_system_message, is_empty

QUESTION_FIELDS = (*CONVERSATION_FIELDS, "body")
TEMPLATE_FIELD = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


@dataclass(frozen=True)
class RowOptions:
    """docs/batch.md describes each. They are in no option digest, since they change the rows' own."""

    prompt: str | None = None
    prompt_template: str | None = None
    system: str | None = None
    image_column: str | None = None
    video_column: str | None = None
    audio_column: str | None = None
    id_column: str | None = None
    keep: tuple[str, ...] = ()
    pages: Any = None
    dpi: float | None = None
    per: str | None = None
    every: float | None = None
    allow_text_only: bool = False
    plain_files: bool = False
    sheet: str | None = None
    hidden: str | None = None
    quotes: str | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Check those of a caller's keyword arguments that are row options. None counts as not given."""
        given = {name: keywords[name] for name in ROW_OPTIONS if keywords.get(name) is not None}
        for name, value in given.items():
            if name in ("allow_text_only", "plain_files"):
                checks.flag(name, value)
            elif name not in ("keep", "pages", "dpi", "every") and not isinstance(value, str):
                raise checks.refusal(name, "a string", value)
        if "prompt" in given and "prompt_template" in given:
            raise OptionError("give a prompt (--prompt) or a template (--prompt-template), not both")
        if "keep" in given:
            given["keep"] = _column_names(given["keep"])
        if "dpi" in given:
            given["dpi"] = float(checks.positive("dpi", given["dpi"]))
        if "per" in given:
            checks.choice("per", given["per"], allowed=("page", "file"))
        if "every" in given:
            given["every"] = float(checks.positive("every", given["every"]))
            if given["every"] < 0.001:
                raise checks.refusal("every", "at least 0.001 seconds", given["every"])
            if given.get("per") == "file":
                raise OptionError("--every cuts a file into several rows, which contradicts --per file")
        choose_pages(given.get("pages"), 1, clip=True)  # refuses a malformed one
        return cls(**given)

    @property
    def template_columns(self) -> list[str]:
        names = [match[1] for match in TEMPLATE_FIELD.finditer(self.prompt_template or "")]
        return [name for name in names if name is not None]

    @property
    def named_columns(self) -> list[str]:
        """Every column that an option names."""
        roles = [
            name
            for name in (self.image_column, self.video_column, self.audio_column, self.id_column)
            if name is not None
        ]
        return [*roles, *self.keep, *self.template_columns]

    @property
    def reads_columns(self) -> bool:
        return bool(self.named_columns) or self.prompt_template is not None

    def with_defaults(self, row: Any) -> Any:
        """The row with the job's prompt and system message, where it has none of its own."""
        if not isinstance(row, Mapping):
            return row
        if self.prompt is not None and all(row.get(name) is None for name in QUESTION_FIELDS):
            row = {**row, "prompt": self.prompt}
        return row if self.system is None else _with_system(row, self.system)

    def with_document_defaults(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """A row that has a `document`, with the job's `pages` and `dpi` where it has none of its own."""
        defaults = {"pages": self.pages, "dpi": self.dpi}
        wanted = [name for name, value in defaults.items() if value is not None and row.get(name) is None]
        return {**row, **{name: defaults[name] for name in wanted}}


ROW_OPTIONS = tuple(option.name for option in fields(RowOptions))


def _column_names(keep: Any) -> tuple[str, ...]:
    names = [name.strip() for name in keep.split(",")] if isinstance(keep, str) else keep
    names = list(names) if isinstance(names, Iterable) else [names]
    if not all(isinstance(name, str) and name for name in names):
        raise checks.refusal("keep", "names of columns, in a list or with commas between", keep)
    return tuple(dict.fromkeys(names))


def _with_system(row: Mapping[str, Any], system: str) -> Mapping[str, Any]:
    body, messages = row.get("body"), row.get("messages")
    if isinstance(body, Mapping) and "body" not in body:
        return {**row, "body": _with_system(body, system)}
    if isinstance(row.get("prompt"), str) and row.get("system") is not None:
        return row
    if not is_empty(row.get("system")) or has_system_message(row):
        return row
    if isinstance(messages, list | tuple):  # digests are of this spelling
        return {**row, "messages": [{"role": "system", "content": system}, *messages]} if messages else row
    return {**row, "system": system}
