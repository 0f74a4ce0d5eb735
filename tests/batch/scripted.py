"""Jobs and outputs whose answers a test chooses, with no model."""

from unittest.mock import patch

from mmproc.backends.base import Backend, BackendSpec
from mmproc.batch import jobs
from mmproc.batch.output.records import ANSWER_KIND, Stamp, batch_response, format_line
from mmproc.batch.rows.row import Row


def completion(text, prompt_tokens=1, finish_reason="stop"):
    choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": finish_reason}
    usage = {"prompt_tokens": prompt_tokens, "completion_tokens": len(text) // 4}
    return {"id": "chatcmpl-1", "choices": [choice], "usage": usage}


class Scripted(Backend):
    """Gives its `texts` in turn, and then "ok"."""

    wants_rows = False

    @classmethod
    def digested(cls, options):
        return {}

    def __init__(self, model, options):
        self.texts = iter(options["texts"])

    def add(self, request_id, row):
        self.answer = request_id, completion(next(self.texts, "ok"), row.num_tokens)

    def step(self):
        return [self.answer]

    def close(self):
        pass


def run_scripted(model, rows, output, config=None, texts=(), **options):
    with patch.object(jobs, "_engine_spec", return_value=BackendSpec(Scripted, {"texts": texts})):
        return jobs.run_batch(model, rows, output, config, workers=1, **options)


def write_output(path, answers, **carried):
    """`answers` has a text or a completion for each id."""
    with path.open("wb") as file:
        for line, (row_id, answer) in enumerate(answers.items(), 1):
            fields = {"response": batch_response(completion(answer) if isinstance(answer, str) else answer)}
            row = Row(row_id, line, "0", carried=carried)
            file.write(format_line(Stamp(ANSWER_KIND, "0", "0"), row, fields, None))
    return path
