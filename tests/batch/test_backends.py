"""The seam between a job and whatever answers its rows."""

import pytest

from mmproc.backends.base import Backend, BackendSpec
from mmproc.batch import Summary
from mmproc.batch.answer import answer_locally
from mmproc.batch.job_options import JobOptions
from mmproc.batch.prepare import Preparer
from mmproc.batch.rows.inputs import open_rows
from mmproc.errors import BatchError, OptionError, RequestError
from mmproc.protocols.openai.responses import Failure


def completion(number):
    usage = {"prompt_tokens": 1, "completion_tokens": number}
    return {"choices": [{"message": {"content": str(number)}, "finish_reason": "stop"}], "usage": usage}


class OneAtATime(Backend):
    """Answers with a row's `max_tokens`, the latest row first. It refuses 13, and dies on 99."""

    def __init__(self, model, options):
        self.waiting, self.events = [], options["events"]

    @property
    def wants_rows(self):
        return len(self.waiting) < 2

    def add(self, request_id, row):
        assert self.wants_rows
        if row.config.max_new_tokens == 13:
            raise RequestError("unlucky")
        self.waiting.append((request_id, row.config.max_new_tokens))

    def step(self):
        request_id, number = self.waiting.pop()
        if number == 99:
            raise BatchError("it died")
        return [(request_id, completion(number))]

    def close(self):
        self.events.append("closed")


def answer(model, numbers, events):
    with open_rows([{"prompt": "Hi", "max_tokens": number} for number in numbers]) as source:
        preparer = Preparer(model, JobOptions(workers=1), source.base_dir)
        backend = BackendSpec(OneAtATime, {"events": events})
        with answer_locally(iter(source), preparer, backend, Summary()) as outcomes:
            return {row.id: outcome for row, outcome in outcomes}


def test_another_back_end_answers_each_row_and_may_refuse_one(model):
    events, recorded = [], {"provenance": {"backend": "OneAtATime"}}
    assert answer(model, [5, 13, 7, 8], events) == {
        "1": completion(5) | recorded,
        "2": Failure("invalid_request", "unlucky"),
        "3": completion(7) | recorded,
        "4": completion(8) | recorded,
    }
    assert events == ["closed"]


def test_a_back_end_that_dies_aborts_the_job_and_is_closed(model):
    events = []
    with pytest.raises(BatchError, match="it died"):
        answer(model, [5, 99], events)
    assert events == ["closed"]


def test_a_back_end_that_cannot_stream_says_so():
    with pytest.raises(OptionError, match="the OneAtATime back end cannot stream"):
        OneAtATime("model", {"events": []}).stream(None)
