"""What the `Trainer` of transformers needs to use safeclient."""

from typing import TYPE_CHECKING

from safeclient._concurrency.lazy_import import lazy_names as _lazy_names

_MODULES = {"BucketCheckpoints": "_bucket_checkpoints", "Trainer": "_trainer"}

if TYPE_CHECKING:
    from safeclient.transformers._bucket_checkpoints import BucketCheckpoints
    from safeclient.transformers._trainer import Trainer
else:
    __getattr__ = _lazy_names(globals(), _MODULES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = ["BucketCheckpoints", "Trainer"]
