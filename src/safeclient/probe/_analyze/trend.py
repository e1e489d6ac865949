"""Whether one series leaks.

A leak raises the floor, keeps raising it, and is still doing so at the end. Nobody knows when it
starts, so ever shorter trailing windows are tried. A window shows a leak if its rise is

1. more than its noise explains, and large enough to matter;
2. spread over all three thirds, unlike start-up or one or two allocations made once;
3. not a climb such as the series has made before and given back, as in a long sawtooth;
4. not over: the pause at its end is no longer than the pauses between its earlier steps;
5. not dying away, as when a cache fills;
6. regular, if it is small and the series is RSS, which malloc raises in irregular steps;
7. matched by a rise in the peaks, which stay flat when a bounded pool only gets busier;
8. not a return to a level that was held before, as when a pool fills again;
9. made of four steps or more, if it is of a count and no more than pools hold;
10. more than a pool that fills and empties would explain, if it is of a count.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import ndimage, stats

from safeclient.probe._analyze.fit import Array, LineFit, fit_lines, max_drawdown

MIN_SAMPLES = 12
_WARM_UP = 0.15  # this share of a series is never judged
_WINDOWS = (1 - _WARM_UP, 0.7, 0.55, 0.4, 0.28)
# Each series gets some forty tests, and a job has many series, so one test must rarely err.
_ALPHA = 1e-4
_WEAK_ALPHA = 2e-3
MAX_STRAIGHT_MARGIN = 0.1  # a line's margin, as a share of its slope
_NOTABLE_SHARE = 0.1  # of the level: growth under this is never a reason to withhold a verdict

_MIN_STEPS = 4

Uncertainty = Literal[
    "recent",
    "paused",
    "slowing",
    "noisy",
    "untouched",
    "garbage",
    "few_epochs",
    "few_steps",
    "refilling",
    "starting",
]


@dataclass(frozen=True)
class Trend:
    line: LineFit | None = None  # set if the series leaks
    uncertainty: Uncertainty | None = None  # set if a longer run is needed to say
    irregular: float = 0.0  # a rise that was too small and uneven to count
    detectable: float = 0.0  # the slowest steady leak that would have been found


def find_trend(
    x: Array,
    y: Array,
    min_rise: float,
    min_length: float,
    max_irregular: float = 0.0,
    max_pooled: float = 0.0,
) -> Trend:
    """Judge a series, start-up included.

    `min_rise` is the smallest rise that matters, `min_length` the shortest window that can leak,
    `max_irregular` the largest rise that has to be regular, and `max_pooled` the largest that has
    to come in many steps.
    """
    if len(x) < MIN_SAMPLES:
        return Trend()
    # A process on its way out frees everything, which says nothing about its floor.
    ending = y[::-1][: max(len(y) // 20, 1)]
    last = len(y) - int(np.argmax(ending >= np.median(y[-len(y) // 5 :])))
    x, y = x[:last], y[:last]
    span = x[-1] - x[0]
    pool = _Pool(x, y, min_rise, max_pooled)
    warm = x >= x[0] + _WARM_UP * span
    x, y = x[warm], _without_level_shifts(y[warm])
    if np.ptp(y) < min_rise:
        return Trend(detectable=min_rise / (_WINDOWS[0] * span))

    notable = max(min_rise, max_irregular, _NOTABLE_SHARE * float(np.median(y[len(y) // 2 :])))
    leaks: list[LineFit] = []
    uncertainties: list[Uncertainty] = []
    detectable, irregular = np.inf, 0.0
    for share in _window_shares():
        length = share * span
        inside = x >= x[-1] - length
        brief = share < _WINDOWS[-1]
        if inside.sum() < MIN_SAMPLES or length < min_length / 2 or (brief and leaks):
            break
        window = _Window(x[inside], y[inside], notable if brief else min_rise)
        detectable = min(detectable, window.detectable())
        line = window.rising_line()
        if not line:
            if share >= 0.5 and window.suggests_rise(notable) and not pool.explains(length):
                uncertainties.append("noisy")
        elif (
            _rose_and_fell_before(x, y, length, line.slope * length)
            or window.has_flat_peaks()
            or pool.explains(length, line.slope * length)
        ):
            continue
        elif line.slope * length < max_irregular and not window.is_regular():
            irregular = max(irregular, line.slope * length)
        elif pause := window.final_pause():
            if pause < _WARM_UP * span and not brief and line.slope * length >= notable:
                uncertainties.append("paused")
        elif length < (8 * min_length if brief else min_length):
            uncertainties += ["recent"] * bool(line.slope * length >= notable)
        elif refills(x, y, length, line.slope * length):
            uncertainties += ["refilling"] * bool(line.slope * length >= notable)
        elif line.slope * length < max_pooled and window.lasting_steps() < _MIN_STEPS:
            uncertainties += ["few_steps"] * bool(line.slope * length >= notable)
        else:
            leaks.append(line)

    if (leaks or uncertainties) and (remaining := _remaining_growth(x, y, span)) is not None:
        return Trend(uncertainty="slowing" if remaining > notable else None, detectable=detectable)
    if leaks:
        return Trend(_best_fit(leaks), detectable=detectable)
    return Trend(None, next(iter(uncertainties), None), irregular, detectable)


def _best_fit(lines: list[LineFit]) -> LineFit:
    """The longest that is straight, or else the straightest: a short window's rate may not last."""
    straight = (line for line in lines if _is_straight(line, _WEAK_ALPHA))
    return next(straight, min(lines, key=lambda line: line.error / line.slope))


def _window_shares() -> Iterator[float]:
    yield from _WINDOWS
    yield from (_WINDOWS[-1] * 0.6**n for n in itertools.count(1))


def _without_level_shifts(y: Array) -> Array:
    """Take out up to two jumps that dwarf every other change, such as the first evaluation's."""
    changes = np.diff(y, prepend=y[0])
    rest, jumps = changes.copy(), []
    for _ in range(2):
        at = int(np.argmax(rest))
        jumps.append(slice(max(at - 1, 0), at + 2))  # a sample may fall inside the allocation
        rest[jumps[-1]] = 0
    usual = np.abs(rest).max()
    if len(y) >= MIN_SAMPLES:
        for jump in jumps:
            if changes[jump].sum() > 5 * usual:
                changes[jump] = np.median(changes)
    changes[0] += y[0]
    return np.cumsum(changes)


class _Pool:
    """Tells a count that rises and falls with the load from one that leaks."""

    def __init__(self, x: Array, y: Array, min_rise: float, max_pooled: float) -> None:
        self._x, self._y = x, y
        self._min_rise, self._max_pooled = min_rise, max_pooled

    def explains(self, length: float, rise: float = 0.0) -> bool:
        """Whether in the last `length` it also falls, and gets little higher than it was before."""
        inside = self._x >= self._x[-1] - length
        recent, earlier = self._y[inside], self._y[~inside]
        if np.ptp(recent) >= self._max_pooled or max_drawdown(recent) < self._min_rise:
            return False
        beyond_its_peak = recent.max() - earlier.max(initial=0)
        return bool(beyond_its_peak < max(rise / 2, max_drawdown(self._y) / 4))


class _Window:
    def __init__(self, x: Array, y: Array, min_rise: float) -> None:
        self._x, self._y = x, y
        self._length = float(x[-1] - x[0])
        self._lines = fit_lines(x, y)
        self._spread = 0.0
        if self._lines and not _is_straight(self._lines[0], _ALPHA):
            self._spread = float(stats.iqr(y - self._lines[0].slope * x, rng=(10, 90)))
        # An uneven shift by a small part of the usual spread is no evidence.
        self._min_rise = max(min_rise, self._spread / 4)
        self._rising = [line for line in self._lines if self._is_significant(line)]

    def detectable(self) -> float:
        if not self._lines:
            return np.inf
        margin = min(line.margin(_ALPHA) for line in self._lines)
        return max(self._min_rise / self._length, margin)

    def rising_line(self) -> LineFit | None:
        if self._rising and _rises_in_every_third(self._rising[0]) and self._later_half_rises():
            return self._rising[0]
        return None

    def suggests_rise(self, notable: float) -> bool:
        return (
            not self._rising
            and any(
                line.slope > max(line.margin(_WEAK_ALPHA), notable / self._length)
                and line.slope * self._length >= self._min_rise
                and _rises_in_every_third(line)
                for line in self._lines[:1]
            )
            and self._later_half_rises()
        )

    def is_regular(self) -> bool:
        """Whether the rise keeps close to its line, or leaves it only for moments."""
        return any(
            line.slope > 2 * line.margin(_ALPHA) or line.sample_size >= 2 * MIN_SAMPLES
            for line in self._rising
        )

    def lasting_steps(self) -> float:
        """How many rises were never given back. Unequal ones count as fewer equal ones."""
        floor = np.minimum.accumulate(self._y[::-1])[::-1]
        # The last readings have had no time to fall.
        knots = np.linspace(0, len(floor) - 3, 25).round().astype(int)
        steps = np.diff(floor[knots])
        return float(steps.sum() ** 2 / np.sum(steps**2)) if steps.any() else 0.0

    def has_flat_peaks(self) -> bool:
        """Whether the floor rises within the spread, and the peaks clearly do not follow it."""
        slope = self._rising[0].slope
        return slope * self._length < self._spread and any(
            peaks.margin(0.02) - peaks.slope < slope / 2
            for peaks in fit_lines(self._x, -self._y)[:1]
        )

    def final_pause(self) -> float:
        """How long the rise has been over, or 0 if it is not."""
        return max((_final_pause(line) for line in self._rising if len(line.x) >= 8), default=0)

    def _is_significant(self, line: LineFit) -> bool:
        clear = line.slope > line.margin(_ALPHA) or self._exceeds_drawdown(line)
        return clear and line.slope * self._length >= self._min_rise

    def _exceeds_drawdown(self, line: LineFit) -> bool:
        """Uneven steps fit a line badly, but what is never given back is not noise."""
        rise = line.slope * self._length
        between_spikes = len(line.x) >= 24 and rise > 8 * max_drawdown(line.levels)
        return between_spikes or rise > 3 * max_drawdown(self._y)

    def _later_half_rises(self) -> bool:
        """Without this, a buffer that filled early under heavy noise would pass for a slow leak."""
        line = (self._rising or self._lines)[0]
        if line.slope > 2 * line.margin(_ALPHA) or any(map(self._exceeds_drawdown, self._rising)):
            return True
        later = self._x >= self._x[-1] - self._length / 2
        halves = fit_lines(self._x[later], self._y[later])
        return any(half.slope > max(half.margin(0.02), line.slope / 2) for half in halves[:3])


def _is_straight(line: LineFit, alpha: float) -> bool:
    """Whether the levels rise too evenly for chance."""
    return line.margin(alpha) < MAX_STRAIGHT_MARGIN * line.slope


def _rises_in_every_third(line: LineFit) -> bool:
    knots = np.linspace(0, len(line.x) - 1, 4).round().astype(int)
    if np.all(np.diff(line.levels[knots]) > line.slope * np.diff(line.x[knots]) / 3):
        return True
    # Under heavy noise four levels are too few to go by, so ask all of them.
    return line.sample_size >= 2 * MIN_SAMPLES and line.fits_better_than_any_ramp()


def _final_pause(line: LineFit) -> float:
    apart = line.x[None, :] - line.x[:, None]
    gained = line.levels[None, :] - line.levels[:, None]
    pauses = np.where((apart > 0) & (gained < line.slope * apart / 4), apart, 0)
    start = int(np.argmax(pauses[:, -1]))
    final, length = float(pauses[start, -1]), line.x[-1] - line.x[0]
    # A pause from the first level is the wait before the rise, not a pause in it.
    earlier = pauses[1:, : start + 1][:, pauses[0, : start + 1] == 0].max(initial=0)
    block = length / (len(line.x) - 1)
    noise = stats.median_abs_deviation(np.diff(line.levels), scale="normal")
    threshold = max(1.25 * earlier + 1.5 * block, length / 10, 3 * noise / line.slope)
    return final if final > threshold else 0.0


def _rose_and_fell_before(x: Array, y: Array, length: float, rise: float) -> bool:
    """Whether the series once stood high for half of `length`, and came down again."""
    y = ndimage.median_filter(y, 5, mode="nearest")
    width = max(int(np.sum(x >= x[-1] - length / 2)), 1)
    held = ndimage.minimum_filter1d(y, width, mode="nearest")
    rose = ndimage.maximum_filter1d(y, width, mode="nearest") - np.minimum.accumulate(y)
    fell = held - np.minimum.accumulate(y[::-1])[::-1]
    return bool(np.max(np.minimum(rose, fell)) > rise / 4)


def refills(x: Array, y: Array, length: float, rise: float) -> bool:
    """Whether the rise in the last `length` wins back a fall of like size, and little more."""
    y, inside = ndimage.median_filter(y, 5, mode="nearest"), x >= x[-1] - length
    lowest = int(np.argmin(np.where(inside, y, np.inf)))
    width = max(int(inside.sum()) // 8, 3)  # a spike is not a level
    if lowest < width:
        return False
    held = ndimage.minimum_filter1d(y[:lowest], width, mode="constant", cval=-np.inf).max()
    fell, regained = held - y[lowest], y[-width:].min() - y[lowest]
    return bool(max(0.6 * regained, rise / 3) < fell < 4 * rise)


def _remaining_growth(x: Array, y: Array, span: float) -> float | None:
    """If the rate falls from each segment to the next, what a geometric decay has yet to add."""
    edges = np.linspace(x[-1] - 0.75 * span, x[-1], 4)
    parts = [(x >= start) & (x <= end) for start, end in itertools.pairwise(edges)]
    fits = [fit_lines(x[part], y[part]) for part in parts]
    if not all(fits):
        return None
    first, middle, last = (lines[0] for lines in fits)
    falling = all(
        later.slope < 0.85 * earlier.slope
        and earlier.slope - later.slope > np.hypot(earlier.error, later.error)
        for earlier, later in ((first, middle), (middle, last))
    )
    if not falling or middle.slope <= 0 or last.slope > 0.6 * first.slope:
        return None
    # Short segments have noisy slopes, so the whole has to curve as well.
    if not fit_lines(x[x >= edges[0]], y[x >= edges[0]])[0].is_concave():
        return None
    ratio = max(last.slope, 0) / middle.slope
    return float(last.slope * (edges[1] - edges[0]) * ratio / (1 - ratio))
