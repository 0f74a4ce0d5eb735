"""Writes fixtures/. It is run against commit d492f83, the release, and never against later code.

Copy tests/released/ into a checkout of that commit, and run `python -m tests.released.write_fixtures`.
"""

import json
import shutil
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import safetensors.numpy
from PIL import Image

from tests.released import scenes
from tests.released.scenes import FIXTURES
from tests.support.checkpoints import write_files, write_weights
from tests.support.families import FAMILIES
from tests.support.media import photo, write_video

ROWS = [
    {"custom_id": "image", "prompt": "What is this?", "image": "media/cat.png", "max_tokens": 2},
    {"id": "video", "prompt": "Qu'est-ce que ça?", "video": "media/clip.mp4"},
    {"method": "POST", "url": "/v1/chat/completions", "body": {"messages": scenes.chat(), "top_p": 0.5}},
    {"id": "corrupt", "prompt": "Hi", "image": "data:image/png;base64,AAAA"},
    {"id": "both", "prompt": "Compare.", "image": "media/cat.png", "video": "media/clip.mp4"},
    {"id": "text", "prompt": "Hi"},
]


def save(name, value):
    (FIXTURES / name).write_text(json.dumps(value, indent=1) + "\n")


def write_sources(scratch):
    """Checkpoints, media and rows. The weights are zeros, which compress to nothing."""
    for name in scenes.FAMILIES:
        write_files(FAMILIES[name](), scratch / name)
    write_weights(scratch / scenes.MODEL)
    path = scratch / scenes.MODEL / "model.safetensors"
    zeros = {name: np.zeros_like(weight) for name, weight in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(zeros, path, {"format": "pt"})
    with tarfile.open(FIXTURES / "checkpoints.tar.xz", "w:xz") as archive:
        for path in sorted(scratch.glob("*/*")):
            member = tarfile.TarInfo(path.relative_to(scratch).as_posix())
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)

    (FIXTURES / "media" / "more").mkdir(parents=True)
    Image.fromarray(photo(90, 60)).save(FIXTURES / "media" / "cat.png")
    Image.fromarray(photo(60, 80, seed=2)).save(FIXTURES / "media" / "more" / "coffee.jpg")
    write_video(FIXTURES / "media" / "clip.mp4", [photo(96, 64, seed=4 * i) for i in range(12)], fps=4)
    lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS]
    (FIXTURES / "rows.jsonl").write_text("".join(lines), encoding="utf-8")


def write_cache(root):
    with scenes.cache_server(root / "cache") as endpoint:
        messages = scenes.chat(scenes.image(root, uuid="cat-1"), scenes.video(root, uuid="clip-1"))
        save("cached_inputs.json", scenes.describe(scenes.small_processor(root, endpoint)(messages)))
    shutil.copytree(root / "cache", FIXTURES / "cache")
    keys = {
        family: {decoding: scenes.item_keys(root, family, decoding) for decoding in scenes.DECODING}
        for family in scenes.FAMILIES
    }
    save("keys.json", keys)


def write_jobs(root):
    with chdir(root):  # each answer names the model's path, so keep that relative
        scenes.answer_file(Path())
        scenes.answer_folder(Path()).check_returncode()
    unfinished = {"both", "text", "more/coffee.jpg"}
    for name in ("from_file.jsonl", "from_folder.jsonl"):
        lines = (root / name).read_bytes().splitlines(keepends=True)
        kept = [line for line in lines if json.loads(line)["custom_id"] not in unfinished]
        (FIXTURES / name).write_bytes(b"".join(kept))

    scenes.write_shards(root)
    shutil.copytree(root / "shards", FIXTURES / "shards")
    processor = scenes.small_processor(root, cache=False)  # the right values, which no shard has held
    media = {"image": [scenes.image(root)], "video": [scenes.video(root)]}
    media["both"] = media["image"] + media["video"]
    expected = {}
    for row in ROWS:
        if (name := row.get("custom_id", row.get("id"))) in media:
            content = [*media[name], {"type": "text", "text": row["prompt"]}]
            expected[name] = scenes.describe(processor([{"role": "user", "content": content}]))
    save("shard_inputs.json", expected)


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    (FIXTURES / ".gitattributes").write_text("* -text\n")
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as copy:
        write_sources(Path(scratch))
        root = scenes.unpack(Path(copy))
        write_jobs(root)
        with scenes.fixed_decoder_versions():
            write_cache(root)
