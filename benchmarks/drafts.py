"""Decoding with drafts beside `drafts=False`, on real weights in float32.

MMPROC_BENCHMARKS_PAPERS names a folder of PDFs of papers, whose first ten pages are read.
"""

from __future__ import annotations

import os
import statistics
import textwrap
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import media
from benchmarks.harness import Settings, headline, print_table, ratio
from mmproc import Engine, GenerationConfig, ModelInputs
from mmproc.cores import available_cores
from tests.media.pdfs import pdf

READER = "ibm-granite/granite-docling-258M"
PAGE_TOKENS = 400
FIELDS = {
    "subject": {"type": "string", "maxLength": 24},
    "main_colour": {"enum": ["red", "green", "blue", "brown", "grey"]},
    "setting": {"enum": ["indoors", "outdoors"]},
    "time_of_day": {"enum": ["day", "night", "unknown"]},
    "number_of_people": {"type": "integer", "minimum": 0, "maximum": 99},
    "has_animals": {"type": "boolean"},
    "has_text": {"type": "boolean"},
    "is_photograph": {"type": "boolean"},
    "mood": {"type": "string", "maxLength": 24},
    "title": {"type": "string", "maxLength": 40},
}


class Timing(NamedTuple):
    """Of some requests' tokens after their first."""

    tokens: int
    plain_seconds: float
    drafted_seconds: float
    tokens_a_step: float

    @property
    def gain(self) -> float:
        return self.plain_seconds / self.drafted_seconds


def decode(
    engine: Engine, prompts: Sequence[ModelInputs], config: GenerationConfig
) -> tuple[float, int, Any]:
    """The seconds and steps after the first step, and each answer's tokens."""
    ids = [engine.add_request(prompt, config) for prompt in prompts]
    outputs, steps, start = engine.step(), 0, time.perf_counter()
    while engine.num_unfinished:
        outputs += engine.step()
        steps += 1
    seconds = time.perf_counter() - start
    results = {output.request_id: output.result for output in outputs if output.result}
    return seconds, steps, [results[each].token_ids for each in ids]


def measure(
    engine: Engine, prompts: Sequence[ModelInputs], config: GenerationConfig, rounds: int = 1
) -> Timing:
    """One engine serves both sides, so that a prompt is read once, and then comes from the prefix cache."""
    engine.generate(prompts, config.update(max_new_tokens=1))
    runs: dict[bool, list[tuple[float, int, Any]]] = {False: [], True: []}
    for drafts in [False, True] * rounds:
        engine._backend._drafts = drafts
        runs[drafts].append(decode(engine, prompts, config))
    (plain, _, expected), (drafted, steps, answers) = min(runs[False]), min(runs[True])
    if answers != expected:
        raise AssertionError("drafts have changed an answer")
    tokens = sum(len(answer) - 1 for answer in answers)
    return Timing(tokens, plain, drafted, tokens / steps / len(prompts))


def row(work: str, timings: Sequence[Timing]) -> list[str]:
    tokens, plain, drafted, _ = map(sum, zip(*timings, strict=True))
    per_step = statistics.mean(each.tokens_a_step for each in timings)
    gains = [each.gain for each in timings]
    spread = f" ({ratio(min(gains))} to {ratio(max(gains))})" if len(gains) > 1 else ""
    rates = [f"{tokens / seconds:.1f} tokens/s" for seconds in (plain, drafted)]
    return [work, *rates, f"{per_step:.2f}", ratio(statistics.mean(gains)) + spread]


def prose_page() -> bytes:
    """A page of Python's language reference, in paragraphs."""
    from pydoc_data.topics import topics

    paragraphs = [" ".join(each.split()) for each in topics["objects"].split("\n\n")[1:6]]
    lines = [line for each in paragraphs for line in [*textwrap.wrap(each, 95), ""]]
    shown = " T* ".join(f"<{line.encode('cp1252', 'ignore').hex()}> Tj" for line in lines)
    font = "/Type /Font /Subtype /Type1 /BaseFont /Times-Roman /Encoding /WinAnsiEncoding"
    resources = f"/Resources << /Font << /F << {font} >> >> >>"
    return pdf([f"BT /F 11 Tf 14 TL 80 720 Td {shown} ET"], page=resources, size=(612, 792))


def read(engine: Engine, part: dict[str, Any], question: str, **options: Any) -> ModelInputs:
    content = [{"type": "image", **part}, {"type": "text", "text": question}]
    return engine.processor([{"role": "user", "content": content}], return_text_layers=True, **options)


def paper_pages() -> list[dict[str, Any]]:
    import pypdfium2

    folder = os.environ.get("MMPROC_BENCHMARKS_PAPERS")
    paths = sorted(Path(folder).glob("*.pdf")) if folder else []
    pages = [
        {"path": str(path), "page": n} for path in paths for n in range(len(pypdfium2.PdfDocument(path)))
    ]
    return pages[:10]


def page_rows(settings: Settings) -> list[list[str]]:
    config = GenerationConfig(max_new_tokens=6 if settings.quick else PAGE_TOKENS, do_sample=False)
    options = {"mm_processor_kwargs": {"do_image_splitting": False}} if settings.quick else {}
    with Engine.from_pretrained(READER, "cpu", "float32", **options) as engine:
        parts = [{"image": prose_page()}, *paper_pages()[: 1 if settings.quick else None]]
        pages = [read(engine, part, "Convert this page to docling.") for part in parts]
        prose, *papers = [measure(engine, [page], config) for page in pages]
        if papers:
            headline("Decoding pages of papers", ratio(statistics.mean(each.gain for each in papers)))
        scan = replace(pages[0], items=tuple(replace(item, text_layer="") for item in pages[0].items))
        many = [pages[index % len(pages)] for index in range(32)]
        return [
            row("A page of prose", [prose]),
            *([row(f"{len(papers)} pages of papers, each alone", papers)] if papers else []),
            row("The page of prose with no text layer, as a scan", [measure(engine, [scan], config)]),
            row(
                "32 pages at once",
                [measure(engine, many, config.update(max_new_tokens=8), settings.rounds(3))],
            ),
        ]


def photo_rows(settings: Settings) -> list[list[str]]:
    config = GenerationConfig(max_new_tokens=4 if settings.quick else 64, do_sample=False)
    schema = {"type": "object", "properties": FIELDS, "required": [*FIELDS], "additionalProperties": False}
    as_json = config.update(
        max_new_tokens=4 if settings.quick else 256,
        response_format={"type": "json_schema", "json_schema": {"name": "photo", "schema": schema}},
    )
    options = {"mm_processor_kwargs": {"do_image_splitting": False}}
    with Engine.from_pretrained(settings.checkpoint("smolvlm"), "cpu", "float32", **options) as engine:
        photos = [{"path": str(media.jpeg(640, 480, seed))} for seed in range(settings.rounds(3))]
        captions = [read(engine, photo, "Describe this picture in detail.") for photo in photos]
        forms = [read(engine, photo, "Describe this picture as JSON.") for photo in photos]
        return [
            row("Captions, each alone", [measure(engine, [each], config) for each in captions]),
            row("JSON with ten fields, each alone", [measure(engine, [each], as_json) for each in forms]),
        ]


def run(settings: Settings) -> None:
    header = ["Work", "`drafts=False`", "With drafts", "Tokens a step", "Speed-up"]
    print_table(
        f"Drafts: float32, {available_cores()} cores", header, page_rows(settings) + photo_rows(settings)
    )
