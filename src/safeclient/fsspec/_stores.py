"""The classes that `install` registers. fsspec asks a class, not an object, for its schemes.

Pickles name them, as members of `safeclient.fsspec`.
"""

from safeclient.fsspec._filesystem import FileSystem


class _S3(FileSystem):
    __module__, protocol = "safeclient.fsspec", ("s3", "s3a")


class _Gcs(FileSystem):
    __module__, protocol, _scheme = "safeclient.fsspec", ("gs", "gcs"), "gs"


class _Azure(FileSystem):
    __module__, protocol, _scheme = "safeclient.fsspec", ("abfs", "az", "abfss"), "az"


class _Hub(FileSystem):
    __module__, protocol, _scheme = "safeclient.fsspec", ("hf",), "hf"


class _Web(FileSystem):
    __module__, protocol, _scheme = "safeclient.fsspec", ("https", "http"), "https"
