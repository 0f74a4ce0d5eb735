"""What is decided before vLLM is imported. These tests need none."""

import warnings
from importlib import metadata

import numpy as np
import pytest

from mmproc import GenerationConfig
from mmproc.backends import backend_spec
from mmproc.batch import run_batch
from mmproc.batch.job_options import JobOptions
from mmproc.batch.output import codec
from mmproc.batch.output.digests import option_digest
from mmproc.batch.prepare import Preparer
from mmproc.errors import MissingDependencyError, OptionError, OptionWarning
from mmproc.interop.vllm import routes
from mmproc.interop.vllm.routes import PicturePrompt
from tests.support.media import SAMPLES
from tests.vllm.support import wide_checkpoint

ROW = {"prompt": "Why?", "image": "cat.jpg", "video": "clip.mp4", "max_tokens": 5}


def prepared(model, row, engine_options, **options):
    preparer = Preparer(
        model,
        JobOptions.from_keywords(options, default_workers=1),
        SAMPLES,
        "answer",
        backend_spec("vllm", engine_options),
    )
    return codec.loads(codec.dumps(preparer(row)))  # as between Ray's stages


def test_without_vllm_the_extra_is_named(checkpoint, tmp_path, monkeypatch):
    def version(name):
        raise metadata.PackageNotFoundError(name)

    model = checkpoint("qwen2_5_vl")
    monkeypatch.setattr(routes.metadata, "version", version)
    with pytest.raises(MissingDependencyError, match=r"mmproc\[vllm\]"):
        run_batch(model, [ROW], tmp_path / "out.jsonl", backend="vllm")
    with pytest.raises(OptionError, match="num_beams=1 turns it off"):
        run_batch(model, [ROW], tmp_path / "out.jsonl", GenerationConfig(num_beams=2), backend="vllm")
    with pytest.raises(OptionError, match=r"data_parallel_size.*--ray"):
        run_batch(
            model, [ROW], tmp_path / "out.jsonl", backend="vllm", engine_options={"data_parallel_size": 2}
        )
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.parametrize(
    ("verdict", "options", "reason"),
    [
        ("they disagree", {}, "they disagree"),
        (None, {"model_impl": "transformers"}, "model_impl"),
        (None, {"video_pruning_rate": 0.5}, "video_pruning_rate"),
        (None, {"hf_overrides": {"architectures": ["Other"]}}, "that vLLM runs as Other"),
    ],
)
def test_what_is_not_checked_gets_the_same_pixels_as_pictures(monkeypatch, verdict, options, reason):
    model = wide_checkpoint("qwen2_5_vl")
    monkeypatch.setattr(routes, "installed_release", lambda: "0.32.0+cpu")
    monkeypatch.setattr(routes, "_check_before_start", lambda *_: None)
    with warnings.catch_warnings(action="error", category=OptionWarning):
        direct = prepared(model, ROW, {}, max_model_len=200, overflow="shrink")
    monkeypatch.setattr(routes, "_check_before_start", lambda *_: verdict)
    with pytest.warns(OptionWarning, match=f"{reason}.*gets resized pictures"):
        ordinary = prepared(model, ROW, options, max_model_len=200, overflow="shrink")

    assert (ordinary.num_tokens, ordinary.config) == (direct.num_tokens, direct.config)
    assert ordinary.changes == direct.changes != ()
    for sent, item in zip(
        PicturePrompt.from_bytes(ordinary.packed.data).items, direct.inputs.items, strict=True
    ):
        assert np.array_equal(np.frombuffer(sent.pixels, np.uint8).reshape(sent.shape), item.pixels)


def test_an_unchecked_family_says_so(checkpoint, monkeypatch):
    monkeypatch.setattr(routes, "installed_release", lambda: "0.32.0")
    with pytest.warns(OptionWarning, match="not checked for ernie4_5_vl_moe models"):
        assert prepared(checkpoint("ernie4_5_vl"), ROW, {}).packed


def test_a_job_may_resume_on_other_gpus_but_not_with_another_processor():
    def digest(backend, **options):
        spec = backend_spec(backend, options)
        return option_digest(JobOptions(workers=1), spec.kind.digested(spec.options))

    assert digest(None) == digest("vllm", tensor_parallel_size=4, gpu_memory_utilization=0.5)
    assert digest(None) != digest("vllm", mm_processor_kwargs={"max_pixels": 9})


def test_on_ray_an_engine_takes_the_gpus_that_it_asks_for(monkeypatch):
    stages = pytest.importorskip("mmproc.batch.ray_data")

    class Dataset:
        def map_batches(self, _, compute, num_gpus, **options):
            return compute.max_size, num_gpus

    monkeypatch.setattr(stages, "_in_cluster", lambda resource: 16)
    sizes = {"tensor_parallel_size": 4, "pipeline_parallel_size": 2}
    assert stages.generate_stage(Dataset(), "model", backend="vllm", **sizes) == (2, 8)
    with pytest.raises(OptionError, match="needs 32 GPUs, and this Ray cluster has 16"):
        stages.generate_stage(Dataset(), "model", backend="vllm", tensor_parallel_size=32)
    with pytest.raises(OptionError, match="data_parallel_size is not supported"):
        stages.generate_stage(Dataset(), "model", backend="vllm", data_parallel_size=2)
