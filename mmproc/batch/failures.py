"""Why a row has no result, as plain data that crosses processes."""

from __future__ import annotations

from typing import NamedTuple

from mmproc import errors

_CODES: tuple[tuple[type[Exception], str], ...] = (  # subclasses before their bases
    (errors.ContextLengthError, "context_length_exceeded"),
    (errors.LimitError, "limit_exceeded"),
    (errors.PolicyError, "media_forbidden"),
    (errors.SourceError, "media_unavailable"),
    (errors.UuidError, "media_unavailable"),
    (errors.MediaError, "media_undecodable"),
    (errors.MissingDependencyError, "missing_dependency"),
    (errors.GenerationError, "generation_failed"),
    (errors.MMProcError, "invalid_request"),
)


class Failure(NamedTuple):
    """`code` is the kind of error, and `message` names the cause."""

    code: str
    message: str

    @classmethod
    def of(cls, error: Exception) -> Failure:
        for kind, code in _CODES:
            if isinstance(error, kind):
                return cls(code, str(error))
        return cls("internal_error", f"{type(error).__name__}: {error}")
