"""Shards from before a model had a family hold transformers' arrays, and are still answered."""

import numpy as np
import pytest
import torch

from mmproc import Collator, Engine, GenerationConfig
from mmproc.backends.base import Prepared
from mmproc.batch.output import codec
from mmproc.errors import RequestError
from mmproc.inputs import DelegatedInputs
from tests.support.hearing import hearer, question
from tests.support.media import photo

CONFIG = GenerationConfig(max_new_tokens=6, min_new_tokens=6, do_sample=False)


def stored(model, picture):
    """What ae4778e wrote of a question about the picture, read back."""
    arrays = {name: value.numpy() for name, value in model.reference(["image"], images=[picture]).items()}
    (ids,) = arrays["input_ids"]
    types = (ids == model.theirs.tokenizer.image_token_id).astype(np.int64)
    inputs = DelegatedInputs(model.name, ids, types, np.tile(np.arange(len(ids)), (3, 1)), arrays=arrays)
    return codec.loads(codec.dumps(Prepared(len(ids), CONFIG, inputs))).inputs


@pytest.mark.filterwarnings("ignore:At least one mel filter", "ignore::DeprecationWarning:transformers")
@pytest.mark.parametrize("name", ["qwen2_5_omni", "qwen3_omni_moe"])
def test_they_get_generates_tokens_among_paged_requests(name):
    model, pictures = hearer(name), [photo(96, 64, seed) for seed in range(2)]
    rows = [stored(model, picture) for picture in pictures]
    with torch.inference_mode():
        whole = [model.model.generate(**row.to_transformers(), max_new_tokens=6) for row in rows]
    expected = [tokens[0, -6:].tolist() for tokens in whole]
    assert expected[0] != expected[1]

    with Engine(model.model, model.ours) as engine:
        results = engine.generate([rows[0], question({"type": "image", "image": pictures[1]}), *rows], CONFIG)
        assert [list(result.token_ids) for result in results] == 2 * expected
        assert engine.info.backend == "paged" and engine.info.items_encoded == 1

        engine.abort(engine.add_request(rows[0], CONFIG))
        engine.add_request(rows[1], CONFIG)
        outputs = engine.step()
        engine.clear_caches()
        while engine.num_unfinished:
            outputs += engine.step()
        assert list(outputs[-1].result.token_ids) == expected[1]

    with pytest.raises(RequestError, match="preprocess them again"):  # ae4778e refused the model itself
        Collator(model.ours, labels="all")(rows)
