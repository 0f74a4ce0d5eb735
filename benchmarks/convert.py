"""`mmproc convert` beside docling's VLM pipeline, with the same model and type, on pages of known text.

MMPROC_BENCHMARKS_DOCLING names a virtual environment that has docling.
"""

from __future__ import annotations

import difflib
import os
import re
import subprocess
import sys
import tempfile
import textwrap
import time
from collections import Counter
from pathlib import Path

from benchmarks.harness import Settings, duration, headline, on_cores, print_table, ratio
from tests.media.pdfs import pdf

MODEL = "ibm-granite/granite-docling-258M"
DTYPE = "float32"
FONT = "/Resources << /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
PARAGRAPHS = [
    "The valley's three weirs were inspected between April and June, when the river was low enough to walk "
    "the aprons. Two are sound. At the third, below the old paper mill, water has found a way under the left "
    "abutment and carries out a little gravel with every flood.",
    "Divers measured a hollow 140 centimetres deep behind the sheet piles. It has grown by about a fifth "
    "since the survey of 2019, and most of that growth followed one storm. Nothing suggests that the wall "
    "will move this winter, but the footpath above it should stay closed to vehicles.",
    "We considered grouting the hollow, driving a second row of piles, and removing the weir altogether. "
    "Removal is cheapest over thirty years and would open 12 kilometres of spawning ground to trout. It "
    "would also lower the mill pond, which the rowing club and two farms depend on.",
    "The board is asked to approve grouting now, and to pay for a study of removal before the next "
    "inspection. Residents will be able to read the drawings at the library, and to comment in writing "
    "until the end of November.",
]
TABLE = [
    ["Weir", "Built", "Height", "Repairs"],
    ["Upper", "1868", "215", "12"],
    ["Middle", "1904", "170", "7"],
    ["Mill", "1791", "305", "105"],
]
TABLE_NOTE = "Heights are in centimetres, and repairs are counted since each weir was built."

DOCLING = """
import sys
from pathlib import Path
from docling.datamodel.accelerator_options import AcceleratorOptions
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import TransformersVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline

source, folder, dtype = sys.argv[1:]
engine = TransformersVlmEngineOptions(torch_dtype=dtype, compile_model=False)
options = VlmPipelineOptions(
    vlm_options=VlmConvertOptions.from_preset("granite_docling", engine_options=engine),
    accelerator_options=AcceleratorOptions(device="cpu", num_threads=2),
)
converter = DocumentConverter(
    format_options={InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)}
)
converter.initialize_pipeline(InputFormat.PDF)
Path(folder).mkdir()
for result in converter.convert_all(sorted(Path(source).iterdir())):
    Path(folder, result.input.file.stem + ".md").write_text(result.document.export_to_markdown())
"""


def text(words: str, x: float, y: float, size: int = 11) -> str:
    return f"BT /F {size} Tf {x} {y} Td ({words}) Tj ET "


def prose_page() -> tuple[str, str]:
    """A page's content, and the text that it shows."""
    content, y = text("The state of the weirs", 72, 760, 18), 720
    for paragraph in PARAGRAPHS:
        for line in textwrap.wrap(paragraph, 88):
            content, y = content + text(line, 72, y), y - 15
        y -= 12
    return content, " ".join(["The state of the weirs", *PARAGRAPHS])


def table_page() -> tuple[str, str]:
    content = text("Measurements", 72, 760, 18) + text(TABLE_NOTE, 72, 725)
    for row, cells in enumerate(TABLE):
        for column, cell in enumerate(cells):
            x, y = 72 + 110 * column, 670 - 26 * row
            content += f"{x} {y} 110 26 re S " + text(cell, x + 8, y + 9)
    return content, " ".join(["Measurements", TABLE_NOTE, *(cell for row in TABLE for cell in row)])


def words_of(markdown: str) -> list[str]:
    """Without comments, tags, links to figures and our marks of doubt."""
    return re.findall(r"\w+", re.sub(r"<[^>]*>|!\[.*?\)|> \*\*Check page.*", " ", markdown))


def measure(command: list[str], pages: list[tuple[str, str]]) -> tuple[float, float, int]:
    """Seconds for a whole process, the share of words that are right and in order, and words invented."""
    with tempfile.TemporaryDirectory() as scratch:
        source, folder = Path(scratch, "in"), Path(scratch, "out")
        source.mkdir()
        (source / "weirs.pdf").write_bytes(pdf([content for content, _ in pages], FONT, size=(595, 842)))
        arguments = [
            word.format(source=source, folder=folder) if "{" in word[:1] else word for word in command
        ]
        start = time.perf_counter()
        run = subprocess.run(
            arguments, capture_output=True, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"}
        )
        seconds = time.perf_counter() - start
        if run.returncode not in (0, 3):
            raise AssertionError(run.stderr)
        found = words_of((folder / "weirs.md").read_text())
    known = words_of(" ".join(shown for _, shown in pages))
    matches = difflib.SequenceMatcher(None, known, found, autojunk=False).get_matching_blocks()
    return (
        seconds,
        sum(match.size for match in matches) / len(known),
        (Counter(found) - Counter(known)).total(),
    )


def run(settings: Settings) -> None:
    if not (environment := os.environ.get("MMPROC_BENCHMARKS_DOCLING")):
        print("convert: skipped, since MMPROC_BENCHMARKS_DOCLING names no environment", file=sys.stderr)
        return
    from huggingface_hub import snapshot_download

    snapshot_download(MODEL)  # keeps the download out of the measurement
    commands = {
        "docling": [f"{environment}/bin/python", "-c", DOCLING, "{source}", "{folder}", DTYPE],
        "mmproc": [sys.executable, "-m", "mmproc", "convert", "{source}", "{folder}", "--dtype", DTYPE],
    }
    # The blank page is timed apart, since sparing it would flatter the speed of reading.
    documents = {"A page of prose and one with a table": [prose_page(), table_page()]}
    documents["One short line, and a blank page"] = [(text("Appendix", 72, 760, 18), "Appendix"), ("", "")]
    if settings.quick:
        documents = {"A table": [table_page()]}
    rows = []
    with on_cores(2):
        for name, pages in documents.items():
            results = {peer: measure(command, pages) for peer, command in commands.items()}
            rows += [
                [
                    name,
                    peer,
                    f"{right:.1%}",
                    invented,
                    duration(seconds),
                    ratio(results["docling"][0] / seconds),
                ]
                for peer, (seconds, right, invented) in results.items()
            ]
    headline("Converting two pages", rows[1][-1])
    header = ["Document", "Tool", "Words right", "Words invented", "Time", "Speed"]
    print_table(f"Documents: granite-docling-258M, {DTYPE}, 2 cores", header, rows)
