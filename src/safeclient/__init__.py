"""Safe, bounded and fast S3 for PyTorch training."""

from safeclient._boto.client_proxy import client
from safeclient._boto.registry import get_session
from safeclient._cache.cache import Cache
from safeclient._cache.stats import CacheStats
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
from safeclient._fetcher.fetcher import S3Fetcher, download_file
from safeclient._request.metrics import FetcherStats
from safeclient._shared_list.shared_list import SharedList
from safeclient._transfer.metadata import ObjectInfo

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
