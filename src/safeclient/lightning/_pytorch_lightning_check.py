"""The check of the strategy as a callback of `pytorch_lightning`."""

from pytorch_lightning import Callback

from safeclient.lightning import _stock_strategies


class StrategyCheck(_stock_strategies.StrategyCheck, Callback):  # type: ignore[misc]
    pass
