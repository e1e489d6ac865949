"""The hooks as a callback of `pytorch_lightning`, which takes none of `lightning`'s."""

from pytorch_lightning import Callback

from safeclient.lightning._loader_hooks import LoaderHooks


class LoaderCallback(LoaderHooks, Callback):  # type: ignore[misc]
    pass
