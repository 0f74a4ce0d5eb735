"""Turns what went wrong with one request into its last output."""

from __future__ import annotations

from collections.abc import Hashable

from mmproc.errors import GenerationError, MMProcError
from mmproc.generation.events import StepOutput
from mmproc.protocols.results import GenerationResult


def as_mmproc_error(error: Exception) -> MMProcError:
    """The error itself if it is one of mmproc's, and else a `GenerationError` that names it."""
    if isinstance(error, MMProcError):
        return error
    return GenerationError(f"generation failed with {type(error).__name__}: {error}")


def failed_output(request_id: Hashable, error: MMProcError) -> StepOutput:
    """The output that ends a request with this error."""
    return StepOutput(request_id, "", GenerationResult.failure(request_id, error))
