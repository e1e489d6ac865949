"""Safe, bounded and fast S3 for PyTorch training."""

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
