"""Copy-on-read: forked workers that slowly duplicate the memory they share with their parent.

RSS does not show it, since the pages were resident all along. It shows in PSS, which is read only
now and then, and it slows as it goes, so the tests for a leak do not fit. Healthy workers copy
too, but in bursts: as they start, and at their first full garbage collection. Reading a dataset
copies all the time, so the measure is the rate that two thirds of the readings reach.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from safeclient.probe._growth import MIB, Growth
from safeclient.probe._lines import Array
from safeclient.probe._timeline import Life, Timeline

_FEWEST_READINGS = 3
_MOST_READINGS = 13
# For each worker. The second is more than all the objects of an interpreter that imported torch.
_LEAST_STEADY = 8 * MIB
_LEAST_FINISHED = 128 * MIB


@dataclass(frozen=True)
class Copying:
    growths: list[Growth]
    unjudged: bool  # some forked workers had too few readings


def find_copying(timeline: Timeline) -> Copying:
    growths, unjudged = [], False
    by_id: dict[int | None, Life] = {life.process.id: life for life in timeline.lasting}
    families: dict[int | None, list[Life]] = {}
    for life in timeline.lasting + timeline.restarted:
        if life.process.role == "worker" and life.process.forked:
            families.setdefault(life.process.parent, []).append(life)
    for parent_id, family in families.items():
        # Workers that are restarted copy afresh each epoch, so the longest epoch stands for all.
        longest = max(family, key=lambda life: life.length)
        workers = [life for life in family if life.overlap(longest) >= 0.8 * longest.length]
        parent = [by_id[parent_id]] if parent_id in by_id else []
        x, copied = timeline.total("copied", workers + parent, whole=True)
        if len(x) < _FEWEST_READINGS:
            unjudged = unjudged or longest.length > (timeline.end - timeline.start) / 2
            continue
        workers.sort(key=lambda life: -(life.gain("copied", x[0]) or 0))
        by_parent = sum(life.gain("copied", x[0]) or 0 for life in parent)
        by_workers = copied[-1] - copied[0] - by_parent
        if by_workers > by_parent * 0.75 and (growth := _judge(x, copied, workers)):
            growths.append(growth)
    return Copying(growths, unjudged)


def _judge(x: Array, copied: Array, workers: list[Life]) -> Growth | None:
    spread = np.unique(np.linspace(0, len(x) - 1, _MOST_READINGS).round().astype(int))
    gains, rates = np.diff(copied[spread]), np.diff(copied[spread]) / np.diff(x[spread])
    inherited = sum(float(life.series("anon")[1][0]) for life in workers)
    least = max(_LEAST_STEADY * len(workers), 0.05 * inherited)
    steady = np.quantile(rates, 1 / 3, method="lower") * (x[-1] - x[0]) >= least
    finished = gains.sum() - gains.max() >= _LEAST_FINISHED * len(workers)
    if not steady and not finished:
        return None
    rate, _, low, high = stats.theilslopes(copied[spread], x[spread])
    if not steady:
        rate = low = high = gains.sum() / (x[-1] - x[0])
    # What is still shared is all that is left to copy.
    shared = sum(-life.series("copied")[1][-1] for life in workers)
    processes = tuple(life.process for life in workers)
    margin = float(high - low) / 2 if steady else float(rate)
    each = float(rate) / len(workers)
    return Growth("copied", processes, float(rate), each, margin, float(x[0]), float(shared))
