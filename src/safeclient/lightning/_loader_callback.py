"""The hooks as a callback of the package `lightning`."""

from lightning.pytorch import Callback

from safeclient.lightning._loader_hooks import LoaderHooks


class LoaderCallback(LoaderHooks, Callback):  # type: ignore[misc]
    """Gives each `Loader` the strategy's data-parallel ranks, and makes a resume exact.

    Lightning adds it to each `Trainer` that is made after `safeclient.torch` has been imported.
    """

    __module__ = "safeclient.lightning"
