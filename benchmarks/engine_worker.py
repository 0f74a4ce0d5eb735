"""One engine in a process of its own, for benchmarks/engines.py: `engine_worker.py KIND MODEL OPTIONS`.

It answers each line of JSON on its input with the seconds taken and the tokens. It runs in vLLM's
environment, so it imports nothing else from this folder.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable
from typing import Any

ONE_TILE = {"do_image_splitting": False}

Generate = Callable[[list[str], str, int, dict[str, Any]], list[list[int]]]
"""From photos, a question, the answers' length and sampling options, to each answer's tokens."""


def conversation(picture: dict[str, Any], question: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [picture, {"type": "text", "text": question}]}]


def open_mmproc(model: str, options: dict[str, Any]) -> Generate:
    from mmproc import Engine, GenerationConfig

    engine = Engine.from_pretrained(model, "cpu", mm_processor_kwargs=ONE_TILE, **options)

    def generate(paths: list[str], question: str, length: int, sampling: dict[str, Any]) -> list[list[int]]:
        config = GenerationConfig(
            min_new_tokens=length, max_new_tokens=length, do_sample=bool(sampling), **sampling
        )
        conversations = [conversation({"type": "image", "path": path}, question) for path in paths]
        return [result.token_ids for result in engine.generate(conversations, config)]

    return generate


def open_vllm(model: str, options: dict[str, Any]) -> Generate:
    from PIL import Image
    from vllm import LLM, SamplingParams

    engine = LLM(model, mm_processor_kwargs=ONE_TILE, skip_mm_profiling=True, max_model_len=2048, **options)

    def generate(paths: list[str], question: str, length: int, sampling: dict[str, Any]) -> list[list[int]]:
        parameters = SamplingParams(min_tokens=length, max_tokens=length, **{"temperature": 0, **sampling})
        pictures = [{"type": "image_pil", "image_pil": Image.open(path)} for path in paths]
        conversations = [conversation(picture, question) for picture in pictures]
        results = engine.chat(conversations, parameters, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]

    return generate


def main() -> None:
    kind, model, options = sys.argv[1:]
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the libraries print must not mix with the replies
    generate = {"mmproc": open_mmproc, "vllm": open_vllm}[kind](model, json.loads(options))
    for line in sys.stdin:
        start = time.perf_counter()
        answers = generate(*json.loads(line))
        print(json.dumps([time.perf_counter() - start, answers]), file=replies, flush=True)


if __name__ == "__main__":
    main()
