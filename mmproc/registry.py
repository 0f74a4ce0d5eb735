"""Finds the classes that serve a checkpoint: built in, registered by decorator, or from an entry point."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib import import_module
from importlib.machinery import PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, Literal, NamedTuple, TypeVar

from mmproc.checkpoint.files import Checkpoint
from mmproc.errors import CheckpointError, OptionError

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

T = TypeVar("T")


class Family(NamedTuple):
    """A row of families/table.py: a folder, a class from each of its files, and its names elsewhere."""

    folder: str
    pixels: str
    """The `ImageProcessor` in pixels.py."""
    tokens: str
    """The `Encoding` in tokens.py."""
    model: str | None = None
    """The `ModelAdapter` in model.py, or in `mmproc.models`. With None, transformers generates."""
    auto: Auto | None = None
    vllm: Vllm | None = None
    fastdeploy: str | None = None
    """The `model_type` by which FastDeploy knows it."""
    recipe: str | None = None
    """How it reads a page, by a name in the table's `RECIPES`. With None it gets the plain prompt."""


class Auto(NamedTuple):
    """The classes of transformers that `AutoProcessor` speeds up."""

    processor: str
    writers: Mapping[str, str]
    """For an image or video processor, the function of interop/auto/writers.py that writes its final tensor.

    One that is left out arranges its own, from what the kernel has normalised.
    """


class Vllm(NamedTuple):
    """The model class of vLLM's that takes the encoding's `vllm_fields`.

    A wrong tensor gives wrong answers with no error, so a row has this only if tests/vllm/ checks it.
    """

    name: str
    """Its architecture in vLLM's registry, less "ForConditionalGeneration"."""
    video_as_image: bool = False
    """A video goes in as one image, whose tiles are the frames."""
    video_lead: int = 0
    """How many tokens before a video's first placeholder vLLM needs in its range, to find the frames."""

    @property
    def architecture(self) -> str:
        return f"{self.name}ForConditionalGeneration"


class OtherType(NamedTuple):
    """A row of families/table.py for a model with no family."""

    model_class: str | None = None
    """transformers' class that answers in text, where `AutoModelForImageTextToText` loads none."""
    picture_adapter: str | None = None
    """The subfolder of the LoRA that it was trained to see with. Text goes without it."""
    conversion: str | None = None
    """A converted checkpoint to suggest, for a layout that needs its maker's own code."""


_TABLE = "mmproc.families.table"  # found by name, as a plug-in is: the families build on this module


def built_in_families() -> Mapping[str, Family]:
    """The table's rows, by family name."""
    families: Mapping[str, Family] = import_module(_TABLE).FAMILIES
    return families


def built_in_recipes() -> Mapping[str, str]:
    """For each recipe's name, its family's folder and its name in recipe.py there: "folder.NAME"."""
    recipes: Mapping[str, str] = import_module(_TABLE).RECIPES
    return recipes


def default_document_model() -> str:
    name: str = import_module(_TABLE).DOCUMENT_MODEL
    return name


def other_type(name: str) -> OtherType:
    """What the table says of a model with no family. Of most it says nothing, and every field is None."""
    other_types: Mapping[str, OtherType] = import_module(_TABLE).OTHER_TYPES
    return other_types.get(name, OtherType())


class Registry(Generic[T]):
    """One kind of class, by family name: a `model_type`, or "model_type:ProcessorClass".

    A class that was registered by decorator comes first, then an entry point, then a built-in one. An entry
    point's name is the family name, and its value is the class or a module that registers one.
    """

    def __init__(self, what: str, file: Literal["pixels", "tokens", "model"], package: str) -> None:
        """`package` exports the base classes, and gives its name to the group of entry points."""
        self._what = what
        self._file = file
        self._package = package
        self._classes: dict[str, T] = {}

    @cached_property
    def _built_in(self) -> dict[str, Family]:
        return {name: family for name, family in built_in_families().items() if getattr(family, self._file)}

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
        return self._classes[model_type] if model_type in self._classes else self.built_in(model_type)

    def built_in(self, model_type: str) -> T:
        """mmproc's own class for this name, even if a plug-in has replaced it."""
        if model_type not in self._built_in:
            known = ", ".join(self.model_types())
            raise CheckpointError(f"no {self._what} for model type {model_type!r}; known types: {known}")
        family = self._built_in[model_type]
        class_name = getattr(family, self._file)
        module = import_module(self._package)
        if not hasattr(module, class_name):
            module = import_module(f"mmproc.families.{family.folder}.{self._file}")
        built_in: T = getattr(module, class_name)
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

    def has_plug_in(self, name: str) -> bool:
        """Whether a class from outside mmproc serves this name, by decorator or by entry point."""
        return name in self._classes or self.is_installed(name)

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
        return _entry_points(self._package, tuple(sys.path))


@cache
def _entry_points(group: str, search_path: tuple[str, ...]) -> dict[str, dict[str, EntryPoint]]:
    """A group's entry points by name and value, read once for each search path."""
    if not _may_have_plug_ins(search_path):
        return {}
    from importlib.metadata import entry_points

    found: dict[str, dict[str, EntryPoint]] = {}
    for entry in entry_points(group=group):
        found.setdefault(entry.name, {})[entry.value] = entry
    return found


@cache
def _may_have_plug_ins(search_path: tuple[str, ...]) -> bool:
    """False if no package mentions one of our groups, which is usual.

    It spares each process the import of `importlib.metadata`, which parses every package's entry points.
    Packages in a zip file, or from a finder of their own, are left to that library.
    """
    if any(hasattr(finder, "find_distributions") for finder in sys.meta_path if finder is not PathFinder):
        return True
    for folder in search_path:
        if os.path.isfile(folder):
            return True
        for name in os.listdir(folder or ".") if os.access(folder or ".", os.R_OK) else ():
            if name.lower().endswith("-info"):  # dist-info or egg-info
                with suppress(OSError):
                    if b"[mmproc." in Path(folder, name, "entry_points.txt").read_bytes():
                        return True
    return False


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


def is_replaced(name: str) -> bool:
    """Whether a plug-in has a say in how the checkpoints of this family name are preprocessed."""
    return ENCODINGS.has_plug_in(name) or IMAGE_PROCESSORS.has_plug_in(name)


def family_name(checkpoint: Checkpoint) -> str:
    """The name under which the checkpoint's classes are registered.

    It is the `model_type`, unless an encoding is registered for that type with a class that the checkpoint
    names: then it is "type:Class". An installed plug-in that preprocesses the whole type comes before such a
    built-in name.
    """
    model_type = checkpoint.model_type
    has_plug_in = ENCODINGS.is_installed(model_type) and IMAGE_PROCESSORS.is_installed(model_type)
    for class_name in checkpoint.class_names:
        name = f"{model_type}:{class_name}"
        gives_way = has_plug_in and name in built_in_families() and not ENCODINGS.is_installed(name)
        if name in ENCODINGS and not gives_way:
            return name
    if model_type in built_in_families() and not has_plug_in:
        _refuse_makers_layout(checkpoint)
    return model_type


def _refuse_makers_layout(checkpoint: Checkpoint) -> None:
    """Some have the `model_type` of transformers' layout. A conversion always has a `vision_config`."""
    for class_name in checkpoint.class_names:
        conversion = other_type(class_name).conversion
        if conversion and "vision_config" not in checkpoint.config:
            raise CheckpointError(
                f"{checkpoint.name} needs its maker's own code, and mmproc never runs remote code. "
                f"Use a conversion to transformers' layout, such as {conversion}"
            )
