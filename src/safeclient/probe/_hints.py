"""Hints from what `--explain` saw."""

from safeclient.probe._growth import Growth
from safeclient.probe._results import Hint
from safeclient.probe._timeline import Timeline


def find_hints(timeline: Timeline, growths: list[Growth]) -> list[Hint]:
    return []
