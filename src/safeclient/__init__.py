"""Safe, bounded and fast cloud storage for PyTorch training."""

import concurrent.futures.thread  # noqa: F401  # boto3 needs it, and it cannot be imported at exit
from typing import TYPE_CHECKING

from safeclient import _migrations
from safeclient._concurrency import at_exit as _at_exit  # noqa: F401
from safeclient._concurrency.lazy_import import lazy_names as _lazy_names
from safeclient._errors import (
    AccessDeniedError,
    AlreadyExistsError,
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
from safeclient._job import job_counters as _job_counters

_MODULES = {
    "Cache": "_cache.cache",
    "CacheStats": "_cache.stats",
    "Fetcher": "_fetcher.any_store",
    "FetcherStats": "_job.stats",
    "JobStats": "_job.stats",
    "ObjectInfo": "_backends.base",
    "S3Fetcher": "_fetcher.s3",
    "SharedList": "_shared_list.shared_list",
    "SyncResult": "_fetcher.folders.sync",
    "client": "_boto.client_proxy",
    "download_file": "_fetcher.s3",
    "get_session": "_boto.registry",
    "job_stats": "_job.stats",
}

if TYPE_CHECKING:
    from safeclient._backends.base import ObjectInfo
    from safeclient._boto.client_proxy import client
    from safeclient._boto.registry import get_session
    from safeclient._cache.cache import Cache
    from safeclient._cache.stats import CacheStats
    from safeclient._fetcher.any_store import Fetcher
    from safeclient._fetcher.folders.sync import SyncResult
    from safeclient._fetcher.s3 import S3Fetcher, download_file
    from safeclient._job.stats import FetcherStats, JobStats, job_stats
    from safeclient._shared_list.shared_list import SharedList
else:
    __getattr__ = _lazy_names(globals(), _MODULES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "AccessDeniedError",
    "AlreadyExistsError",
    "Cache",
    "CacheError",
    "CacheStats",
    "CredentialsError",
    "Fetcher",
    "FetcherStats",
    "IntegrityError",
    "InvalidArgumentError",
    "JobStats",
    "NoProgressError",
    "NoSpaceError",
    "NotFoundError",
    "ObjectChangedError",
    "ObjectInfo",
    "ProbeError",
    "S3Fetcher",
    "SafeClientError",
    "SharedList",
    "SyncResult",
    "TransferError",
    "client",
    "download_file",
    "get_session",
    "job_stats",
]

_migrations.register()
_job_counters.pass_on_to_children()
