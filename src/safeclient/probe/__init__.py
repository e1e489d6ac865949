"""The leak probe, for use inside a training loop or a test."""

from safeclient.probe._leak_probe import LeakProbe
from safeclient.probe._results import Finding, Hint, Report

__all__ = ["Finding", "Hint", "LeakProbe", "Report"]

for _name in __all__:  # so that tracebacks and pickles name the public path
    globals()[_name].__module__ = __name__
