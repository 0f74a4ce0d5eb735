"""The jobs behind fixtures/ae4778e/, shared by `write_table_fixtures.py` and the tests.

As in `scenes.py`, they stand for users' programs. Don't change them to mend a test.
"""

from contextlib import chdir

import numpy as np

from mmproc import GenerationConfig
from mmproc.batch import preprocess, run_batch
from tests.released import scenes

FOLDER = "ae4778e"

# Each job's input and options. In each, the row "last" is the one that the release did not finish.
JOBS = {
    "kept": ("kept.parquet", {"prompt": "Read it.", "keep": "price,seen,span,raw,boxes", "dpi": 20}),
    "dated": ("dated.xlsx", {"prompt_template": "{title} of {day}, at {share}?", "keep": "day,share"}),
    "labelled": ("labelled.parquet", {"prompt_template": "Is it a {label}?", "keep": "label"}),
    "prompted": ("prompted.csv", {"prompt": "What is this?"}),
    "plain": ("plain.jsonl", {}),
    "zipped": ("zipped.zip", {"prompt": "Read it.", "dpi": 20}),
}
# Families whose shards need version 2: two for their items' fields, and one that transformers preprocesses.
SHARD_FAMILIES = ["llava_next", "lfm2_vl", "janus"]


def answer(root, name, **more):
    rows, options = JOBS[name]
    return run_batch(
        root / "checkpoints" / scenes.MODEL,
        root / FOLDER / rows,
        root / FOLDER / f"{name}_answers.jsonl",
        GenerationConfig(max_new_tokens=1),
        device="cpu",
        workers=1,
        mm_processor_kwargs=scenes.SMALL,
        **options | more,
    )


def write_shards(root, family, *more_rows):
    rows = [{"id": "cat", "prompt": "What is this?", "image": "media/cat.png"}, *more_rows]
    with chdir(root):
        return preprocess(f"checkpoints/{family}", rows, f"{FOLDER}/shards/{family}", workers=1)


def describe(inputs):
    """What the model is given, and where each item lies in it."""
    tensors = {name: scenes.digest(np.asarray(each)) for name, each in inputs.to_transformers("np").items()}
    spans = [[[span.offset, span.length] for span in item.spans] for item in inputs.items]
    return {"tensors": tensors, "spans": spans, "sizes": [list(item.source_size) for item in inputs.items]}
