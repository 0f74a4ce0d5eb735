"""Object storage, with fsspec's file system in memory standing in for every service."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import HfFileSystem
from PIL import Image

from mmproc import Limits, MediaPolicy, load_image, load_video
from mmproc.errors import LimitError, MissingDependencyError, OptionError, PolicyError, SourceError
from tests.media.clips import PLAIN, read_numbers
from tests.media.pictures import encode
from tests.support.media import photo

PIXELS = photo(16, 16)
URL = "s3://bucket/photos/a.png"


@pytest.fixture(autouse=True)
def store(monkeypatch):
    memory = MemoryFileSystem(skip_instance_cache=True)
    memory.pipe({"bucket/photos/a.png": encode(Image.fromarray(PIXELS), "PNG"), "bucket/v": PLAIN.data})
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: memory)
    yield memory
    memory.rm("bucket", recursive=True)


def test_objects_are_read():
    assert np.array_equal(load_image(URL), PIXELS)
    assert read_numbers(load_video("GS://bucket/v").frames) == PLAIN.numbers
    with pytest.raises(SourceError, match="hf://bucket/gone: object not found"):
        load_image("hf://bucket/gone")


def test_a_policy_that_restricts_anything_allows_only_the_buckets_that_it_names():
    for fields in (
        {"allow_urls": False, "allowed_buckets": "s3://bucket"},
        {"allow_files": False},
        {"allow_private_addresses": False},
        {"allowed_hosts": ["bucket"]},
        {"allowed_dirs": ["."]},
        {"allowed_buckets": []},
        {"allowed_buckets": ["s3://buck", "gs://bucket", "s3://bucket/photo"]},
    ):
        with pytest.raises(PolicyError):
            load_image(URL, media_policy=MediaPolicy(**fields))
    policy = MediaPolicy(allow_files=False, allowed_buckets=["s3://bucket/photos"])
    assert np.array_equal(load_image(URL, media_policy=policy), PIXELS)
    with pytest.raises(PolicyError):
        load_video("s3://bucket/photos/../v", media_policy=policy)
    with pytest.raises(OptionError, match="allowed_buckets"):
        MediaPolicy(allowed_buckets=["bucket"])


def test_the_limits_hold(store, monkeypatch):
    with pytest.raises(LimitError, match="max_download_bytes"):
        load_image(URL, limits=Limits(max_download_bytes=10))
    done = threading.Event()
    monkeypatch.setattr(store, "open", lambda *_, **__: done.wait())
    with pytest.raises(SourceError, match="timed out"):
        load_image(URL, limits=Limits(max_download_seconds=0.05))
    done.set()


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: __import__("not_installed"))
    with pytest.raises(MissingDependencyError, match="gcsfs"):
        load_image("gs://bucket/v")


def test_a_folder_on_the_hub_is_listed_once_for_all_its_files(monkeypatch):
    png, asked = encode(Image.fromarray(PIXELS), "PNG"), []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            files = [{"type": "file", "path": f"photos/{name}.png", "size": 1, "oid": "0"} for name in "ab"]
            reply = files if "/tree/" in self.path else {"id": "me/set"}
            body = png if "/resolve/" in self.path else json.dumps(reply).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"endpoint": f"http://127.0.0.1:{server.server_port}", "skip_instance_cache": True}
        monkeypatch.setattr(fsspec, "filesystem", lambda *_, **__: HfFileSystem(token=False, **options))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        try:
            for name in "ab":
                assert np.array_equal(load_image(f"hf://datasets/me/set/photos/{name}.png"), PIXELS)
        finally:
            server.shutdown()
    assert sum("/tree/" in path for path in asked) == 1
