"""Text and images give transformers' tensors."""

import numpy as np
import pytest
from PIL import Image

from tests.processor.reference import image, user
from tests.support.media import SAMPLES, photo

TEXT = "Décris ça:  12 345.6\n\n1. 第一 🙂 e\u0301 <b>a<"


def picture(width, height, seed=0):
    return Image.fromarray(photo(width, height, seed))


def few_tiles(reference):
    """The real SmolVLMs make 17 tiles of any picture. Fewer are as good a test, and quicker."""
    return {"size": {"longest_edge": 700}} if reference.tiled else None


@pytest.mark.parametrize("add_generation_prompt", [True, False])
def test_text_only(reference, add_generation_prompt):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": TEXT},
        {"role": "assistant", "content": " Two  spaces "},
        user("one ", "two"),
    ]
    expected = reference.expected(messages, add_generation_prompt=add_generation_prompt)
    reference.check(messages, expected, add_generation_prompt=add_generation_prompt)


def test_a_jpeg_file_at_the_default_budget(reference):
    messages = [user(image(str(SAMPLES / "cat.jpg")), "What is this?")]
    reference.check(messages, reference.expected(messages))


def test_odd_sizes(reference):
    for size in [(1, 1), (13, 27), (42, 70), (333, 97), (5, 611), (1000, 5), (513, 512)]:
        messages = [user("Look:", image(picture(*size)))]
        options = few_tiles(reference)
        reference.check(messages, reference.expected(messages, options), mm_processor_kwargs=options)


def test_several_images_over_several_turns(reference):
    messages = [
        user(image(picture(200, 150, 1)), image(picture(90, 301, 2)), TEXT),
        {"role": "assistant", "content": [{"type": "text", "text": "A cat."}]},
        user("And ", image(picture(200, 150, 1)), " or ", image(picture(64, 64, 3)), "?"),
    ]
    options = few_tiles(reference)
    reference.check(messages, reference.expected(messages, options), mm_processor_kwargs=options)


def test_random_sizes_and_budgets(reference):
    random = np.random.default_rng(7)
    for seed in range(8):
        if reference.tiled:
            options = {
                "size": {"longest_edge": int(random.integers(40, 1100))},
                "do_image_splitting": seed % 4 > 0,
            }
        else:
            least, most = sorted(random.integers(1000, 300_000, 2).tolist())
            options = {"size": {"shortest_edge": least, "longest_edge": most}}
        messages = [user(image(picture(*random.integers(20, 700, 2).tolist(), seed)), "?")]
        expected = reference.expected(messages, options)
        reference.check(messages, expected, mm_processor_kwargs=options)
        if not reference.tiled:
            reference.check(messages, expected, mm_processor_kwargs={"min_pixels": least, "max_pixels": most})
