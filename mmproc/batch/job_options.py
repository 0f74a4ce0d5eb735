"""The options that every kind of job takes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from mmproc import checks
from mmproc.checkpoint.hub import without_token
from mmproc.generation.engine_options import refuse_unknown
from mmproc.limits import Limits
from mmproc.media import MediaPolicy
from mmproc.processing.request import POLICIES
from mmproc.processor import MultiModalProcessor
from mmproc.protocols.config.generation_config import GenerationConfig
from mmproc.readouts.labels import checked_labels
from mmproc.readouts.retrieval import EmbedOptions

_CHECKS: Mapping[str, checks.Check] = {
    "workers": checks.count,
    "config": partial(checks.instance_or_default, kind=GenerationConfig),
    "queue_bytes": partial(checks.count, most=math.inf),
    "downloads_per_host": checks.count,
    "row_timeout": partial(checks.positive, most=math.inf),
    "max_model_len": checks.count,
    "overflow": partial(checks.choice, allowed=POLICIES),
    "chat_template_kwargs": checks.mapping,
    "labels": checked_labels,
    "embedding": partial(checks.instance_or_default, kind=EmbedOptions),
}


@dataclass(frozen=True)
class JobOptions:
    """How a job prepares its rows. docs/batch.md describes each option.

    A new one needs a line in `_CHECKS`, and one in `output/digests.py`: whether it shapes results.
    """

    workers: int
    config: GenerationConfig = field(default_factory=GenerationConfig)
    queue_bytes: int = 256 * 2**20
    downloads_per_host: int = 32
    row_timeout: float = 600
    max_model_len: int | None = None
    overflow: str = "error"
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    labels: tuple[str, ...] | None = None
    embedding: EmbedOptions | None = None
    """Set by `embed`."""
    processor: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """Keyword arguments for `MultiModalProcessor.from_pretrained`, which checks them. One may be a token."""

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], default_workers: int) -> Self:
        """Check a caller's keyword arguments, and sort them into the job's and the processor's.

        One that is None counts as not given.
        """
        refuse_unknown(keywords, job_option_names())
        own: dict[str, Any] = {"workers": max(1, default_workers)}
        processor = {}
        for name, value in keywords.items():
            if value is None:
                continue
            if name in _CHECKS:
                own[name] = _CHECKS[name](name, value)
            else:
                processor[name] = value
        return cls(**own, processor=processor)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "processor": without_token(self.processor)}

    @cached_property
    def limits(self) -> Limits:
        return checks.instance_or_default("limits", self.processor.get("limits"), Limits)

    def media_policy(self, base_dir: Path) -> MediaPolicy:
        """The job's policy. Relative paths start from `base_dir`, unless it names a folder of its own."""
        policy = checks.instance_or_default("media_policy", self.processor.get("media_policy"), MediaPolicy)
        return replace(policy, base_dir=base_dir) if policy.base_dir is None else policy


def job_option_names() -> list[str]:
    """The keywords that `JobOptions.from_keywords` takes."""
    return [*_CHECKS, *processor_option_names()]


def processor_option_names() -> list[str]:
    """The keywords that `MultiModalProcessor.from_pretrained` takes."""
    return [*checks.keywords(MultiModalProcessor.from_pretrained), *checks.keywords(MultiModalProcessor)]
