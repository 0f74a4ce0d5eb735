"""Finds the classes that serve a checkpoint: built in, registered by decorator, or from an entry point."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import CheckpointError, OptionError
from mmproc.families.conversions import CONVERSIONS_BY_ARCHITECTURE
from mmproc.families.table import FAMILIES

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")


class Registry(Generic[T]):
    """One kind of class, by family name: a `model_type`, or "model_type:ProcessorClass".

    A class that was registered by decorator comes first, then an entry point, then a built-in one. An entry
    point's name is the family name, and its value is the class or a module that registers one.
    """

    def __init__(self, what: str, file: Literal["pixels", "tokens", "model"], entry_point_group: str) -> None:
        self._what = what
        self._file = file
        self._group = entry_point_group
        self._classes: dict[str, T] = {}
        self._built_in = {name: family for name, family in FAMILIES.items() if getattr(family, file)}

    def register(self, *model_types: str) -> Callable[[T], T]:
        """A class decorator. It replaces whatever these names had, a built-in class included."""
        if not model_types or not all(isinstance(name, str) for name in model_types):
            raise OptionError('register takes model types, as in @register("my_vl")')

        def decorate(cls: T) -> T:
            for name in model_types:
                self._classes[name] = cls
            return cls

        return decorate

    def get(self, model_type: str) -> T:
        """The class for this name. An unknown name is refused with the list of known ones."""
        if model_type not in self._classes:
            self._import_plug_in(model_type)
        if model_type in self._classes:
            return self._classes[model_type]
        if model_type not in self._built_in:
            known = ", ".join(self.model_types())
            raise CheckpointError(f"no {self._what} for model type {model_type!r}; known types: {known}")
        family = self._built_in[model_type]
        module = import_module(f"mmproc.families.{family.folder}.{self._file}")
        built_in: T = getattr(module, getattr(family, self._file))
        return built_in

    def model_types(self) -> list[str]:
        """Every known name, loaded or not."""
        return sorted({*self._classes, *self._built_in, *self._plug_ins()})

    def __contains__(self, name: str) -> bool:
        return self.holds(name) or self.is_installed(name)

    def holds(self, name: str) -> bool:
        """Whether the name is built in or already registered. Unlike `in`, it never searches packages."""
        return name in self._classes or name in self._built_in

    def is_installed(self, name: str) -> bool:
        """Whether a package has an entry point of this name."""
        return name in self._plug_ins()

    def _import_plug_in(self, name: str) -> None:
        entries = self._plug_ins().get(name, {})
        if len(entries) > 1:
            raise CheckpointError(f"the plug-ins {' and '.join(entries)} both serve {name}; uninstall one")
        for entry in entries.values():
            if _is_being_imported(entry.module):  # it asks for the built-in class, to derive its own
                return
            try:
                loaded = entry.load()
            except Exception as error:
                raise CheckpointError(f"the plug-in {entry.value} failed to load: {error}") from error
            if entry.attr:
                self._classes.setdefault(name, loaded)
            elif name not in self._classes:
                raise CheckpointError(f"the plug-in {entry.value} registers no {self._what} for {name}")

    def _plug_ins(self) -> dict[str, dict[str, EntryPoint]]:
        return _entry_points(self._group, tuple(sys.path))


@cache
def _entry_points(group: str, search_path: tuple[str, ...]) -> dict[str, dict[str, EntryPoint]]:
    """A group's entry points by name and value. Reading them is slow, so it is done once for each path."""
    from importlib.metadata import entry_points

    found: dict[str, dict[str, EntryPoint]] = {}
    for entry in entry_points(group=group):
        found.setdefault(entry.name, {})[entry.value] = entry
    return found


def _is_being_imported(module: str) -> bool:
    """Whether this thread is running the module's top level."""
    return any(
        frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == module
        for frame, _ in traceback.walk_stack(None)
    )


# Each package exports its registry with the type of its classes. They are made here, below those packages,
# so that plain data such as `ModelInputs` can find its encoding.
IMAGE_PROCESSORS: Registry[Any] = Registry("image processor", "pixels", "mmproc.image_processors")
ENCODINGS: Registry[Any] = Registry("encoding", "tokens", "mmproc.encodings")
MODELS: Registry[Any] = Registry("model adapter", "model", "mmproc.models")


def has_family(name: str) -> bool:
    """Whether mmproc or a plug-in preprocesses the checkpoints of this family name."""
    return name in ENCODINGS or name in IMAGE_PROCESSORS


def family_name(checkpoint: Checkpoint) -> str:
    """The name under which the checkpoint's classes are registered.

    It is the `model_type`, unless an encoding is registered for that type with a class that the checkpoint
    names. So a `llava` checkpoint that names `PixtralProcessor` is "llava:PixtralProcessor". An installed
    plug-in that preprocesses the whole type comes before such a built-in name.
    """
    model_type = checkpoint.model_type
    is_taken_over = ENCODINGS.is_installed(model_type) and IMAGE_PROCESSORS.is_installed(model_type)
    for class_name in checkpoint.class_names:
        name = f"{model_type}:{class_name}"
        gives_way = is_taken_over and name in FAMILIES and not ENCODINGS.is_installed(name)
        if name in ENCODINGS and not gives_way:
            return name
    if model_type in FAMILIES and not is_taken_over:
        _refuse_makers_layout(checkpoint)
    return model_type


def _refuse_makers_layout(checkpoint: Checkpoint) -> None:
    """Some have the `model_type` of transformers' layout. A conversion always has a `vision_config`."""
    for class_name in checkpoint.class_names:
        if class_name in CONVERSIONS_BY_ARCHITECTURE and "vision_config" not in checkpoint.config:
            raise CheckpointError(
                f"{checkpoint.name} needs its maker's own code, and mmproc never runs remote code. "
                f"Use a conversion to transformers' layout, such as {CONVERSIONS_BY_ARCHITECTURE[class_name]}"
            )
