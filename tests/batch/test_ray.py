"""A real local Ray, which each test's own process starts on loopback."""

import ipaddress
import json
import os
import socket
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

from mmproc.batch import read_results, run_batch
from mmproc.batch.rows.row import Row
from mmproc.errors import BatchError
from tests.batch import helpers
from tests.batch.helpers import SHORT, answers, line_count, questions, read_output, started
from tests.media.pdfs import greys
from tests.support.waiting import wait_until


def titled(processes, words):
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if words in " ".join(process.cmdline()):
                found.append(process)
    return found


def assert_confined(processes):
    """Ray runs, listens only on loopback, and lacks the process that would ask a cloud where it is."""
    listening = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            listening += [c.laddr.ip for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert titled(processes, "raylet") and titled(processes, "gcs_server") and listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening
    assert not titled(processes, "dashboard.py")


@pytest.mark.slow
def test_a_job_on_ray_resumes_survives_killed_workers_and_gives_the_local_answers(model, folder, gate):
    rows = [*questions(60), {"custom_id": "last", "prompt": "What?", "image": gate.url}]
    rows[20:24] = [
        "{broken",
        {"prompt": "What?", "image": "absent.png"},
        {"prompt": "What?", "video": "clip.mp4", "temperature": 1.5, "seed": 1, "n": 2},
        {"custom_id": "q0", "prompt": "Again?"},
    ]
    path, out = helpers.write_rows(folder / "in.jsonl", rows), folder / "out.jsonl"
    gate.open.set()
    run_batch(model, path, folder / "local.jsonl", SHORT)
    out.write_bytes((folder / "local.jsonl").read_bytes()[:3000])
    kept = helpers.whole_lines(out)
    gate.open.clear()
    gate.reached.clear()

    command = ["batch", "--model", model, "--ray", path, out, "--max-tokens", 6, "--workers", 1]
    with started(*command, *helpers.PATIENT) as job:
        wait_until(lambda: gate.reached.is_set() and line_count(out) > kept.count(b"\n"), job)
        family = psutil.Process(job.pid).children(recursive=True)
        assert_confined(family)
        for stage in ("Preprocess", "Generate"):
            [actor] = titled(family, f"ray::MapWorker(MapBatches({stage}))")
            actor.kill()
        gate.open.set()
        summary, errors = job.communicate()
    assert job.returncode == 3 and "58 succeeded, 3 failed" in summary, errors
    assert "constructor arguments" not in errors and "LOG_LEVEL" not in errors
    assert out.read_bytes().startswith(kept)
    assert answers(out) == answers(folder / "local.jsonl")
    wait_until(lambda: helpers.all_ended(family))


PIPELINE = """
import json, signal, sys
from pathlib import Path
import ray
from mmproc import GenerationConfig, MMProcError
from mmproc.batch.ray_data import answer_stage, generate_stage, preprocess_stage
from mmproc.batch.rows.tables.records import row_of_record
from mmproc.batch.ray_data.connection import connected
from mmproc.batch import run_batch
from mmproc.backends.base import BackendSpec
from tests.batch.helpers import SHORT, Crash, Dying, chat

model, folder = sys.argv[1:]
signal.signal(signal.SIGTERM, lambda *_: print("our own handler"))
with connected(True):
    signal.raise_signal(signal.SIGTERM)
    records = [
        {"name": "picture", "messages": chat("What?", f"{folder}/0.png")},
        {"name": "missing", "messages": chat("What?", f"{folder}/absent.png")},
        {"name": "text", "messages": chat("Hi")},
        {"name": "crash", "messages": chat("Hi")},
    ]
    to_row = lambda r: {"prompt": Crash()} if r["name"] == "crash" else row_of_record(r)
    dataset = ray.data.from_items(records)
    prepared = preprocess_stage(dataset, model, to_row=to_row, drop=["messages"], workers=1)
    answered = generate_stage(prepared, model, GenerationConfig(max_new_tokens=6)).take_all()
    try:
        run_batch(model, [{"prompt": "Hi"}], f"{folder}/no.jsonl", ray=True, workers=1, dtype="float7")
    except MMProcError as error:
        refusal = str(error)
    options = {"prompt": "What?", "keep": "txt", "subfolder": Path(model).name, "ray": True, "workers": 1}
    run_batch(Path(model).parent, f"{folder}/in.zip", f"{folder}/zip.jsonl", SHORT, **options)
    try:
        answer_stage(prepared, model, BackendSpec(Dying, {"log": f"{folder}/deaths"})).take_all()
    except ray.exceptions.RayActorError:
        print("gave up")
with open(f"{folder}/result.json", "w") as file:
    json.dump([answered, refusal], file)
"""


@pytest.mark.slow
def test_the_stages_fit_in_a_pipeline_of_ones_own(model, folder, request):
    files = {"a.pdf": greys(2), "a.txt": b"Pages", "b.png": (folder / "0.png").read_bytes()}
    helpers.write_archive(folder / "in.zip", files)
    command = [sys.executable, "-c", PIPELINE, model, folder]
    ran = subprocess.run(command, cwd=request.config.rootpath, capture_output=True, text=True)
    assert ran.returncode == 0 and "Traceback" not in ran.stdout + ran.stderr, ran.stdout + ran.stderr
    assert "our own handler" in ran.stdout
    answered, refusal = json.loads((folder / "result.json").read_text())
    found = {record["name"]: record for record in answered}

    rows = [{"id": "picture", "prompt": "What?", "image": folder / "0.png"}, {"id": "text", "prompt": "Hi"}]
    run_batch(model, rows, folder / "local.jsonl", SHORT)
    for name, record in read_output(folder / "local.jsonl").items():
        assert (found[name]["text"], found[name]["error"]) == (helpers.text_of(record), None)
    assert found["missing"]["text"] is None and "absent.png" in found["missing"]["error"]
    assert found["crash"]["error_code"] == "worker_crashed"
    assert not {"inputs", "messages"} & found["text"].keys()
    assert "float7" in refusal and "\n" not in refusal
    assert "gave up" in ran.stdout and 1 < line_count(folder / "deaths") <= 4

    run_batch(model, folder / "in.zip", folder / "local-zip.jsonl", SHORT, prompt="What?", keep="txt")
    on_ray = read_results(folder / "zip.jsonl")
    assert on_ray.equals(read_results(folder / "local-zip.jsonl"))
    assert on_ray["txt"].to_pylist() == ["Pages", "Pages", None] and not any(on_ray["error"].to_pylist())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ray_constants.ENABLE_RAY_CLUSTER", "node.Node.start_api_server"])
def test_a_ray_that_cannot_be_kept_on_loopback_is_not_started(model, tmp_path, monkeypatch, name):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.delattr(f"ray._private.{name}")
    with pytest.raises(BatchError, match=r"on loopback .*start Ray yourself"):
        run_batch(model, [{"prompt": "Hi"}], tmp_path / "out.jsonl", ray=True)


def test_a_local_ray_stays_on_this_machine_and_leaves_nothing_behind(monkeypatch):
    import ray
    from ray._private import ray_constants
    from ray._private.node import Node

    from mmproc.batch.ray_data import connection

    def settings():
        variable = os.environ.get(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR)
        return variable, ray_constants.ENABLE_RAY_CLUSTER, Node.start_api_server

    monkeypatch.setattr(connection, "_silence_ray_data", lambda: None)  # it would outlast us
    before, others = settings(), set(psutil.Process().children(recursive=True))
    with connection.connected(True):
        workers_address = ray.get(ray.remote(lambda: ray.util.get_node_ip_address()).remote())
        assert [node["NodeManagerAddress"] for node in ray.nodes()] == [workers_address] == ["127.0.0.1"]
        family = set(psutil.Process().children(recursive=True)) - others
        assert_confined(family)
    assert settings() == before
    wait_until(lambda: helpers.all_ended(family))


def test_the_spool_holds_a_shared_document_once(tmp_path):
    from mmproc.batch.ray_data import job

    first, second = os.urandom(2**20), os.urandom(2**20)
    documents = [None, *[first] * 20, *[second] * 3, None]
    rows = [Row(str(line), line, "", b"row", document=each) for line, each in enumerate(documents)]
    offsets, count = job._write_spool(path := tmp_path / "spool", iter(rows))
    assert count == len(rows) and path.stat().st_size < 2.1 * 2**20
    records = [record for at in offsets for record in job._read_batch(path, at)[0].to_pylist()]
    assert list(map(job._row_of, records)) == rows


@pytest.mark.slow
def test_an_address_with_no_cluster_is_refused(model, tmp_path):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))  # and never listens
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        with pytest.raises(BatchError, match=f"cannot connect to Ray .{address}.*refused"):
            run_batch(model, [{"prompt": "Hi"}], tmp_path / "out.jsonl", ray=address)
