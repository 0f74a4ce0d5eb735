"""How uint8 frames become the array that a vision tower reads.

NumPy has no bfloat16, so an array of that type is uint16 with the same bits. In torch,
`torch.from_numpy(array).view(torch.bfloat16)` reads it without a copy.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from mmproc import checks

DType = Literal["float32", "bfloat16", "float16"]
DTYPES: dict[str, type[np.generic]] = {"float32": np.float32, "bfloat16": np.uint16, "float16": np.float16}
"""The NumPy type that holds each."""


def stored_as(values: NDArray[np.float32], dtype: DType) -> NDArray[Any]:
    """The nearest values of `dtype`, ties to even, in the NumPy type that holds it."""
    if dtype != "bfloat16":
        return values.astype(DTYPES[dtype], copy=False)
    bits = values.view(np.uint32)  # a bfloat16 is the upper half of a float32
    last_kept_bit = (bits >> 16) & 1
    return ((bits + 0x7FFF + last_kept_bit) >> 16).astype(np.uint16)


def rounded(values: NDArray[np.float32], dtype: DType) -> NDArray[np.float32]:
    """The nearest values of `dtype`, still as float32."""
    stored = stored_as(values, dtype)
    if dtype == "bfloat16":
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32, copy=False)


Pixels = NDArray[np.uint8]
Size = tuple[int, int]  # width, height
Order = Literal["channels_first", "channels_last", "strip", "pictures"]


@dataclass(frozen=True)
class PatchLayout:
    """How (T, H, W, 3) uint8 frames are cut, ordered and normalised for a vision tower.

    A patch is P × P pixels (`patch_size`) of F successive frames (`temporal_size`). The last frame is
    repeated to fill a group of F, which also repeats a still image. The N patches run by frame group, then
    by `block_size` × `block_size` block of patches in raster order, then in raster order within the block.

    `order` says how the values are arranged:

        "channels_first"   (N, 3·F·P·P)   a row is a patch, ordered channel, frame, y, x   (Qwen)
        "channels_last"    (N, F·P·P·3)   a row is a patch, ordered frame, y, x, channel   (Gemma 4)
        "strip"            (3, F·P, N·P)  one picture of all the patches side by side      (MiniCPM-V)
        "pictures"         (T, 3, H, W)   uncut frames or tiles, of any height and width   (LLaVA)

    "pictures" uses none of the three sizes.

    A level x, from 0 to 255, becomes (x − 255·mean) / (255·std), as in most of transformers' processors.
    Given `rescale`, it becomes (x·rescale − mean) / std, which can differ in the last bit. Each step is
    rounded to `precision`, and the result is then rounded to `cast_to`, if that is given.
    """

    patch_size: int
    block_size: int
    temporal_size: int
    mean: tuple[float, float, float]
    std: tuple[float, float, float]
    order: Order = "channels_first"
    rescale: float | None = None
    precision: DType = "float32"
    cast_to: DType | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", tuple(self.mean))  # so that a layout given lists can be hashed
        object.__setattr__(self, "std", tuple(self.std))
        checks.choice("order", self.order, get_args(Order))
        checks.choice("precision", self.precision, DTYPES)
        checks.choice("dtype", self.dtype, DTYPES)

    @property
    def dtype(self) -> DType:
        """The result's type."""
        return self.cast_to or self.precision

    def shape(self, frames: int, height: int, width: int) -> tuple[int, ...]:
        """The shape that frames of this size become."""
        if self.order == "pictures":
            return frames, 3, height, width
        side = self.patch_size
        groups = math.ceil(frames / self.temporal_size)
        patches = groups * (height // side) * (width // side)
        if self.order == "strip":
            return 3, self.temporal_size * side, patches * side
        return patches, 3 * self.temporal_size * side**2

    @property
    def join_axis(self) -> int:
        """The axis of `shape` along which one item follows another."""
        return 2 if self.order == "strip" else 0

    def coefficients(self) -> tuple[np.float32, NDArray[np.float32], NDArray[np.float32]]:
        """The scale, and each channel's mean and std, for which a level x becomes (x·scale − mean) / std."""
        mean, std = np.array([self.mean, self.std], np.float32)
        if self.rescale is None:
            return np.float32(1), mean * np.float32(255), std * np.float32(255)
        return np.float32(self.rescale), mean, std

    def values(self) -> NDArray[np.float32]:
        """(3, 256): what each level of each channel becomes."""
        scale, mean, std = self.coefficients()
        scaled = rounded(np.arange(256, dtype=np.float32) * scale, self.precision)
        centred = rounded(scaled - rounded(mean, self.precision)[:, None], self.precision)
        return rounded(centred / rounded(std, self.precision)[:, None], self.precision)
