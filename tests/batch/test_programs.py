"""A row that asks several times gets the answers that separate jobs would give."""

import pytest

from mmproc.backends.engine import EngineBackend
from mmproc.batch import run_batch
from mmproc.batch.programs import ProgramRunner
from mmproc.errors import BatchError
from tests.batch.helpers import SHORT, read_output, text_of, write_rows
from tests.batch.programs import Echo


@pytest.mark.slow
@pytest.mark.parametrize("ray", [False, True])
def test_a_later_question_knows_the_earlier_answers(model, folder, tmp_path, ray):
    rows = [{"id": f"r{n}", "prompt": f"Question {n}?", "image": f"{n}.png", "times": n} for n in range(3)]
    path = write_rows(folder / "rows.jsonl", [*rows, {**rows[1], "id": "lost", "image": "no.png"}, "{"])
    summary = run_batch(model, path, tmp_path / "out.jsonl", SHORT, program=Echo(), ray=ray)
    assert (summary.rows, summary.errors) == (5, {"media_unavailable": 1, "invalid_json": 1})

    lines = read_output(tmp_path / "out.jsonl")
    assert lines["r0"]["texts"] == [] and lines["r0"]["response"]["body"]["usage"]["total_tokens"] == 0
    first, same, second = lines["r2"]["texts"]
    prompts = ["Question 2?", "Question 2?", f"Again: {first}"]
    alone = [{"prompt": prompt, "image": str(folder / "2.png")} for prompt in prompts]
    plain = run_batch(model, alone, tmp_path / "plain.jsonl", SHORT)
    answers = read_output(tmp_path / "plain.jsonl")
    assert [first, same, second] == [text_of(answers[name]) for name in "123"]
    assert lines["r2"]["response"]["body"]["usage"]["prompt_tokens"] == plain.prompt_tokens
    assert lines["r2"]["provenance"]["files"][0]["path"] == "2.png"

    assert run_batch(model, path, tmp_path / "out.jsonl", SHORT, program=Echo()).resumed == 5
    with pytest.raises(BatchError, match="other generation or processor options"):
        run_batch(model, path, tmp_path / "out.jsonl", SHORT)


@pytest.mark.slow
@pytest.mark.parametrize(("engine_options", "at_once"), [({}, 4), ({"max_num_seqs": 8}, 6)])
def test_a_cpu_begins_few_rows_at_once(model, folder, tmp_path, monkeypatch, engine_options, at_once):
    prompts, may_begin = [], []
    add, step, runners_step = EngineBackend.add, EngineBackend.step, ProgramRunner.step

    def held_back(runner):
        """The model waits until the runner has begun every row, or will begin no more."""
        may_begin[:] = [runner._first.count and runner._may_begin_a_row]
        return runners_step(runner)

    def step_once_full(backend):
        if may_begin[0]:
            return ()
        begun.append(len(prompts))
        return step(backend)

    begun = []
    monkeypatch.setattr(ProgramRunner, "step", held_back)
    monkeypatch.setattr(EngineBackend, "add", lambda *arguments: prompts.append(add(*arguments)))
    monkeypatch.setattr(EngineBackend, "step", step_once_full)
    monkeypatch.setattr(EngineBackend, "wants_rows", True)
    rows = [{"prompt": f"Question {n}?", "image": str(folder / "0.png"), "times": 1} for n in range(6)]
    options = {"program": Echo(), "device": "cpu", "engine_options": engine_options, "workers": 1}
    assert run_batch(model, rows, tmp_path / "out.jsonl", SHORT, **options).succeeded == 6
    assert begun[0] == at_once
