import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil

from mmproc import GenerationConfig

SHORT = GenerationConfig(max_new_tokens=6)
PATIENT = ["--processor-options", '{"limits": {"max_download_seconds": 1000}}']  # at the `gate` fixture


def write_rows(path, rows):
    """Rows that are strings go in as they are."""
    path.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return path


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


def wait_until(condition, process=None):
    """Waits for as long as it takes: the test's own time limit ends a hang."""
    while not condition():
        assert process is None or process.poll() is None or condition(), process.communicate()
        time.sleep(0.005)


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
