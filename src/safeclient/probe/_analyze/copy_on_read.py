"""Copy-on-read: forked workers that slowly duplicate the memory they share with their parent.

RSS does not show it, since the pages were resident all along. It shows in PSS, which is read only
now and then, and it slows as it goes, so the tests for a leak do not fit. Healthy workers copy
too, but in bursts: as they start, and at their first full garbage collection. Reading a dataset
copies all the time, so the measure is the rate that two thirds of the readings reach.
"""

import numpy as np
from scipy import stats

from safeclient.probe._analyze.fit import Array
from safeclient.probe._analyze.metrics import METRICS, MIB, Growth
from safeclient.probe._analyze.timeline import ProcessSeries, Timeline

_MIN_READINGS = 3
_MAX_READINGS = 13
# For each worker. It is more than all the objects of an interpreter that imported torch.
_MIN_FINISHED_COPY = 128 * MIB


def find_copy_on_read(timeline: Timeline) -> tuple[list[Growth], bool]:
    """What was found, and whether some forked workers had too few readings of PSS to tell."""
    growths, too_little_pss = [], False
    workers_by_parent: dict[int | None, list[ProcessSeries]] = {}
    for series in timeline.long_lived + timeline.restarted:
        if series.process.role == "worker" and series.process.forked:
            workers_by_parent.setdefault(series.process.parent, []).append(series)
    for parent_id, siblings in workers_by_parent.items():
        # Workers that are restarted copy afresh each epoch, so the longest epoch stands for all.
        longest = max(siblings, key=lambda series: series.length)
        workers = [series for series in siblings if series.overlap(longest) >= 0.8 * longest.length]
        parent = [series for series in timeline.long_lived if series.process.id == parent_id]
        x, copied = timeline.total("copied", workers + parent, require_all=True)
        if len(x) < _MIN_READINGS:
            too_little_pss |= longest.length > (timeline.end - timeline.start) / 2
            continue
        workers.sort(key=lambda series: -(series.increase("copied", x[0]) or 0))
        by_parent = sum(series.increase("copied", x[0]) or 0 for series in parent)
        by_workers = copied[-1] - copied[0] - by_parent
        if by_workers > by_parent * 0.75 and (growth := _fit_growth(x, copied, workers)):
            growths.append(growth)
    return growths, too_little_pss


def _fit_growth(x: Array, copied: Array, workers: list[ProcessSeries]) -> Growth | None:
    picked = np.unique(np.linspace(0, len(x) - 1, _MAX_READINGS).round().astype(int))
    gains, rates = np.diff(copied[picked]), np.diff(copied[picked]) / np.diff(x[picked])
    inherited = sum(float(series.readings("anon")[1][0]) for series in workers)
    needed = max(METRICS["copied"].min_rise * len(workers), METRICS["copied"].min_share * inherited)
    steady = np.quantile(rates, 1 / 3, method="lower") * (x[-1] - x[0]) >= needed
    finished = gains.sum() - gains.max() >= _MIN_FINISHED_COPY * len(workers)
    if not steady and not finished:
        return None
    rate, _, low, high = stats.theilslopes(copied[picked], x[picked])
    if not steady:
        rate = low = high = gains.sum() / (x[-1] - x[0])
    # What is still shared is all that is left to copy.
    shared = sum(-series.readings("copied")[1][-1] for series in workers)
    processes = tuple(series.process for series in workers)
    margin = float(high - low) / 2 if steady else float(rate)
    each = float(rate) / len(workers)
    return Growth("copied", processes, float(rate), each, margin, float(x[0]), float(shared))
