"""The fine-tuning guide's commands, on the tiny SmolVLM."""

import re
import runpy
import shlex
import sys

import pytest
from typer.testing import CliRunner

from mmproc.cli.app import app
from tests.support.media import SAMPLES

GUIDE = SAMPLES.parents[1] / "docs" / "guides" / "finetune.md"


@pytest.mark.slow
def test_the_loss_falls_and_generate_runs_the_adapter(checkpoint, tmp_path, monkeypatch, capsys):
    base = str(checkpoint("smolvlm"))
    text = GUIDE.read_text().replace("HuggingFaceTB/SmolVLM2-256M-Video-Instruct", base)
    train, generate = map(shlex.split, re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    (tmp_path / "samples").symlink_to(SAMPLES.parent)
    monkeypatch.chdir(tmp_path)

    monkeypatch.setattr(sys, "argv", train[1:])
    runpy.run_path(train[1])
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert losses[-1] < 0.9 * losses[0]

    def answer(*flags):
        done = CliRunner().invoke(app, [*generate[1:], *flags], catch_exceptions=False)
        assert done.exit_code == 0
        return done.stdout

    assert answer() != answer("--model", base, "--processor", "tagger")
