import shutil
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support.media import SAMPLES, photo

pytest.register_assert_rewrite("tests.batch.helpers")


@pytest.fixture(scope="session")
def model(checkpoint):
    return str(checkpoint("qwen2_5_vl"))


@pytest.fixture
def folder(tmp_path):
    """Holds 0.png, 1.png, 2.png and clip.mp4, and is not the working directory."""
    path = tmp_path / "data"
    path.mkdir()
    for seed in range(3):
        Image.fromarray(photo(84, 56, seed)).save(path / f"{seed}.png")
    shutil.copy(SAMPLES / "clip.mp4", path)
    return path


@pytest.fixture
def gate(folder):
    """An image URL on loopback that is answered only once `gate.open` is set, so a job can't finish early."""
    gate = SimpleNamespace(open=threading.Event(), reached=threading.Event())

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            gate.reached.set()
            gate.open.wait()
            with suppress(OSError):  # the client may have been killed
                self.send_response(200)
                self.end_headers()
                self.wfile.write((folder / "0.png").read_bytes())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        gate.url = f"http://127.0.0.1:{server.server_port}/0.png"
        yield gate
        gate.open.set()
        server.shutdown()
