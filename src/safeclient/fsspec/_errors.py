"""Refusals that are also of the class that s3fs or fsspec raises in their place."""

from safeclient._errors import InvalidArgumentError


class UnsupportedError(InvalidArgumentError, NotImplementedError):
    pass


class NotEmptyError(InvalidArgumentError, FileExistsError):
    pass


class IsAFolderError(InvalidArgumentError, IsADirectoryError):
    pass
