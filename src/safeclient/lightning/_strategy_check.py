"""The check of the strategy as a callback of `lightning`. It loads nothing of our loader."""

from lightning.pytorch import Callback

from safeclient.lightning import _stock_strategies


class StrategyCheck(_stock_strategies.StrategyCheck, Callback):  # type: ignore[misc]
    pass
