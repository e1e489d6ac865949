"""The leak probe, for use inside a training loop or a test."""

from safeclient.probe._inside import LeakProbe
from safeclient.probe._results import Finding, Hint, Report

__all__ = ["Finding", "Hint", "LeakProbe", "Report"]
