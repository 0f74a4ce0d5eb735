"""Object storage, through fsspec. Endpoints and credentials come from each service's usual settings."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from mmproc.errors import MissingDependencyError, MMProcError, SourceError
from mmproc.forks import ForkSafeLock
from mmproc.media.sources.base import Encoded
from mmproc.media.sources.files import CHUNK_BYTES
from mmproc.media.sources.policy import MediaPolicy
from mmproc.media.sources.transfer import Transfer
from mmproc.media.sources.urls import printable

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "hf": "huggingface_hub"}
_BYTES_AT_ONCE = 8 * CHUNK_BYTES  # each read is a request of its own

_hub_clients: dict[Any, Any] = {}  # by endpoint
_hub_lock = ForkSafeLock()


def object_store(url: str, policy: MediaPolicy) -> tuple[Any, str]:
    """The fsspec file system of an s3://, gs:// or hf:// URL that the policy allows, and the path in it."""
    scheme, _, path = url.strip().partition("://")
    scheme = scheme.lower()
    policy.check_object(f"{scheme}://{path}")
    try:
        import fsspec

        # Not fsspec's own parsing of URLs, in which "::" chains on to other protocols, such as local files.
        # A remembered listing would give the old size of an object that has been replaced.
        return fsspec.filesystem(scheme, use_listings_cache=False), path
    except ImportError:
        package = _PACKAGES[scheme]
        raise MissingDependencyError(
            f"{scheme}:// URLs need: pip install 'mmproc[tables]' {package}"
        ) from None


@contextmanager
def storage_errors() -> Iterator[None]:
    """Turn whatever a storage client raises into a `SourceError`."""
    try:
        yield
    except (MMProcError, MemoryError):
        raise
    except FileNotFoundError:
        raise SourceError("object not found") from None
    except Exception as error:  # each service's client has errors of its own
        words = " ".join(map(printable, str(error).split()[:40]))
        raise SourceError(f"the storage cannot be read ({type(error).__name__}: {words})") from None


def _open_on_hub(store: Any, path: str) -> Any:
    """The Hub's client lists a file's folder before it reads, and fsspec makes a client for each thread.

    So downloads share the first one. The file is a stream, since the size that was listed may be out of date.
    """
    with _hub_lock:
        shared = _hub_clients.setdefault(getattr(store, "endpoint", store), store)
        shared.info(path)
    return shared.open(path, "rb", block_size=0)


class ObjectDownload(Transfer):
    """The fetching of one object."""

    def fetch(self, url: str) -> Encoded:
        with storage_errors():
            store, path = object_store(url, self.policy)
            if url.strip().lower().startswith("hf:"):
                with _open_on_hub(store, path) as file:
                    return self.collect(iter(partial(file.read, CHUNK_BYTES), b""), stated_size=0)
            with store.open(path, "rb", cache_type="none") as file:
                return self.collect(iter(partial(file.read, _BYTES_AT_ONCE), b""), file.size)
