"""A filesystem for every library that speaks fsspec, safe to fork and to pickle."""

from safeclient.fsspec._filesystem import _S3, FileSystem, _Azure, _Gcs, _Hub, _Web  # noqa: F401
from safeclient.fsspec._install import install

__all__ = ["FileSystem", "install"]
