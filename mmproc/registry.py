"""Finds a family's classes by the `model_type` in its config.json."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Generic, TypeVar

from mmproc.errors import CheckpointError, OptionError

T = TypeVar("T")


class Registry(Generic[T]):
    """Classes by model type: registered by decorator, built in, or named by an entry point.

    `builtins` maps a model type to the module that registers it, which is imported on first use. An entry
    point's name is the model type, and its value is the class or a module that registers one.
    """

    def __init__(self, what: str, builtins: Mapping[str, str], entry_point_group: str) -> None:
        self._what = what
        self._builtins = builtins
        self._group = entry_point_group
        self._classes: dict[str, T] = {}

    def register(self, *model_types: str) -> Callable[[T], T]:
        """A class decorator. It replaces whatever these model types had, a built-in class included."""
        if not model_types or not all(isinstance(name, str) for name in model_types):
            raise OptionError('register takes model types, as in @register("my_vl")')

        def decorate(cls: T) -> T:
            for name in model_types:
                # A built-in module loads late, and must not displace a class that was registered before it.
                if name not in self._classes or cls.__module__ != self._builtins.get(name):
                    self._classes[name] = cls
            return cls

        return decorate

    def get(self, model_type: str) -> T:
        """The class for this model type. An unknown type is refused with the list of known ones."""
        if model_type not in self._classes:
            self._load(model_type)
        if model_type not in self._classes:
            known = ", ".join(self.model_types())
            raise CheckpointError(f"no {self._what} for model type {model_type!r}; known types: {known}")
        return self._classes[model_type]

    def model_types(self) -> list[str]:
        """Every known model type, loaded or not."""
        from importlib.metadata import entry_points

        return sorted({*self._classes, *self._builtins, *entry_points(group=self._group).names})

    def _load(self, model_type: str) -> None:
        if model_type in self._builtins:
            import_module(self._builtins[model_type])
            return
        from importlib.metadata import entry_points

        for entry in entry_points(group=self._group, name=model_type):
            try:
                loaded = entry.load()
            except Exception as error:
                raise CheckpointError(f"the plug-in {entry.value} failed to load: {error}") from error
            if entry.attr:
                self._classes.setdefault(model_type, loaded)
