"""Three families at their real sizes on a GPU: the engine beside transformers' `generate`, with cold caches.

The weights are random and the rest comes from the tests' tiny checkpoints, so nothing is downloaded. Random
weights repeat themselves, which drafts would profit from as with no real answer, so drafts are off.
"""

from __future__ import annotations

import gc
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.generation import Workload, engine_answers, stock_answers, workload
from benchmarks.harness import Settings, duration, print_table, ratio
from benchmarks.hybrid import GEMMA, QWEN, Shape, random_model
from mmproc import Engine, MultiModalProcessor
from mmproc.generation import loading
from mmproc.generation.device.devices import pick_device, pick_dtype
from tests.support.checkpoints import tiny_checkpoint

SECONDS_FOR_A_MODEL = 60  # after these, a slow card starts no more of transformers' work

MODELS = {
    "Qwen2.5-VL-3B": Shape(
        "qwen2_5_vl",
        {
            "hidden_size": 2048,
            "intermediate_size": 11008,
            "num_hidden_layers": 36,
            "num_attention_heads": 16,
            "num_key_value_heads": 2,
            "vocab_size": 151936,
            "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]},
        },
        {
            "depth": 32,
            "hidden_size": 1280,
            "intermediate_size": 3420,
            "num_heads": 16,
            "out_hidden_size": 2048,
            "fullatt_block_indexes": [7, 15, 23, 31],
        },
        {"size": {"shortest_edge": 3136, "longest_edge": 12_845_056}},
    ),
    "Qwen3.5-4B": QWEN._replace(
        text=QWEN.text
        | {
            "hidden_size": 2560,
            "intermediate_size": 9216,
            "num_hidden_layers": 32,
            "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
            "num_attention_heads": 16,
            "num_key_value_heads": 4,
            "linear_num_value_heads": 32,
            "vocab_size": 248320,
        },
        vision={
            "depth": 24,
            "hidden_size": 1024,
            "intermediate_size": 4096,
            "num_heads": 16,
            "out_hidden_size": 2560,
        },
    ),
    "Gemma 4 E2B": GEMMA._replace(
        text=GEMMA.text
        | {
            "hidden_size": 1536,
            "intermediate_size": 6144,
            "num_hidden_layers": 35,
            "layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7,
            "num_kv_shared_layers": 20,
            "num_attention_heads": 8,
            "hidden_size_per_layer_input": 256,
            "vocab_size": 262144,
            "vocab_size_per_layer_input": 262144,
        },
        vision=GEMMA.vision
        | {
            "num_hidden_layers": 16,
            "hidden_size": 768,
            "intermediate_size": 3072,
            "num_attention_heads": 12,
            "num_key_value_heads": 12,
        },
    ),
}


def workloads(is_first_model: bool, quick: bool) -> list[Workload]:
    """A warm-up, one answer, and many. Only the first model gets the longest, to save time."""
    random = np.random.default_rng(0)

    def images(count: int, lengths: list[int]) -> Workload:
        tokens = f"{min(lengths)} to {max(lengths)}" if len(set(lengths)) > 1 else lengths[0]
        sizes = random.integers(*((64, 128) if quick else (320, 1024)), (count, 2)).tolist()
        return workload(f"{count} image{'s' * (count > 1)}, {tokens} new tokens", sizes, lengths)

    if quick:
        return [images(1, [2]), images(1, [3]), images(2, [2, 3])]
    mixed = random.permutation(np.geomspace(16, 512, 128).round().astype(int)).tolist()
    return [
        images(8, [8] * 8),
        images(1, [128]),
        images(128, mixed) if is_first_model else images(32, [128] * 32),
    ]


def bytes_for_a_token(model: Any) -> int:
    """The weights that a decode step must read: the decoder's and the head's, but one row of an embedding."""
    modules = [*model.get_decoder().modules(), model.get_output_embeddings()]
    products = [module for module in modules if not isinstance(module, torch.nn.Embedding)]
    return sum(weight.nbytes for module in products for weight in module.parameters(recurse=False))


def bandwidth(device: torch.device) -> float:
    """In bytes a second. The memory's clock is in kHz, and each tick moves the bus's bits twice."""
    card: Any = torch.cuda.get_device_properties(device)
    return 2 * card.memory_clock_rate * 1e3 * card.memory_bus_width / 8


def seconds_for(work: Workload, answers: Callable[[Workload], list[list[int]]]) -> float:
    """Only the lengths are checked: in half precision, random weights leave the likeliest tokens too near."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    lengths = list(map(len, answers(work)))
    if lengths != list(work.lengths):
        raise AssertionError(f"the answers have the wrong lengths on {work.name}")
    return time.perf_counter() - start


def time_transformers(model: Any, shape: Shape, works: list[Workload]) -> list[float | str]:
    """The seconds for each workload, or why there are none."""
    processor = transformers.AutoProcessor.from_pretrained(tiny_checkpoint(shape.family), padding_side="left")
    deadline, times = time.monotonic() + SECONDS_FOR_A_MODEL, list[float | str]()
    for work in works:
        if time.monotonic() > deadline:
            times.append("not run: out of time")
            continue
        try:
            times.append(
                seconds_for(work, lambda each: stock_answers(model, processor, each, shape.media_options))
            )
        except torch.OutOfMemoryError:
            times.append("out of memory")
    return times


def measure(name: str, shape: Shape, works: list[Workload], device: torch.device) -> list[list[str]]:
    """The two run one after the other on the same weights, so that the card need hold only one copy."""
    with device:
        model = random_model(shape, pick_dtype(None, device)).eval()
    theirs, token_bytes = time_transformers(model, shape, works), bytes_for_a_token(model)
    gc.collect()
    loading._loaded_here.add(model)  # as `Engine.from_pretrained` does, since nobody will change the weights
    folder = tiny_checkpoint(shape.family)
    processor = MultiModalProcessor.from_pretrained(folder, mm_processor_kwargs=shape.media_options)
    with Engine(model, processor, drafts=False, max_num_seqs=len(works[-1].lengths)) as engine:
        ours = [seconds_for(work, lambda each: engine_answers(engine, each)) for work in works]
        paths = ", ".join(engine.info.accelerations)

    def rate(work: Workload, seconds: float | str) -> str:
        return (
            seconds
            if isinstance(seconds, str)
            else f"{duration(seconds)}, {sum(work.lengths) / seconds:,.0f} tokens/s"
        )

    rows = []
    for work, stock, seconds in list(zip(works, theirs, ours, strict=True))[1:]:
        speed_up = "" if isinstance(stock, str) else ratio(stock / seconds)
        share = token_bytes * work.lengths[0] / seconds / bandwidth(device)
        cells = [f"{share:.0%}", paths] if len(work.lengths) == 1 else ["", ""]
        rows.append([name, work.name, rate(work, stock), rate(work, seconds), speed_up, *cells])
    return rows


def run(settings: Settings) -> None:
    """With `quick`, the models keep the tiny checkpoints' sizes."""
    if not torch.cuda.is_available():
        print("\ngpu_check: there is no GPU")
        return
    transformers.logging.set_verbosity_error()
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, which slows transformers
    device, rows = pick_device("cuda"), list[list[str]]()
    for name, shape in MODELS.items():
        if settings.quick:
            shape = shape._replace(text={}, vision={})
        rows += measure(name, shape, workloads(not rows, settings.quick), device)
        gc.collect()
        torch.cuda.empty_cache()
    card = f"{torch.cuda.get_device_properties(device).name}, {bandwidth(device) / 1e9:,.0f} GB/s"
    header = ["Model", "Work", "transformers", "mmproc", "Speed-up", "Share of bandwidth", "Fast paths"]
    print_table(f"On a GPU: {card}", header, rows)
