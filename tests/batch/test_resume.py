"""Running a job again: what is kept, what is redone and what is refused."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from mmproc.batch import run_batch
from mmproc.batch.output.ledger import Ledger
from mmproc.batch.output.records import Stamp
from mmproc.batch.rows.row import Row
from mmproc.errors import BatchError
from mmproc.protocols.openai.responses import Failure
from tests.batch.helpers import SHORT, answers, questions, read_output, whole_lines, write_rows

STAMP = Stamp("batch_req", "aa", "bb")
ROWS = [Row("a", 1, "01"), Row("猫\u2028", 2, "02"), Row("c", 3, "03")]


def finish(path, retry_failed=False):
    with Ledger(path, STAMP, retry_failed) as ledger:
        rows = list(ledger.pending(ROWS))
        ledger.begin()
        for row in rows:
            ledger.append(row, {}, Failure("timeout", "slow") if row.id == "c" else None)
    return path.read_bytes()


def test_a_file_cut_at_any_byte_is_completed(tmp_path):
    whole = finish(tmp_path / "out")
    assert len(whole.decode().splitlines()) == 3
    for size in range(len(whole)):
        (tmp_path / "out").write_bytes(whole[:size])
        assert finish(tmp_path / "out") == whole
    (tmp_path / "out").write_bytes(whole[:-30] + bytes(4096))  # as after a power cut
    assert finish(tmp_path / "out") == whole


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b"notes\n",
        b'{"a": 1}',
        b"\n\nnotes",
        bytes(99),
        b'{"id": "batch_req_1", "custom_id": "a"}\n',
    ],
)
def test_an_unrelated_file_is_left_as_it_is(tmp_path, content):
    (tmp_path / "out").write_bytes(content)
    with pytest.raises(BatchError, match="is not the output"):
        finish(tmp_path / "out", retry_failed=True)
    assert (tmp_path / "out").read_bytes() == content


def test_damage_inside_the_file_is_named(tmp_path):
    first, second, third = finish(tmp_path / "out").splitlines(keepends=True)
    for content, words in [(first + second[9:] + third, "line 2 .* damaged"), (first * 2, "row 'a' twice")]:
        (tmp_path / "out").write_bytes(content)
        with pytest.raises(BatchError, match=words):
            finish(tmp_path / "out")


def test_a_retry_keeps_the_lock_the_link_and_the_mode(tmp_path):
    finish(tmp_path / "real")
    (tmp_path / "real").chmod(0o600)
    (tmp_path / "link").symlink_to("real")
    with Ledger(tmp_path / "link", STAMP, retry_failed=True) as ledger:
        ledger.begin()
        with pytest.raises(BatchError, match="another job"):
            finish(tmp_path / "real")
    assert len(read_output(tmp_path / "real")) == 2 and (tmp_path / "real").stat().st_mode & 0o777 == 0o600
    assert sorted(path.name for path in tmp_path.iterdir()) == ["link", "real"]


def test_only_unfinished_rows_run_again(model, folder):
    path, out, rows = folder / "in.jsonl", folder / "out.jsonl", questions(6)
    run_batch(model, write_rows(path, rows), folder / "clean.jsonl", SHORT)
    out.write_bytes((folder / "clean.jsonl").read_bytes()[:2000])
    kept = whole_lines(out)

    moved = shutil.copytree(model, folder / "same-model")
    path.write_text(json.dumps([*reversed(rows), {"custom_id": "new", "prompt": "Hi"}], indent=1), "utf-16")
    summary = run_batch(moved, path, out, SHORT, workers=2, cache=False)
    assert (summary.rows, summary.resumed) == (7, kept.count(b"\n")) and 0 < summary.resumed < 6
    assert out.read_bytes().startswith(kept)
    assert answers(out) == answers(folder / "clean.jsonl") | {"new": answers(out)["new"]}

    finished = out.read_bytes()
    assert run_batch(model, path, out, SHORT, dtype="not loaded").resumed == 7
    assert out.read_bytes() == finished


def test_retry_failed_runs_error_rows_again_even_mended_ones(model, folder):
    rows = [*questions(1), {"custom_id": "late", "prompt": "What?", "image": "late.png"}, "{broken"]
    path, out = write_rows(folder / "in.jsonl", rows), folder / "out.jsonl"
    assert run_batch(model, path, out, SHORT).failed == 2
    before = read_output(out)

    shutil.copy(folder / "1.png", folder / "late.png")
    assert run_batch(model, path, out, SHORT).failed == 2 and read_output(out) == before
    write_rows(path, [*rows[:2], {"custom_id": "mended", "prompt": "Hi"}])
    with pytest.raises(BatchError, match="add --retry-failed"):
        run_batch(model, path, out, SHORT)

    longer = SHORT.update(max_new_tokens=8)
    summary = run_batch(model, path, out, longer, retry_failed=True)
    after = read_output(out)
    assert (summary.rows, summary.resumed, summary.failed) == (3, 1, 0)
    assert after.keys() == {"q0", "late", "mended"} and after["q0"] == before["q0"]
    assert run_batch(model, path, out, longer).resumed == 3


def test_another_model_other_options_or_changed_rows_are_refused(model, checkpoint, folder):
    path, out, rows = folder / "in.jsonl", folder / "out.jsonl", questions(3)
    run_batch(model, write_rows(path, rows), out, SHORT)
    out.write_bytes(out.read_bytes() + b'{"id": "torn')
    before = out.read_bytes()

    tuned = shutil.copytree(model, folder / "tuned")
    weights = load_file(tuned / "model.safetensors")
    weights[max(weights)] = weights[max(weights)] + 1
    save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    changed = [{"prompt": "new"}, *rows[:2], rows[2] | {"prompt": "Else?"}]
    for words, change in [
        ("another model", {"model": checkpoint("qwen2_vl")}),
        ("another model", {"model": tuned, "retry_failed": True}),
        ("other generation or processor options", {"config": SHORT.update(max_new_tokens=7)}),
        ("other generation or processor options", {"mm_processor_kwargs": {"max_pixels": 4000}}),
        (r"row 'q2' \(line 4\) has changed", {"rows": changed, "retry_failed": True}),
        ("row 'q2' .* has changed", {"rows": iter(changed)}),
        ("no longer has row 'q0'", {"rows": rows[1:]}),
        ("is not the output", {"output": path}),
        ("cannot write", {"output": folder / "absent" / "out.jsonl"}),
    ]:
        with pytest.raises(BatchError, match=words):
            run_batch(**{"model": model, "rows": path, "output": out, "config": SHORT} | change)
        assert out.read_bytes() == before
