"""Every refusal that mmproc raises."""

from __future__ import annotations

from collections.abc import Sequence


class MMProcError(Exception):
    """Base class of every refusal. The message names the cause and, where there is one, the item."""


class OptionError(MMProcError, ValueError):
    """An option is unknown, of the wrong type, out of range, or contradicts another."""


class NotNativeError(OptionError):
    """Something that needs a native family was asked of a model that transformers preprocesses."""

    @classmethod
    def of(cls, what: str, model_type: str) -> NotNativeError:
        return cls(f"{what} needs a native family, and {model_type} is preprocessed by transformers")


class NotNativeWarning(UserWarning):
    """A model has no family in mmproc, so transformers preprocesses it."""


class OptionWarning(UserWarning):
    """An option is valid, but has no effect beside the others."""


class MediaWarning(UserWarning):
    """Part of a file was left out: pages that were not asked for, or what was damaged."""


class RequestError(MMProcError, ValueError):
    """The messages or the request are malformed, or the model cannot take them."""


class CheckpointError(MMProcError):
    """The checkpoint is missing, incomplete, or of a kind that mmproc does not support."""


class PluginError(MMProcError):
    """A family's class breaks its contract. The fault is in the plug-in, not the checkpoint or request."""


class MissingDependencyError(MMProcError, ImportError):
    """An optional package is needed. The message names the extra that installs it."""


class LimitError(MMProcError, ValueError):
    """A request is past a limit. The message names the limit."""


class ContextLengthError(LimitError):
    """The prompt leaves no room for a new token."""


class MediaError(MMProcError):
    """An image or a video cannot be used."""


class SourceError(MediaError):
    """The bytes cannot be had: a missing file, a failed download, a malformed data URL."""


class PolicyError(SourceError):
    """The `MediaPolicy` forbids this file or host."""


class DecodeError(MediaError):
    """The bytes are not a whole image or video."""


class CacheError(MMProcError):
    """The cache server cannot start, or a command cannot reach it."""


class UuidError(MMProcError):
    """Parts that carry only a uuid cannot be served. `uuids` lists those to send again with data."""

    def __init__(self, message: str, uuids: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.uuids = list(uuids)


class UuidMissError(UuidError):
    """The cache does not hold these uuids for this model and these options."""


class CacheDisabledError(UuidError):
    """A part carries only a uuid, and the cache is off."""


class GenerationError(MMProcError):
    """The model failed on a request, for example for want of device memory."""


class DeviceError(GenerationError):
    """The device is in a state that no request can run in, as after a CUDA fault. Start a new process."""


class BatchError(MMProcError):
    """A batch job cannot start or go on."""


def one_line(message: object) -> str:
    """A message for a terminal. It may quote a file's name, so whatever does not print is escaped."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in str(message))


def format_warning(message: object, *_: object, **__: object) -> str:
    """What the commands and their workers set `warnings.formatwarning` to."""
    return f"warning: {one_line(message)}\n"


class located:
    """Puts `where` in front of the message of any refusal raised inside its `with` block.

    A request enters about twenty of these, and a class takes a third of `contextmanager`'s time.
    """

    def __init__(self, where: str) -> None:
        self._where = where

    def __enter__(self) -> None:
        pass

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, MMProcError):
            error.args = (f"{self._where}: {error}", *error.args[1:])
            if isinstance(error, ImportError):  # prints `msg`, not `args`
                error.msg = error.args[0]
