"""Turns documents into Markdown, and says which pages not to trust. docs/convert.md is the manual."""

from mmproc.documents.job import ConversionSummary, convert

__all__ = ["ConversionSummary", "convert"]
