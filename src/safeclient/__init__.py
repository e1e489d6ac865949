"""Safe, bounded and fast S3 for PyTorch training."""

import concurrent.futures.thread  # noqa: F401  # boto3 needs it, and it cannot be imported at exit
import importlib
from typing import TYPE_CHECKING, Any

from safeclient import _old_paths
from safeclient._errors import (
    AccessDeniedError,
    CacheError,
    CredentialsError,
    IntegrityError,
    InvalidArgumentError,
    NoProgressError,
    NoSpaceError,
    NotFoundError,
    ObjectChangedError,
    ProbeError,
    SafeClientError,
    TransferError,
)
from safeclient._os import fork as _fork

# Each is imported on first use, so that a program loads only what it asks for.
_MODULES = {
    "Cache": "_cache.cache",
    "CacheStats": "_cache.stats",
    "FetcherStats": "_request.metrics",
    "ObjectInfo": "_backends.base",
    "S3Fetcher": "_fetcher.s3",
    "SharedList": "_shared_list.shared_list",
    "client": "_boto.client_proxy",
    "download_file": "_fetcher.s3",
    "get_session": "_boto.registry",
}

if TYPE_CHECKING:
    from safeclient._backends.base import ObjectInfo
    from safeclient._boto.client_proxy import client
    from safeclient._boto.registry import get_session
    from safeclient._cache.cache import Cache
    from safeclient._cache.stats import CacheStats
    from safeclient._fetcher.s3 import S3Fetcher, download_file
    from safeclient._request.metrics import FetcherStats
    from safeclient._shared_list.shared_list import SharedList
else:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'safeclient' has no attribute {name!r}")
        with _fork.delay_fork(_fork.LONGEST_FORK):  # a child would inherit the import's lock
            found = getattr(importlib.import_module(f"safeclient.{_MODULES[name]}"), name)
        return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "AccessDeniedError",
    "Cache",
    "CacheError",
    "CacheStats",
    "CredentialsError",
    "FetcherStats",
    "IntegrityError",
    "InvalidArgumentError",
    "NoProgressError",
    "NoSpaceError",
    "NotFoundError",
    "ObjectChangedError",
    "ObjectInfo",
    "ProbeError",
    "S3Fetcher",
    "SafeClientError",
    "SharedList",
    "TransferError",
    "client",
    "download_file",
    "get_session",
]

_old_paths.register()
