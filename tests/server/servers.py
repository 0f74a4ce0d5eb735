"""`mmproc serve` as a real process on loopback."""

import base64
import os
import signal
import subprocess
import sys
import tempfile

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from tests.support.media import SAMPLES
from tests.support.waiting import wait_until

KEY = "sk-tests"
CAT = SAMPLES / "cat.jpg"
CAT_URL = "data:image/jpeg;base64," + base64.b64encode(CAT.read_bytes()).decode()
CHAT = "/v1/chat/completions"
SMALL = {"min_pixels": 4096, "max_pixels": 16384}
BY = {
    "type": "object",
    "properties": {"by": {"enum": [2, 3]}},
    "required": ["by"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "zoom", "parameters": BY}}]

# A stand-in resolver, for which every name is this machine's.
_LOOPBACK_ONLY = """
import socket
lookup = socket.getaddrinfo
socket.getaddrinfo = lambda host, *args, **kwargs: lookup("127.0.0.1", *args, **kwargs)
"""
_MAIN = "from mmproc.cli.app import main; main()"


def ask(url=None, question="What is this?", **about_image):
    parts = [{"type": "image_url", "image_url": {"url": url, **about_image}}] if url else []
    return [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]


class Server:
    """A context manager. Unless it must reach the hub, it can reach no other machine."""

    def __init__(self, model, *flags, hub=False):
        self.model = str(model)
        env = {name: value for name, value in os.environ.items() if hub or "proxy" not in name.lower()}
        code = _MAIN if hub else _LOOPBACK_ONLY + _MAIN
        arguments = ["serve", "-m", model, "--port", "0", "--device", "cpu", "--api-key", KEY, *flags]
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [sys.executable, "-c", code, *map(str, arguments)], stderr=self._log, env=env
        )

    def __enter__(self):
        try:
            wait_until(lambda: "/v1\n" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        self.url = self.log.rpartition(" at ")[2].partition("/v1")[0]
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=None, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, http_client=direct)
        return self

    def __exit__(self, *_):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()
        self._log.close()

    @property
    def log(self):
        with open(self._log.name) as file:
            return file.read()

    def create(self, messages=None, **body):
        return self.client.chat.completions.create(model=self.model, messages=messages or ask(), **body)

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(sample.value for sample in samples if sample.name == name and sample.labels == labels)

    def wait_until_idle(self):
        wait_until(
            lambda: self.metric("mmproc_requests_in_flight") + self.metric("mmproc_kv_pages_in_use") == 0
        )
