"""The requests behind the fixtures, shared by `write_fixtures.py` and the tests.

They stand for users' programs, so they use only the documented interface. Don't change them to mend a test.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import av
import PIL.Image  # before its version is patched, since it checks that on import

from mmproc import GenerationConfig, MultiModalProcessor
from mmproc.batch import preprocess, run_batch

FIXTURES = Path(__file__).parent / "fixtures"
COMMAND = [sys.executable, "-m", "mmproc"]
MODEL = "qwen2_5_vl"  # the one stored checkpoint that has weights
WITH_VIDEO = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "ernie4_5_vl", "smolvlm"]
FAMILIES = [*WITH_VIDEO, "paddleocr_vl", "idefics3"]
SMALL = {"min_pixels": 56 * 56, "max_pixels": 56 * 84}


def stored(name):
    return json.loads((FIXTURES / name).read_text(encoding="utf-8"))


def unpack(folder):
    """Copy the fixtures into `folder`, with a folder for each checkpoint in `checkpoints/`."""
    shutil.copytree(FIXTURES, folder, dirs_exist_ok=True)
    for path in FIXTURES.rglob("checkpoints.tar.xz"):
        with tarfile.open(path) as archive:
            archive.extractall(folder / "checkpoints", filter="data")
    return folder


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def image(root, **options):
    return {"type": "image", "image": str(root / "media" / "cat.png"), **options}


def video(root, **options):
    return {"type": "video", "video": str(root / "media" / "clip.mp4"), **options}


def digest(array):
    return f"{array.dtype} {array.shape} {hashlib.sha256(array.tobytes()).hexdigest()[:16]}"


def describe(inputs):
    """All that a `ModelInputs` holds, as JSON would give it back."""
    names = ["modality", "key", "grid_thw", "token_grid", "source_size", "resized_size", "timestamps", "fps"]
    items = [
        {
            **{name: getattr(item, name) for name in names},
            "spans": [(span.offset, span.length) for span in item.spans],
            "pixels": digest(item.pixels),
            "to_source": item.to_source([10, 20]).round(6).tolist(),
        }
        for item in inputs.items
    ]
    description = {
        "input_ids": digest(inputs.input_ids),
        "token_type_ids": digest(inputs.token_type_ids),
        "position_ids": digest(inputs.position_ids),
        "to_transformers": {name: digest(array) for name, array in inputs.to_transformers("np").items()},
        "items": items,
    }
    return json.loads(json.dumps(description))


# The cache


@contextmanager
def fixed_decoder_versions():
    """Keys name the decoder's version, so an upgrade would otherwise miss, as it is meant to."""
    with mock.patch.object(PIL, "__version__", "12.0.0"), mock.patch.object(av, "__version__", "18.0.0"):
        yield


@contextmanager
def cache_server(folder):
    """The endpoint of a server process whose `--dir` is `folder`."""
    with tempfile.TemporaryDirectory() as short_path:
        endpoint = f"ipc://{short_path}/cache.sock"
        command = [*COMMAND, "cache", "serve", "--endpoint", endpoint, "--dir", str(folder)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert endpoint in server.stdout.readline()
                yield endpoint
            finally:
                server.terminate()


def small_processor(root, cache):
    return MultiModalProcessor.from_pretrained(
        root / "checkpoints" / MODEL, cache=cache, mm_processor_kwargs=SMALL
    )


DECODING = {
    "default": {},
    "background": {"background": "#336699"},
    "profile and fast": {"apply_color_profile": True, "fast_decode": True},
    "decord": {"video_backend": "decord"},
}


def item_keys(root, family, decoding):
    processor = MultiModalProcessor.from_pretrained(
        root / "checkpoints" / family, cache=False, **DECODING[decoding]
    )
    other_size = {"do_image_splitting": False} if family in ("smolvlm", "idefics3") else {"max_pixels": 3200}
    parts = {"image": image(root), "image, other size": image(root, **other_size)}
    if family in WITH_VIDEO:
        parts["video"] = video(root)
        parts["video, cut"] = video(root, start_time=0.5, end_time=2.5, num_frames=2)
        parts["video, as frames"] = {"video": [image(root)["image"]] * 4, "timestamps": [0, 0.5, 2, 2.25]}
    return {name: processor(chat(part)).items[0].key for name, part in parts.items()}


# Jobs


def answer_file(root):
    """A job from Python, on a JSONL file."""
    config = GenerationConfig(
        max_new_tokens=3,
        do_sample=True,
        temperature=0.7,
        top_p=0.9,
        seed=7,
        repetition_penalty=1.1,
        stop=["né", "."],
        stop_token_ids=[5, [6, 7]],
        logit_bias={9: -2, 10: 1.5},
        skip_special_tokens=False,
    )
    return run_batch(
        root / "checkpoints" / MODEL,
        root / "rows.jsonl",
        root / "from_file.jsonl",
        config,
        device="cpu",
        workers=1,
        max_model_len=512,
        overflow="shrink",
        chat_template_kwargs={"add_vision_id": True},
        mm_processor_kwargs={"max_pixels": 6272, "videos_kwargs": {"min_pixels": 3136, "fps": 1}},
        limit_mm_per_prompt={"image": 2},
        background=(0, 0, 0),
        trust_control_tokens=True,
    )


def answer_folder(root):
    """A job from the command line, on a folder."""
    places = ["--model", root / "checkpoints" / MODEL, root / "media", root / "from_folder.jsonl"]
    flags = [
        *("--prompt", "What is this?", "--device", "cpu", "--workers", "1"),
        *("--max-tokens", "2", "--temperature", "0.5", "--top-k", "5", "--seed", "3"),
        *("--mm-processor-kwargs", '{"min_pixels": 3136, "max_pixels": 6272}'),
        *("--processor-options", '{"fast_decode": true, "limits": {"max_frames": 64}}'),
    ]
    return subprocess.run([*COMMAND, "batch", *places, *flags], capture_output=True, text=True)


def write_shards(root):
    """A job with every option of its own left at the default."""
    model = root / "checkpoints" / MODEL
    return preprocess(model, root / "rows.jsonl", root / "shards", workers=1, mm_processor_kwargs=SMALL)
