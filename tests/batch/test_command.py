"""The real commands, in real processes, which are killed."""

import json
import os
import pty
import random
import signal
import tempfile
import time
from contextlib import suppress

import psutil
import pytest
from typer.testing import CliRunner

from mmproc import MultiModalProcessor
from mmproc.batch import Shards, Summary, preprocess, run_batch
from mmproc.cache import CacheClient
from mmproc.cli.app import app
from mmproc.errors import BatchError, OptionError
from tests.batch import helpers
from tests.batch.helpers import (
    SHORT,
    answers,
    chat,
    questions,
    run,
    started,
    whole_lines,
    write_rows,
)
from tests.support.waiting import FOREVER, wait_until


def small_disk(size):
    return f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}))"


def kill_after(lines, path, process, how, dice):
    """Signal the job a random moment after its output has this many lines, and see its workers go."""
    wait_until(lambda: helpers.line_count(path) >= lines, process)
    workers = psutil.Process(process.pid).children()
    time.sleep(dice.uniform(0, 0.02))
    process.send_signal(how)
    _, err = process.communicate()
    wait_until(lambda: helpers.all_ended(workers))
    assert "Traceback" not in err
    if how != signal.SIGKILL:
        assert process.returncode == 130 and "same command resumes" in err


@pytest.mark.slow
def test_a_job_stopped_in_every_way_loses_and_doubles_nothing(model, folder, gate):
    rows = [*questions(300), {"custom_id": "last", "prompt": "What?", "image": gate.url}]
    rows[7] = "{broken"
    path, out, dice = write_rows(folder / "in.jsonl", rows), folder / "out.jsonl", random.Random(0)
    command = [
        "batch",
        "--model",
        model,
        path,
        out,
        "--max-tokens",
        6,
        "--engine-options",
        '{"max_num_seqs": 4}',
    ]
    command += helpers.PATIENT

    full = run(*command, before=small_disk(9000))
    assert full.returncode == 1 and f"error: cannot write {out}" in full.stderr
    kept = out.read_bytes()
    assert kept == whole_lines(out) != b""
    for how in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        if (done := kept.count(b"\n")) < 300:
            with started(*command) as process:
                kill_after(min(done + dice.randrange(1, 60), 300), out, process, how, dice)
        assert out.read_bytes().startswith(kept)
        kept = whole_lines(out)

    gate.reached.clear()
    with started(*command) as process:
        wait_until(gate.reached.is_set, process)
        with pytest.raises(BatchError, match="another job"):
            run_batch(model, path, out, SHORT)
        gate.open.set()
        summary, progress = process.communicate()
    assert process.returncode == 3 and out.read_bytes().startswith(kept)
    assert "300 succeeded, 1 failed\n  invalid_json: 1\n" in summary and "for preprocessing" in summary
    assert "301/301 rows, 1 failed" in progress and "tokens/s" in progress and "\x1b" not in progress
    run_batch(model, path, folder / "clean.jsonl", SHORT)
    assert answers(out) == answers(folder / "clean.jsonl")


@pytest.mark.slow
def test_preprocessing_stopped_in_every_way_loses_and_doubles_nothing(model, folder, gate):
    rows = [*questions(600), {"custom_id": "last", "prompt": "What?", "image": gate.url}]
    out, dice = folder / "out", random.Random(1)
    command = ["preprocess", "--model", model, write_rows(folder / "in.jsonl", rows), out, "--workers", 1]
    command += helpers.PATIENT
    small_shards = (
        "from mmproc.batch.output import shards; shards._SHARD_ROWS = 7; shards._SHARD_SECONDS = 0.5"
    )

    full = run(*command, before=f"{small_shards}; {small_disk(20_000)}")
    assert full.returncode == 1 and "error: cannot write" in full.stderr
    for how in (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
        if (done := len(Shards(out))) < 600:
            with started(*command, before=small_shards) as process:
                kill_after(min(done + dice.randrange(1, 80), 600), out / "index.jsonl", process, how, dice)
    gate.open.set()
    assert run(*command).returncode == 0

    found, processor = Shards(out), MultiModalProcessor.from_pretrained(model)
    assert found.ids == [row["custom_id"] for row in rows]
    for row, inputs in zip(rows[:-1], found, strict=False):
        expected = processor(chat(row["prompt"], folder / row["image"]))
        assert inputs.input_ids.tolist() == expected.input_ids.tolist()
        assert inputs.items[0].pixels.tobytes() == expected.items[0].pixels.tobytes()


@pytest.mark.slow
def test_a_dry_run_and_preprocessing_need_no_torch_and_no_weights(model, folder, tmp_path):
    for name in ("torch", "llguidance"):
        (tmp_path / "absent" / name).mkdir(parents=True)
        (tmp_path / "absent" / name / "__init__.py").write_text("raise ImportError('not installed')")
    light = tmp_path / "model"
    light.mkdir()
    for name in set(os.listdir(model)) - {"model.safetensors"}:
        (light / name).symlink_to(os.path.join(model, name))
    bare = {"before": f"import sys; sys.path.insert(0, {str(tmp_path / 'absent')!r})", "cwd": folder}
    rows = [{"prompt": "Hi", "image": "0.png", "response_format": {"type": "json_object"}}, {"prompt": 1}]

    piped = "\n".join(map(json.dumps, rows))
    checked = run("batch", "--model", light, "-", "out.jsonl", "--dry-run", stdin=piped, **bare)
    tokens = MultiModalProcessor.from_pretrained(model).count_tokens(chat("Hi", folder / "0.png"))
    assert checked.returncode == 3 and not (folder / "out.jsonl").exists()
    assert (
        "line 2: prompt must be a string" in checked.stdout and f"\n{tokens} prompt tokens" in checked.stdout
    )

    assert run("preprocess", "--model", light, ".", "shards", "--prompt", "Hi", **bare).returncode == 0
    assert len(Shards(folder / "shards")[0]) == tokens
    refused = run("batch", "--model", light, "-", "out.jsonl", stdin=piped, **bare)
    assert refused.returncode == 1 and "'torch' extra" in refused.stderr


@pytest.mark.slow
def test_workers_share_a_cache_server(model, folder):
    with (
        tempfile.TemporaryDirectory() as short,  # a socket's path has a small limit
        started("cache", "serve", "--endpoint", endpoint := f"ipc://{short}/socket") as server,
    ):
        assert "serving" in server.stdout.readline()
        client = CacheClient(endpoint, timeout=FOREVER)
        preprocess(model, write_rows(folder / "in.jsonl", questions(3)), folder / "first", cache=client)
        assert client.stats()["hits"] == 0
        preprocess(model, folder / "in.jsonl", folder / "second", cache=client, workers=2)
        assert client.stats()["hits"] == 3


@pytest.mark.slow
def test_a_terminal_gets_a_bar(model, folder):
    ours, theirs = pty.openpty()
    command = ["batch", "--model", model, write_rows(folder / "in.jsonl", questions(3)), "--dry-run"]
    with started(*command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}):
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with EIO
            while more := terminal.read(4096):
                shown += more
    assert all(part in shown.decode() for part in ("━", "3/3 rows", "tokens/s", "0:00:00 left"))


@pytest.mark.parametrize(
    ("words", "address"),
    [
        ("in out", False),
        ("--ray in out", "local"),
        ("in out --ray", "local"),
        ("--ray --workers 2 in out", "local"),
        ("--ray auto in out", "auto"),
        ("in out --ray 127.0.0.1:6379", "127.0.0.1:6379"),
    ],
)
def test_the_ray_flag_takes_an_optional_address(monkeypatch, words, address):
    calls = []
    monkeypatch.setattr(
        "mmproc.batch.run_batch", lambda *a, **k: calls.append((a[1:3], k["ray"])) or Summary()
    )
    assert CliRunner().invoke(app, ["batch", "--model", "m", *words.split()]).exit_code == 0
    assert calls == [(("in", "out"), address)]


def test_a_chat_template_file_shapes_the_prompts(model, tmp_path):
    template = tmp_path / "bare.jinja"
    template.write_text("{% for message in messages %}Q: {{ message.content }}{% endfor %}", "utf-8-sig")
    rows = write_rows(tmp_path / "in.jsonl", [{"messages": [{"role": "user", "content": "Hi"}]}])
    command = ["preprocess", "--model", model, rows, tmp_path / "out", "--chat-template", template]
    assert CliRunner().invoke(app, list(map(str, command))).exit_code == 0
    [inputs] = Shards(tmp_path / "out")
    assert MultiModalProcessor.from_pretrained(model).tokenizer.decode(inputs.input_ids.tolist()) == "Q: Hi"


def test_quantization_reaches_the_engine(model, tmp_path):
    rows = write_rows(tmp_path / "in.jsonl", [{"prompt": "Hi"}])
    command = ["batch", "--model", model, rows, tmp_path / "out.jsonl", "--quantization", "int7"]
    error = CliRunner().invoke(app, list(map(str, command))).exception
    assert isinstance(error, OptionError) and "int7" in str(error)


@pytest.mark.parametrize(
    "flags",
    [
        ["--processor-options", '{"limits": {"max_frame": 1}}'],
        ["--processor-options", '{"prompt": "x"}'],
        ["--queue-size", "lots"],
    ],
)
def test_a_mistaken_flag_is_named(flags):
    result = CliRunner().invoke(app, ["preprocess", "--model", "m", "in", "out", *flags])
    assert isinstance(result.exception, OptionError) and flags[0] in str(result.exception)
