"""Finding where a job's main loop gave way to a last evaluation, or to saving its results."""

import numpy as np

from safeclient.probe._analyze.timeline import ProcessSeries, Timeline

_MIN_READINGS = 4


def last_phase_start(timeline: Timeline) -> float | None:
    """Memory that stops growing because the loop is over looks like a buffer that has filled.

    Only a job that finished has a last phase. In one that was stopped, the loop may have been its
    start-up, such as loading a dataset.
    """
    ending = timeline.recording.ending
    if timeline.by_step or not ending or ending.get("status") or ending.get("running"):
        return None
    starts = [start for series in timeline.trainers if (start := _loop_end(series))]
    return min(starts, default=None)


def _loop_end(series: ProcessSeries) -> float | None:
    """The last time that it was at any of the lines at which it spent its second quarter."""
    x, places = series.readings("place")
    if len(x) < 4 * _MIN_READINGS:
        return None
    quarter, middle = x[0] + np.ptp(x) * np.array([0.25, 0.45])
    visits = x[(x >= quarter) & np.isin(places, places[(x >= quarter) & (x <= middle)])]
    if len(visits) < _MIN_READINGS:
        return None
    after = x > visits[-1]
    # A validation in each epoch leaves gaps too, and training follows the loading of a dataset.
    unusual = x[-1] - visits[-1] > 2 * np.diff(visits).max() and after.sum() >= _MIN_READINGS
    training = series.readings("training")[1]
    # Only torch's training is recognised. Without that, the longer of two loops is the main one.
    is_main = training[~after].any() or visits[-1] - x[0] > x[-1] - visits[-1]
    return float(visits[-1]) if unusual and is_main and not training[after].any() else None
