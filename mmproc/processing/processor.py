"""Moved to `mmproc.processor`."""

from mmproc.processor import MultiModalProcessor

__all__ = ["MultiModalProcessor"]
