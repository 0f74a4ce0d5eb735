"""The dict interface that a serving engine calls."""

from mmproc.serving.arrays import grid_tokens
from mmproc.serving.requests import RequestProcessor

__all__ = ["RequestProcessor", "grid_tokens"]
