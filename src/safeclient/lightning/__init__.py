"""What Lightning's `Trainer` needs to use safeclient."""

from typing import TYPE_CHECKING

from safeclient._concurrency.lazy_import import lazy_names as _lazy_names

_MODULES = {"LoaderCallback": "_loader_callback"}

if TYPE_CHECKING:
    from safeclient.lightning._loader_callback import LoaderCallback
else:
    __getattr__ = _lazy_names(globals(), _MODULES)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = ["LoaderCallback"]
