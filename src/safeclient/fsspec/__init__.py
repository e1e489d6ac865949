"""A filesystem for every library that speaks fsspec, safe to fork and to pickle."""

from safeclient.fsspec._filesystem import FileSystem
from safeclient.fsspec._install import install
from safeclient.fsspec._stores import _S3, _Azure, _Gcs, _Hub, _Web  # noqa: F401

__all__ = ["FileSystem", "install"]
