"""Peak memory of batch jobs as the rows grow. Every row has its own picture, so that each cache fills."""

from __future__ import annotations

import base64
import io
import json
import os
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.harness import Settings, in_new_process, megabytes, peak_memory, print_table
from tests.support.checkpoints import tiny_checkpoint
from tests.support.media import photo


def write_rows(path: Path, count: int) -> None:
    picture = Image.fromarray(photo(400, 400))
    with path.open("w") as file:
        for number in range(count):
            top, left = divmod(number, 340)
            picture.crop((left, top, left + 56, top + 56)).save(jpeg := io.BytesIO(), "JPEG")
            url = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
            print(
                json.dumps({"custom_id": f"scan-{number}", "prompt": "What is it?", "image": url}), file=file
            )


def measure(command: str, model: Path, rows: Path, output: Path) -> tuple[int, int, int]:
    """The rows done, and the peak bytes of the job and of its worker."""
    from mmproc import GenerationConfig
    from mmproc.batch import preprocess, run_batch

    job = {"batch": run_batch, "preprocess": preprocess}[command]
    workers = [0]

    def watch() -> None:  # the system's own peak for a child starts from its parent's size
        while True:
            time.sleep(0.25)
            with suppress(psutil.Error):
                children = psutil.Process().children()
                workers.extend(c.memory_info().rss for c in children if "mmproc.worker" in str(c.cmdline()))

    threading.Thread(target=watch, daemon=True).start()
    summary = job(model, rows, output, config=GenerationConfig(max_new_tokens=2), workers=1)
    return summary.succeeded, peak_memory(), max(workers)


def write_table(path: Path, count: int) -> None:
    """A Parquet file of one row group, with 600 bytes of its own in each row's image."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    ids = [f"scan-{number}" for number in range(count)]
    images = [{"bytes": os.urandom(600)} for _ in ids]
    pq.write_table(pa.table({"id": ids, "image": images, "shelf": range(count)}), path)


def measure_table(table: Path, output: Path) -> int:
    """The peak bytes of a job's own work, with a fixed answer in place of workers and model."""
    from mmproc.batch.output.export import export_results
    from mmproc.batch.output.ledger import Ledger, resume
    from mmproc.batch.output.records import ANSWER_KIND, Stamp
    from mmproc.batch.rows.inputs import open_rows
    from mmproc.batch.rows.row_options import RowOptions

    options = RowOptions(prompt="What is it?", image_column="image", keep=("shelf",))
    response = {"body": {"choices": [{"message": {"content": "A scan."}, "finish_reason": "stop"}]}}
    ledger = Ledger(output, Stamp(ANSWER_KIND, "0", "0"), retry_failed=False)
    with open_rows(table, options) as source, resume(source, ledger) as remainder:
        ledger.begin()
        for row in remainder.rows or ():
            ledger.append(row, {"response": response})
    export_results(output, output.with_suffix(".results.parquet"))
    return peak_memory()


def run_tables(settings: Settings) -> None:
    lines = []
    for count in (1000, 10_000) if settings.quick else (30_000, 300_000):
        with tempfile.TemporaryDirectory() as folder:
            table = Path(folder, "in.parquet")
            in_new_process(write_table, table, count)
            peak = in_new_process(measure_table, table, Path(folder, "out.jsonl"))
            lines.append([f"{count:,}", megabytes(table.stat().st_size), megabytes(peak)])
    print_table("Batch jobs: Parquet in and out", ["Rows", "File", "Peak memory"], lines)


def run(settings: Settings) -> None:
    run_jobs(settings)
    run_tables(settings)


def run_jobs(settings: Settings) -> None:
    model = in_new_process(tiny_checkpoint, "qwen2_5_vl")
    table = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for count in (100, 1000) if settings.quick else (1000, 10_000, 30_000):
            write_rows(folder / "rows.jsonl", count)
            for command in ("batch", "preprocess"):
                output = folder / f"{command}-{count}"
                done, job, worker = in_new_process(measure, command, model, folder / "rows.jsonl", output)
                if done != count:
                    raise AssertionError(f"only {done} of {count} rows succeeded")
                table.append([f"`{command}`", f"{count:,}", megabytes(job), megabytes(worker)])
    table.sort(key=lambda row: row[0])
    print_table("Batch jobs: peak memory", ["Command", "Rows", "Job", "Worker"], table)
