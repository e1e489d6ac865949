"""What Lightning's `Trainer` needs to use safeclient.

The checkpoint classes are for the package `lightning`, unless the program has imported only
`pytorch_lightning`. `safeclient.lightning.pytorch_lightning` always has those for that package.
"""

import sys
from typing import TYPE_CHECKING

from safeclient._concurrency.lazy_import import lazy_names as _lazy_names

if TYPE_CHECKING:
    from safeclient.lightning._classes import FSDPStrategy, ModelCheckpoint, ModelParallelStrategy
    from safeclient.lightning._loader_callback import LoaderCallback
else:

    def __getattr__(name):
        is_the_other = "pytorch_lightning" in sys.modules and "lightning" not in sys.modules
        modules = dict.fromkeys(__all__, "pytorch_lightning" if is_the_other else "_classes")
        return _lazy_names(globals(), modules | {"LoaderCallback": "_loader_callback"})(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = ["FSDPStrategy", "LoaderCallback", "ModelCheckpoint", "ModelParallelStrategy"]
