import io
import json
import os
import pickle
import subprocess
import sys
import tarfile
import time
import zipfile
from contextlib import contextmanager

import psutil

from mmproc import GenerationConfig
from mmproc.batch.rows.inputs import open_rows
from mmproc.batch.rows.released import ReleasedRows
from mmproc.batch.rows.row_options import RowOptions
from mmproc.protocols.openai.responses import Failure

SHORT = GenerationConfig(max_new_tokens=6)
PATIENT = ["--processor-options", '{"limits": {"max_download_seconds": 1000}}']  # at the `gate` fixture
SCHEMA = {
    "type": "object",
    "properties": {"animal": {"enum": ["cat", "dog"]}, "asleep": {"type": "boolean"}},
    "required": ["animal", "asleep"],
    "additionalProperties": False,
}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def write_rows(path, rows):
    """Rows that are strings go in as they are."""
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


def write_xlsx(path, *sheets):
    import openpyxl

    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for grid in sheets:
        sheet = workbook.create_sheet()
        for cells in grid:
            sheet.append(cells)
    workbook.save(path)
    return path


def write_archive(path, files):
    """A zip or a tar, by its name, of the bytes in `files`, in their order."""
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w") as archive:
            for name, content in files.items():
                archive.writestr(name, content)
        return path
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def read(rows, **options):
    """The rows that a job makes of its input."""
    with open_rows(rows, RowOptions.from_keywords(options)) as source:
        return list(source)


def read_as_released(rows, **options):
    """The id and digest that ae4778e gave each row."""
    released = ReleasedRows()
    with open_rows(rows, RowOptions.from_keywords(options)) as source:
        readings = (next(released.of(row)) for row in source)
        return [(reading.id, reading.digest()) for reading in readings]


def value(row):
    """What a worker would get for the row, or its failure."""
    return row.payload if isinstance(row.payload, Failure) else pickle.loads(row.payload)


def questions(count):
    return [{"custom_id": f"q{n}", "prompt": f"Question {n}?", "image": f"{n % 3}.png"} for n in range(count)]


def chat(prompt, image=None):
    picture = [] if image is None else [{"type": "image", "image": image}]
    return [{"role": "user", "content": [*picture, {"type": "text", "text": prompt}]}]


def read_output(path):
    """The records by id, after checking that the lines are whole and that no id is there twice."""
    lines = path.read_bytes().splitlines(keepends=True)
    records = {record["custom_id"]: record for record in map(json.loads, lines)}
    assert len(records) == len(lines) and all(line.endswith(b"\n") for line in lines)
    return records


def answers(path):
    """What must not depend on how a job was run: each row's choices and usage, or its error."""
    return {
        name: record["error"] or {key: record["response"]["body"][key] for key in ("choices", "usage")}
        for name, record in read_output(path).items()
    }


def text_of(record):
    return record["response"]["body"]["choices"][0]["message"]["content"]


def whole_lines(path):
    data = path.read_bytes() if path.exists() else b""
    return data[: data.rfind(b"\n") + 1]


def line_count(path):
    return whole_lines(path).count(b"\n")


def all_ended(processes):
    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE or not process.is_running()
        except psutil.NoSuchProcess:
            return True

    return all(map(ended, processes))


@contextmanager
def started(*arguments, before="", **popen):
    """The real command in its own process, which first runs the Python statements `before`."""
    # A test run in the background inherits an ignored SIGINT.
    code = f"import signal; signal.signal(2, signal.default_int_handler)\n{before}\n"
    command = [sys.executable, "-c", code + "from mmproc.cli.app import main; main()", *map(str, arguments)]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **streams | popen) as process:
        try:
            yield process
        finally:
            process.kill()


def run(*arguments, stdin=None, **options):
    with started(*arguments, stdin=subprocess.PIPE, **options) as process:
        out, err = process.communicate(stdin)
    assert "Traceback" not in err, err
    return subprocess.CompletedProcess(arguments, process.returncode, out, err)


class Crash(str):
    """A path that, like a faulty decoder, kills the process that takes it up."""

    def __reduce__(self):
        return os._exit, (70,)


class Hang(str):
    def __reduce__(self):
        return time.sleep, (1000,)


class Dying:
    """A back end whose process dies whenever it is given a row. It adds a line to the file `log` first."""

    def __init__(self, model, options):
        self.log = options["log"]

    @classmethod
    def gpus(cls, options):
        return 1

    def add(self, request_id, row):
        with open(self.log, "a") as file:
            print("died", file=file)
        os._exit(70)
