"""Straight lines through a noisy series, with errors that allow for autocorrelation.

Memory is not a line plus white noise: it has sawtooth patterns, spikes and dips. So a window is cut
into blocks, each block gives one level, and the Theil-Sen line goes through the levels. Minima
ignore peaks that are shorter than a block, and medians ignore dips. No block length suits every
period, so several are tried.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

Array = NDArray[np.float64]

_MINIMA_BLOCKS = (24, 12, 8, 6, 5, 4)
_MEDIAN_BLOCKS = (24, 8)


@dataclass(frozen=True)
class LineFit:
    x: Array
    levels: Array
    slope: float
    intercept: float
    error: float  # the standard error of the slope
    degrees_of_freedom: float
    sample_size: float  # effective: how many of the samples behind it count as independent

    def margin(self, alpha: float) -> float:
        """The slope that noise alone exceeds with probability `alpha`."""
        return float(special.stdtrit(self.degrees_of_freedom, 1 - alpha)) * self.error

    def rise_during(self, x: Array) -> float:
        """What the line gains where it overlaps the range of `x`."""
        return float(self.slope * (min(self.x[-1], x[-1]) - max(self.x[0], x[0])))

    def is_concave(self) -> bool:
        """Whether a parabola through the levels is concave by three standard errors."""
        scaled = (self.x - self.x.mean()) / self.x.std()
        coefficients, covariance = np.polyfit(scaled, self.levels, 2, cov=True)
        return bool(coefficients[0] < -3 * np.sqrt(covariance[0, 0]))

    def fits_better_than_any_ramp(self) -> bool:
        """Whether the levels are more like a line than like any rise that is flat for a third."""
        start, end = (self.x[at] for at in np.triu_indices(len(self.x), 1))
        first, second = np.linspace(self.x[0], self.x[-1], 4)[1:3]
        flat = (start >= first) | (end <= second)
        ramps = np.clip(self.x, start[flat, None], end[flat, None])
        correlations = stats.zscore(np.vstack((self.x, ramps)), axis=1) @ self.levels
        return bool(np.argmax(correlations) == 0)


def fit_lines(x: Array, y: Array) -> list[LineFit]:
    """A line for each way of cutting the series into blocks, the tightest first."""
    if len(x) < 4 or x[0] == x[-1]:
        return []
    sample_size = _effective_sample_size(x, y)
    lines = []
    for counts, median in ((_MINIMA_BLOCKS, False), (_MEDIAN_BLOCKS, True)):
        for count in counts:
            at, levels = _levels(x, y, count, median)
            if len(at) >= 4:
                lines.append(fit_levels(at, levels, sample_size))
    return sorted(lines, key=lambda line: line.margin(0.01))


def slope_since(x: Array, y: Array, since: float) -> float:
    """0 where there are too few readings."""
    return next((line.slope for line in fit_lines(x[x >= since], y[x >= since])), 0.0)


def max_drawdown(y: Array) -> float:
    return float(np.max(np.maximum.accumulate(y) - y))


def _levels(x: Array, y: Array, count: int, median: bool) -> tuple[Array, Array]:
    cuts = np.searchsorted(x, np.linspace(x[0], x[-1], count + 1)[1:-1])
    blocks = [block for block in np.split(np.arange(len(x)), cuts) if len(block)]
    if median:
        middles = [(x[block].mean(), np.median(y[block])) for block in blocks]
        at, levels = np.array(middles).T
        return at, levels
    lowest = [block[np.argmin(y[block])] for block in blocks]
    return x[lowest], y[lowest]


def fit_levels(x: Array, levels: Array, sample_size: float) -> LineFit:
    slope, intercept, _, _ = stats.theilslopes(levels, x, method="joint")
    residuals = levels - slope * x - intercept
    dof = max(min(len(x), sample_size), 3.0) - 2
    error = np.sqrt(np.var(residuals) / np.var(x) / dof)
    return LineFit(x, levels, float(slope), float(intercept), float(error), dof, sample_size)


def _effective_sample_size(x: Array, y: Array) -> float:
    """The sample count over the autocorrelation time: slow noise is little evidence."""
    residuals = y - np.polynomial.Polynomial.fit(x, y, 1)(x)
    covariance = np.correlate(residuals, residuals, "full")[len(y) - 1 :]
    if covariance[0] <= 0:
        return len(y)
    positive = covariance[: max(int(np.argmax(covariance <= 0)), 1)]
    return float(len(y) / (2 * positive.sum() / covariance[0] - 1))
