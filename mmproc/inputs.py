"""What the processor returns: plain data that pickles small and needs no processor to use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from mmproc import checks, registry
from mmproc.errors import MissingDependencyError, NotNativeError, OptionError, RequestError
from mmproc.kernel.layout import DTYPES, DType
from mmproc.media_item import Ints, MediaItem, Modality, Span

__all__ = ["DelegatedInputs", "Ints", "MediaItem", "Modality", "ModelInputs", "Span", "Turn"]

FRACTION_STEPS = 1 << 24  # in one position: all that float32 can tell apart


class Turn(NamedTuple):
    """One message's `input_ids[start:end]`: from after its role header through its end-of-turn token."""

    message: int
    """The message's index in the request, counting any that were dropped."""
    role: str
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class ModelInputs:
    """One packed prompt of N tokens."""

    model_type: str
    """The name that the family is registered under: see `mmproc.registry.family_name`."""
    input_ids: Ints = field(repr=False)
    """(N,)"""
    token_type_ids: Ints = field(repr=False)
    """(N,): 0 for text, and else the token type of the item's kind: 1 image, 2 video, 3 audio."""
    position_ids: Ints = field(repr=False)
    """(3, N): time, row and column. The rows are equal for a family with 1-D positions.

    They are float32 where a family times frames in fractions of a position, and this prompt has any.
    """
    items: tuple[MediaItem, ...] = ()
    """In prompt order."""
    token_extras: Mapping[str, Ints] = field(default_factory=dict, repr=False)
    """Further (N,) arrays that the family's model takes, by argument name. They are 0 for plain text."""
    changes: tuple[str, ...] = ()
    """What the overflow policy changed to make the prompt fit, and what damaged files lacked."""
    turns: tuple[Turn, ...] | None = field(default=None, repr=False)
    """Each message's tokens, in prompt order. None unless the call had `return_turns=True`."""
    is_truncated: bool = field(default=False, repr=False, kw_only=True)
    """Whether `overflow="truncate"` cut the prompt's end."""

    def __post_init__(self) -> None:
        shapes = [array.shape for array in (self.input_ids, self.token_type_ids, *self.token_extras.values())]
        if set(shapes) != {(len(self),)} or self.position_ids.shape != (3, len(self)):
            raise OptionError(f"token arrays disagree: {shapes}, positions {self.position_ids.shape}")

    def __len__(self) -> int:
        return len(self.input_ids)

    @property
    def nbytes(self) -> int:
        """Roughly the memory that it holds."""
        tokens = (self.input_ids, self.token_type_ids, self.position_ids, *self.token_extras.values())
        return sum(array.nbytes for array in tokens) + sum(item.pixels.nbytes for item in self.items)

    @property
    def grid_thw(self) -> Ints:
        """(items, 3): each item's patches in time, height and width."""
        return np.array([item.grid_thw for item in self.items], np.int64).reshape(-1, 3)

    @property
    def next_position(self) -> Any:
        """The position, on all three axes, of the first token after the prompt."""
        return self.position_ids[:, -1:].max(initial=-1).item() + 1

    def with_tokens(self, token_ids: Sequence[int]) -> ModelInputs:
        """A copy with text tokens appended at continuing positions."""
        count = len(token_ids)
        positions = np.tile(self.next_position + np.arange(count, dtype=self.position_ids.dtype), (3, 1))
        return replace(
            self,
            input_ids=np.concatenate([self.input_ids, np.asarray(token_ids, np.int64)]),
            token_type_ids=np.pad(self.token_type_ids, (0, count)),
            position_ids=np.concatenate([self.position_ids, positions], axis=1),
            token_extras={name: np.pad(values, (0, count)) for name, values in self.token_extras.items()},
        )

    def to_transformers(
        self, return_tensors: Literal["pt", "np"] = "pt", *, dtype: Any = None
    ) -> dict[str, Any]:
        """What transformers' processor returns: a batch of one for `model.generate(**...)`.

        `dtype` is float32, bfloat16 or float16, by name or as torch's type. The pixels are written in it
        directly, and equal what casting them afterwards would give.
        NumPy has no bfloat16, so with "np" such pixels come as the same values in float32.
        """
        _check_return_tensors(return_tensors)
        if dtype is not None:
            dtype_name = _dtype_name(dtype)
            cast = replace(self, items=tuple(_cast(item, dtype_name) for item in self.items))
            return cast.to_transformers(return_tensors)
        encoding = registry.ENCODINGS.get(self.model_type)
        arrays = encoding.to_transformers(self)
        lists = {name: arrays.pop(name).tolist() for name in encoding.list_arguments if name in arrays}
        if return_tensors == "np":
            return {name: self.widened(array) for name, array in arrays.items()} | lists
        torch = _import_torch()
        tensors = {}
        for name, array in arrays.items():
            tensor = torch.from_numpy(array)
            tensors[name] = tensor.view(torch.bfloat16) if self._holds_bfloat16(array) else tensor
        return tensors | lists

    def widened(self, array: NDArray[Any]) -> NDArray[Any]:
        """One of the encoding's arrays, in float32 if it holds the bits of bfloat16 and else as it is."""
        if not self._holds_bfloat16(array):
            return array
        return (array.astype(np.uint32) << 16).view(np.float32)

    def _holds_bfloat16(self, array: NDArray[Any]) -> bool:
        if array.dtype != np.uint16:
            return False
        return any(view.layout.dtype == "bfloat16" for item in self.items for view in item.views)


@dataclass(frozen=True, eq=False)
class DelegatedInputs(ModelInputs):
    """A prompt that transformers' processor packed, for a model with no native family.

    It has no `items`, and its `position_ids` only count the tokens: the model works out its own.
    """

    arrays: Mapping[str, NDArray[Any]] = field(default_factory=dict, repr=False)
    """All that transformers' processor returned, as a batch of one."""
    lists: tuple[str, ...] = field(default=(), repr=False)
    """The names of those `arrays` that it returned as lists, which is how the model takes them."""

    @property
    def nbytes(self) -> int:
        return super().nbytes + sum(array.nbytes for array in self.arrays.values())

    @property
    def grid_thw(self) -> Ints:
        raise NotNativeError.of("grid_thw", self.model_type)

    def with_tokens(self, token_ids: Sequence[int]) -> ModelInputs:
        raise NotNativeError.of("with_tokens", self.model_type)

    def to_transformers(
        self, return_tensors: Literal["pt", "np"] = "pt", *, dtype: Any = None
    ) -> dict[str, Any]:
        """A copy of `arrays`. `dtype` applies to the pixels, and not to a list of numbers such as times."""
        _check_return_tensors(return_tensors)
        pixel_type = None if dtype is None else _dtype_name(dtype)
        return {
            name: array.tolist() if name in self.lists else _converted(array, return_tensors, pixel_type)
            for name, array in self.arrays.items()
        }


def require_family(inputs: ModelInputs, family: str) -> None:
    """Refuse inputs that another family's processor made."""
    if inputs.model_type != family:
        raise RequestError(f"the inputs are for a {inputs.model_type} model, and this one is {family}")


def pack_positions(positions: NDArray[Any]) -> NDArray[np.int64]:
    """Positions as the integers that the engine carries. Any fraction goes into the high 32 bits.

    So a whole position is itself, and adding 1 gives the next either way.
    """
    if positions.dtype.kind != "f":
        return positions
    fractions, wholes = np.modf(positions.astype(np.float64))
    return wholes.astype(np.int64) + ((fractions * FRACTION_STEPS).astype(np.int64) << 32)


def _converted(array: NDArray[Any], return_tensors: str, pixel_type: DType | None) -> Any:
    """A copy as a tensor or an array, rounded to `pixel_type` if it holds pixels."""
    is_rounded = pixel_type is not None and array.dtype.kind == "f" and array.ndim > 1
    if return_tensors == "np" and not is_rounded:
        return array.copy()
    torch = _import_torch()
    tensor = torch.tensor(array, dtype=getattr(torch, str(pixel_type)) if is_rounded else None)
    if return_tensors == "pt":
        return tensor
    return (tensor.float() if pixel_type == "bfloat16" else tensor).numpy()


def _check_return_tensors(return_tensors: str) -> None:
    if return_tensors not in ("pt", "np"):
        raise OptionError(f"return_tensors must be 'pt' or 'np', got {return_tensors!r}")


def _dtype_name(dtype: Any) -> DType:
    name: Any = str(dtype).removeprefix("torch.")
    return checks.choice("dtype", name, DTYPES)  # type: ignore[no-any-return]


def _import_torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise MissingDependencyError(
            "torch tensors need mmproc's 'torch' extra; return_tensors='np' works without it"
        ) from error
    return torch


def _cast(item: MediaItem, dtype: DType) -> MediaItem:
    """The same pixels, with layouts that write them as `dtype`."""
    views = [
        view if view.layout is None else replace(view, layout=replace(view.layout, cast_to=dtype))
        for view in item.view_plans
    ]
    return replace(item, layout=replace(item.layout, cast_to=dtype), view_plans=tuple(views))
