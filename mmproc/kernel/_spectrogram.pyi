from typing import Any

from numpy.typing import NDArray

def mel_spectra(
    signal: NDArray[Any],
    window: NDArray[Any],
    turns: NDArray[Any],
    weights: NDArray[Any],
    bounds: NDArray[Any],
    out: NDArray[Any],
    hop: int,
    squared: bool,
    /,
) -> bool:
    """Fill `out` as `MelSpectrogram` does. False unless the transform's length is made of 2s and 5s."""
