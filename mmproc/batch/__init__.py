"""Offline jobs over any number of rows, which survive bad rows and crashes.

The stages for Ray Data pipelines are in `mmproc.batch.ray_data`.
"""

from mmproc.batch.jobs import dry_run, embed, preprocess, run_batch
from mmproc.batch.output.results import read_results
from mmproc.batch.output.shards import Shards
from mmproc.batch.progress import Summary
from mmproc.batch.report import write_report

__all__ = ["Shards", "Summary", "dry_run", "embed", "preprocess", "read_results", "run_batch", "write_report"]
