"""A region of a PDF's page: its pixels and its text."""

import numpy as np
import pypdf
import pytest

from mmproc import Limits, MediaPolicy
from mmproc.media import DecodeOptions, open_source
from mmproc.media.documents.pdf import Pdf
from tests.support.media import SAMPLES

REPORT = SAMPLES.parent / "documents" / "report.pdf"
SENTENCE = "The table gives the weight of each crop in kilograms."


def opened(path):
    return Pdf(open_source(path, MediaPolicy(), Limits()), DecodeOptions(), Limits())


def test_a_region_is_that_part_of_the_page():
    pdf = opened(REPORT)
    whole, part = pdf.draw(1, (800, 1000)), pdf.draw(1, (400, 300), (0.25, 0.1, 0.75, 0.4))
    assert part.min() < 100
    assert np.abs(part.astype(int) - whole[100:400, 200:600]).mean() < 0.1


@pytest.mark.parametrize(("angle", "region"), [(0, (0, 0.14, 1, 0.19)), (90, (0.81, 0, 0.86, 1))])
def test_a_region_has_the_text_that_is_shown_there(tmp_path, angle, region):
    writer = pypdf.PdfWriter(clone_from=REPORT)
    writer.pages[1].rotate(angle)
    writer.write(tmp_path / "turned.pdf")
    pdf = opened(tmp_path / "turned.pdf")
    assert pdf.text(1, region) == SENTENCE
    assert SENTENCE in pdf.text(1) and "Crop Beds Weight" in pdf.text(1)
    assert not pdf.has_images(1)
