"""The C spectrogram against NumPy's transform."""

import numpy as np
import pytest

from mmproc.image_processors import hearing
from tests.support.sounds import sweep


@pytest.mark.skipif(hearing._spectrogram is None, reason="the extension is not built")
@pytest.mark.parametrize(("frame", "fft"), [(320, 512), (320, 1024), (400, 400), (10, 10), (300, 300)])
@pytest.mark.parametrize("squared", [False, True])
def test_it_gives_numpys_values_even_far_below_a_loud_tone(frame, fft, squared, monkeypatch):
    spectrogram = hearing.MelSpectrogram(np.linspace(0, 8000, 42), 16_000, frame, 160, fft, equal_area=False)
    signal = sweep(1)[: frame + 20 * 160]
    native, portable = np.full((2, 21, 40), np.nan, np.float32)
    spectrogram.fill(signal, native, squared=squared)
    monkeypatch.setattr(hearing, "_spectrogram", None)
    spectrogram.fill(signal, portable, squared=squared)
    np.testing.assert_allclose(native, portable, rtol=1e-5, atol=1e-12, equal_nan=False)
