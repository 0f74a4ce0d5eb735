"""CURVE keys, which encrypt a connection and admit only known clients. They are ZeroMQ certificates."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import zmq
import zmq.auth
from zmq.auth.thread import ThreadAuthenticator

from mmproc.cache.endpoint import make_folders
from mmproc.errors import CacheError, OptionError

_DOMAIN = "mmproc"


def write_keys(folder: Path) -> None:
    """Make the server's key pair and one for clients. Existing keys are never replaced."""
    files = [folder / f"{name}.{kind}" for name in ("server", "client") for kind in ("key", "key_secret")]
    try:
        if taken := [file.name for file in files if file.exists()]:
            raise CacheError(f"{folder} already holds {taken[0]}; choose another folder")
        make_folders(folder)
        for file in files:
            file.touch(0o600, exist_ok=False)
        for name in ("server", "client"):
            zmq.auth.create_certificates(folder, name)
    except OSError as error:
        raise CacheError(f"cannot write keys to {folder}: {error.strerror}") from None


def _read(file: Path) -> tuple[bytes, bytes]:
    """The public key, and the secret one, which is empty in a `.key` file."""
    try:
        public, secret = zmq.auth.load_certificate(file)
        if file.suffix == ".key_secret" and not (secret and zmq.curve_public(secret) == public):
            raise ValueError("not a key pair")
        zmq.curve_public(public)  # raises unless it is 32 bytes in Z85
    except (OSError, ValueError, IndexError, zmq.ZMQError):
        fault = "is unreadable or damaged" if os.path.exists(file) else "is missing"
        raise OptionError(f"the CURVE key {file} {fault}; `mmproc cache keygen` makes keys") from None
    return public, secret or b""


def client_options(folder: Path) -> dict[int, bytes]:
    """The socket options of a client that holds the keys in `folder`."""
    public, secret = _read(folder / "client.key_secret")
    server, _ = _read(folder / "server.key")
    return {zmq.CURVE_PUBLICKEY: public, zmq.CURVE_SECRETKEY: secret, zmq.CURVE_SERVERKEY: server}


@contextmanager
def guarded(socket: zmq.Socket[bytes], folder: Path) -> Iterator[None]:
    """Make `socket` admit only the clients whose public key is a `.key` file in `folder`."""
    socket.curve_publickey, socket.curve_secretkey = _read(folder / "server.key_secret")
    socket.curve_server = True
    socket.zap_domain = _DOMAIN.encode()
    admitted = _Admitted(folder)
    authenticator = ThreadAuthenticator(socket.context)
    authenticator.start()
    authenticator.configure_curve_callback(_DOMAIN, admitted)
    try:
        yield
    finally:
        socket.close()  # first, because without an authenticator it would admit any key
        authenticator.stop()


class _Admitted:
    def __init__(self, folder: Path) -> None:
        self._keys = {_read(file)[0] for file in folder.glob("*.key") if file.name != "server.key"}
        if not self._keys:
            raise OptionError(f"{folder} holds no client's public key, such as client.key")

    def callback(self, domain: str, key: bytes) -> bool:
        return key in self._keys
