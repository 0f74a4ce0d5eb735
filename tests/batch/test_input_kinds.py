"""Every kind of input is killed in mid-job, resumed and preprocessed, and gives what plain rows give."""

import os
import subprocess
import sys

import pytest

from mmproc.batch import Shards, preprocess, read_results, run_batch
from tests.batch.helpers import SHORT, whole_lines
from tests.batch.input_kinds import COUNT, KINDS, pictures, write_input

# One process answers the plain rows, which imports all that a job needs. A fork of it dies for each kind.
KILLED_JOBS = """
import os, signal, sys
from pathlib import Path
from mmproc.batch import run_batch
from mmproc.batch.output.ledger import Ledger
from tests.batch.helpers import SHORT, line_count
from tests.batch.input_kinds import KINDS, pictures, write_input

def append_or_die(ledger, *line, append=Ledger.append):
    if line_count(ledger.path) == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    append(ledger, *line)

model, root = sys.argv[1], Path(sys.argv[2])
run_batch(model, [{"prompt": "What?", "image": each} for each in pictures()], root / "plain.jsonl", SHORT)
Ledger.append = append_or_die
for kind in KINDS:
    rows = write_input(kind, root)
    if os.fork() == 0:
        run_batch(model, rows, root / f"{kind}.jsonl", SHORT, prompt="What?", workers=1)
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
"""


@pytest.fixture(scope="module")
def root(model, tmp_path_factory, request):
    """Holds each kind of input, and the output of a job on it that was killed."""
    root = tmp_path_factory.mktemp("kinds")
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}  # OpenMP's threads do not survive a fork
    command = [sys.executable, "-c", KILLED_JOBS, model, root]
    subprocess.run(command, cwd=request.config.rootpath, env=one_thread, check=True)
    return root


@pytest.fixture(scope="module")
def expected(root):
    texts = read_results(root / "plain.jsonl")["text"].to_pylist()
    assert len(set(texts)) > 1
    return texts


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_job_resumes_and_the_input_can_be_preprocessed(model, root, expected, kind):
    rows, out = write_input(kind, root), root / f"{kind}.jsonl"
    kept = whole_lines(out)
    summary = run_batch(model, rows, out, SHORT, prompt="What?", workers=1)
    results = read_results(out)
    assert (summary.resumed, summary.succeeded) == (2, COUNT) and out.read_bytes().startswith(kept)
    assert results["text"].to_pylist() == expected

    preprocess(model, rows, root / f"{kind}-shards", prompt="What?", workers=1)
    shards = Shards(root / f"{kind}-shards")
    assert shards.ids == results["custom_id"].to_pylist()
    assert [inputs.items[0].pixels.tobytes() for inputs in shards] == [each.tobytes() for each in pictures()]
