"""Where a server listens, and who may reach it there."""

from __future__ import annotations

import ipaddress
import os
import re
import stat
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from mmproc.errors import CacheError, OptionError

_MAX_SOCKET_PATH = 107 if sys.platform == "linux" else 103
_TCP = re.compile(r"tcp://(?P<host>\[[0-9a-fA-F:.]+\]|[A-Za-z0-9][\w.-]*|\*):(?P<port>\d{1,5})", re.ASCII)


@dataclass(frozen=True)
class Endpoint:
    """A checked address. Making one opens no socket and looks up no name."""

    address: str
    path: Path | None = None
    """The socket file, for `ipc://`."""
    keys: Path | None = None
    """The folder of CURVE keys, if the connection is to use them."""

    @classmethod
    def parse(cls, text: str | None, keys: str | os.PathLike[str] | None = None) -> Endpoint:
        """None stands for the default endpoint."""
        text = default_endpoint() if text is None else text
        if keys is None and text.startswith("tcp://"):
            keys = os.environ.get("MMPROC_CACHE_KEYS")
        folder = Path(os.path.expanduser(keys)).absolute() if keys else None
        if text.startswith("ipc://"):
            path = _socket_path(text.removeprefix("ipc://"))
            return cls(f"ipc://{path}", path, folder)
        match = _TCP.fullmatch(text)
        if not match or not 0 < int(match["port"]) < 2**16:
            raise OptionError(f"a cache endpoint is ipc:///path/to/socket or tcp://host:port, got {text!r}")
        host = "127.0.0.1" if match["host"].lower() == "localhost" else match["host"]
        if not folder and not _is_loopback(host):
            raise OptionError(
                f"{text} is beyond loopback, which needs CURVE keys: make them with "
                "`mmproc cache keygen FOLDER`, and name that folder with --keys or MMPROC_CACHE_KEYS"
            )
        return cls(f"tcp://{host}:{match['port']}", None, folder)


def _socket_path(name: str) -> Path:
    # ZeroMQ reads "@name" as an abstract socket, which any user can reach, and "*" as a random name.
    if not name or name[0] in "@*" or "\0" in name:
        raise OptionError(f"an ipc:// endpoint must name a file, got {'ipc://' + name!r}")
    path = Path(os.path.expanduser(name)).absolute()
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise OptionError(f"a socket's path can be at most {_MAX_SOCKET_PATH} bytes long, got {path}")
    return path


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def default_endpoint() -> str:
    """Where `mmproc cache serve` listens unless told otherwise: in a folder only this user can enter."""
    runtime = os.environ.get("XDG_RUNTIME_DIR", "")
    if os.path.isabs(runtime) and os.access(runtime, os.W_OK):
        folder = Path(runtime, "mmproc")
    else:
        folder = Path(tempfile.gettempdir(), f"mmproc-{os.getuid()}")
    try:
        make_private_folder(folder)
    except OSError as error:
        raise CacheError(f"cannot make {folder}: {error.strerror}") from None
    return f"ipc://{folder / 'cache.sock'}"


def make_folders(folder: Path) -> None:
    """Make the folder and its missing parents, for this user alone. One that exists is left as it is."""
    if not folder.is_dir():
        make_folders(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


def make_private_folder(folder: Path) -> None:
    """Make or take over a folder of mmproc's own, refusing one that somebody else may have put there."""
    make_folders(folder)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise CacheError(f"{folder} is a link or belongs to another user, so it cannot be kept private")
    if status.st_mode & 0o077:
        folder.chmod(0o700)
