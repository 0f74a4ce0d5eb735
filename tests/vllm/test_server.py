"""`mmproc serve --backend vllm`, against mmproc's own engine."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import psutil
import pytest

from mmproc import Engine, GenerationConfig
from tests.server.servers import BY, CAT_URL, Server, ask
from tests.support.waiting import wait_until
from tests.vllm.support import NEEDS_VLLM, SMALL, wide_checkpoint

pytestmark = NEEDS_VLLM


def test_it_answers_as_our_engine_does_and_says_when_vllm_has_died(monkeypatch):
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "1")  # as users have it
    model, chats = wide_checkpoint("qwen2_5_vl"), [ask(), ask(CAT_URL), ask(CAT_URL, "Which colour?")]
    options = json.dumps(SMALL | {"max_num_seqs": 2})
    with Server(model, "--backend", "vllm", "--dtype", "float32", "--engine-options", options) as server:
        assert "resized pictures" not in server.log
        create = partial(server.create, max_tokens=8, temperature=0)
        with ThreadPoolExecutor(3) as pool:
            answers = list(pool.map(create, chats))
        with Engine.from_pretrained(model, "cpu", "float32") as engine:
            results = engine.generate(chats, GenerationConfig(max_new_tokens=8, do_sample=False))
        assert [each.choices[0].message.content for each in answers] == [each.content for each in results]

        pieces = [chunk.choices[0].delta.content or "" for chunk in create(chats[1], stream=True)]
        assert "".join(pieces) == results[1].content and len(pieces) > 3
        assert len(create(n=2, temperature=1, logprobs=True).choices) == 2
        form = {"format": {"type": "json_schema", "name": "by", "schema": BY}}
        response = server.client.responses.create(model=server.model, input="Hi", text=form)
        assert json.loads(response.output_text)["by"] in (2, 3)
        with pytest.raises(openai.BadRequestError, match="num_beams"):
            server.create(extra_body={"num_beams": 2})

        for _ in range(2):  # they would fill both of vLLM's places
            create(stream=True, max_tokens=4000, extra_body={"ignore_eos": True}).close()
        assert create().choices[0].message.content == results[0].content

        assert server.http.get("/health").status_code == 200
        (core,) = [each for each in psutil.Process(server.process.pid).children() if "Engine" in each.name()]
        core.kill()
        wait_until(lambda: server.http.get("/health").status_code == 503)
        with pytest.raises(openai.InternalServerError, match="vLLM failed"):
            create()
