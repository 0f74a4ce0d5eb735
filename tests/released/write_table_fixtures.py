"""Writes fixtures/ae4778e/. It is run against that commit, the release, and never against later code.

Copy tests/released/ into a checkout of that commit, and run `python -m tests.released.write_table_fixtures`.
"""

import io
import json
import shutil
import tarfile
import tempfile
from contextlib import chdir
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from mmproc import MultiModalProcessor
from tests.anymodel.strangers import stranger
from tests.batch.helpers import write_archive, write_rows
from tests.released import scenes, tables
from tests.support.checkpoints import write_files
from tests.support.families import FAMILIES

STORED = scenes.FIXTURES / tables.FOLDER
CAT = "../media/cat.png"


def write_inputs():
    pages = [Image.new("RGB", (200, 280), colour) for colour in ("red", "green", "blue")]
    pages[0].save(STORED / "report.pdf", save_all=True, append_images=pages[1:])
    picture = io.BytesIO()
    pages[0].save(picture, "PNG")
    write_archive(
        STORED / "zipped.zip", {"a.pdf": (STORED / "report.pdf").read_bytes(), "last.png": picture.getvalue()}
    )

    kept = {
        "id": ["cat", "report", "last"],
        "image": [CAT, "report.pdf", CAT],
        "price": [Decimal("1.50"), None, Decimal("3.00")],
        "seen": pa.array([1_700_000_000_123_456_789, 10**18, 0], pa.timestamp("ns", "Europe/Paris")),
        "span": [timedelta(days=2, microseconds=1), timedelta(0), None],
        "raw": [b"\xff\0", b"", None],
        "boxes": [[{"at": [1, 2], "day": date(2024, 2, 29)}], [], None],
    }
    pq.write_table(pa.table(kept), STORED / "kept.parquet")

    features = {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}, "image": {"_type": "Image"}}
    cell = {"bytes": picture.getvalue(), "path": None}
    labelled = pa.table({"id": ["one", "zero", "last"], "image": [cell] * 3, "label": [1, 0, 1]})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(labelled.replace_schema_metadata(metadata), STORED / "labelled.parquet")

    workbook = openpyxl.Workbook()
    workbook.active.append(["id", "image", "title", "day", "share"])
    for name in (7, "last"):
        workbook.active.append([name, CAT, "A cat", datetime(2024, 5, 1), 0.25])
    for cell, shown_as in {"A2": "000", "D2": "yyyy-mm-dd", "E2": "0%"}.items():
        workbook.active[cell].number_format = shown_as
    workbook.save(STORED / "dated.xlsx")

    (STORED / "prompted.csv").write_text(f"id,image,prompt\nown,{CAT},Which animal?\nlast,{CAT},\n")
    plain = [
        {"id": "pdf", "prompt": "Read it.", "image": "report.pdf"},
        {"id": "null", "prompt": "Hi", "image": None},
        {"id": "empty", "prompt": "Hi", "images": []},
        {"id": "document", "prompt": "Read it.", "document": "report.pdf", "pages": "2-3", "dpi": 20},
        {"id": "last", "prompt": "What is this?", "image": CAT},
    ]
    write_rows(STORED / "plain.jsonl", plain)


def write_checkpoints(scratch):
    for family in tables.SHARD_FAMILIES:
        if family in FAMILIES:
            write_files(FAMILIES[family](), scratch / family)
        else:
            shutil.copytree(
                stranger(family), scratch / family, ignore=shutil.ignore_patterns("*.safetensors")
            )
    with tarfile.open(STORED / "checkpoints.tar.xz", "w:xz") as archive:
        for path in sorted(scratch.glob("*/*")):
            member = tarfile.TarInfo(path.relative_to(scratch).as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)


def write_jobs(root):
    for name in tables.JOBS:
        with chdir(root):  # each answer names the model's path, so keep that relative
            assert not tables.answer(Path(), name).failed
        lines = (root / tables.FOLDER / f"{name}_answers.jsonl").read_bytes().splitlines(keepends=True)
        unfinished = ("last", "last.png", "report#page=3")
        finished = [line for line in lines if json.loads(line)["custom_id"] not in unfinished]
        (STORED / f"{name}_answers.jsonl").write_bytes(b"".join(finished))

    expected = {}
    for family in tables.SHARD_FAMILIES:
        assert not tables.write_shards(root, family).failed
        processor = MultiModalProcessor.from_pretrained(root / "checkpoints" / family, cache=False)
        expected[family] = tables.describe(processor(scenes.chat(scenes.image(root))))
    shutil.copytree(root / tables.FOLDER / "shards", STORED / "shards")
    (STORED / "shard_inputs.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    shutil.rmtree(STORED, ignore_errors=True)
    STORED.mkdir()
    write_inputs()
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as copy:
        write_checkpoints(Path(scratch))
        write_jobs(scenes.unpack(Path(copy)))
