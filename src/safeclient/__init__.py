"""Safe, bounded and fast S3 for PyTorch training."""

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
from safeclient._fetcher.objects import ObjectInfo
from safeclient._s3.meter import FetcherStats
from safeclient._sessions.registry import get_session
from safeclient._sessions.stand_in import client
from safeclient._shared_list.shared_list import SharedList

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
