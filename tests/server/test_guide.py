"""The commands of docs/guides/serve.md give what it says, with real weights."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.server.servers import CAT_URL, Server, ask

ROOT = Path(__file__).parents[2]
GUIDES_URL = "http://127.0.0.1:8000"

pytestmark = pytest.mark.real_model


def blocks(language):
    page = (ROOT / "docs/guides/serve.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


@pytest.mark.slow
def test_the_guide():
    (serve, watch), (ready, as_json, metric) = blocks("sh"), blocks("text")
    _, _, _, model, *flags = shlex.split(serve.replace("\\\n", ""))
    with Server(model, *flags, hub=True) as server:

        def output(*command):
            command = [word.replace(GUIDES_URL, server.url) for word in command]
            env = os.environ | {"no_proxy": "127.0.0.1"}
            return subprocess.check_output(command, cwd=ROOT, env=env, text=True)

        assert ready.replace(GUIDES_URL, server.url) in server.log
        sentence, _, rest = output(sys.executable, "-c", "\n".join(blocks("python"))).partition("\n")
        assert "cat" in sentence and json.loads(rest) == json.loads(as_json)
        assert output("sh", "-c", watch) == metric

        client = server.client.with_options(api_key="sk-local")
        stream = client.chat.completions.create(
            model="smol", messages=ask(CAT_URL), stream=True, max_tokens=8, logprobs=True
        )
        choices = [chunk.choices[0] for chunk in stream]
    content = "".join(choice.delta.content or "" for choice in choices)
    tokens = [token for choice in choices if choice.logprobs for token in choice.logprobs.content]
    assert content and b"".join(bytes(token.bytes) for token in tokens) == content.encode()
