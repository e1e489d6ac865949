"""The part of a process's descriptors and threads that belongs to its pools or its children."""

import numpy as np
from scipy import ndimage

from safeclient.probe._analyze.fit import Array
from safeclient.probe._analyze.metrics import METRICS, PER_CHILD, Metric
from safeclient.probe._analyze.timeline import ProcessSeries

MAX_POOL_SIZE = 256  # what a pool holds beyond this counts as growth
_MAX_NEW_EXECUTORS = 2  # a program may make one or two on first use


def without_pools(series: ProcessSeries, metric: Metric) -> tuple[Array, Array] | None:
    """The readings, less what the agent saw in pools. None if no pool has grown."""
    at, pooled = series.readings("pooled_threads" if metric == "threads" else "reused_sockets")
    if not len(at) or np.ptp(pooled) < METRICS[metric].min_rise / 2:
        return None
    if metric == "threads" and (series.increase("executors") or 0) > _MAX_NEW_EXECUTORS:
        return None
    x, y = series.readings(metric)
    heard = x <= at[-1]
    return x[heard], y[heard] - np.interp(x[heard], at, np.minimum(pooled, MAX_POOL_SIZE))


def without_new_children(series: ProcessSeries, metric: Metric) -> tuple[Array, Array]:
    """The readings, less what was gained each time that it had more children than ever before."""
    x, y = series.readings(metric)
    most = np.interp(x, series.x, np.fmax.accumulate(series.column("children")))
    # Pipes are opened before the fork, and threads are started after it.
    starting = ndimage.binary_dilation(np.diff(most, prepend=most[0]) > 0, iterations=2)
    return x, y - np.cumsum(np.diff(y, prepend=y[0]) * starting)


def fits_new_children(series: ProcessSeries, metric: Metric) -> bool:
    """Whether children that came in its second half, as for an evaluation, explain the rise."""
    middle = series.x[0] + series.length / 2
    at, children = series.readings("children")
    x, y = series.readings(metric)
    if not (at < middle).any() or not (x < middle).any():
        return False
    new = children.max() - children[at < middle].max()
    return bool(new > 0 and y.max() - np.median(y[x < middle]) <= new * PER_CHILD[metric])
