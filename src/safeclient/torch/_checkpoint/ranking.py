"""Which steps of a series are whole, and which of those were saved last.

Where saves have an order of their own (`order.py`), it decides. For those of torch's writer and of
version 0.1 there are only the numbers in the names and the store's times, which a copy changes.
"""

import logging
from collections.abc import Iterable, Iterator

from safeclient._errors import TransferError
from safeclient.torch._checkpoint import names
from safeclient.torch._checkpoint.folder import Folder, saves_in
from safeclient.torch._checkpoint.order import highest_order
from safeclient.torch._checkpoint.run import UNKNOWN_RANKS, Step

_log = logging.getLogger("safeclient")


def in_doubt(root: Folder, why: str) -> TransferError:
    error = TransferError(f"cannot tell which checkpoint under {root.url} is the latest: {why}")
    error.url = root.url
    return error


def is_surely_later(step: Step, other: Step) -> bool:
    if step.order and other.order:
        return (step.order, step.numbers, step.name) > (other.order, other.numbers, other.name)
    is_higher = step.numbers > other.numbers
    if _by_time(step) > _by_time(other):
        if is_higher and not other.order:
            return True
        # A step that was saved here came after all that was here by then.
        return _has_its_own_times(step) or (is_higher and _has_its_own_times(other))
    # A copy of an old run that this version has continued can arrive in any order.
    return bool(step.order) and is_higher and not _has_its_own_times(other)


def _by_time(step: Step) -> tuple[float, tuple[float, ...], str]:
    return step.time, step.numbers, step.name


def _has_its_own_times(step: Step) -> bool:
    return all(part.contents.has_its_own_times for part in step.committed.values())


def _latest_first(steps: Iterable[Step]) -> Iterator[Step]:
    """The likeliest order. `Series.latest` checks as much of it as its answer rests on."""
    committed = [step for step in steps if step.committed]
    ordered = [step for step in committed if step.order]
    ordered.sort(key=lambda step: (step.order, step.numbers, step.name))
    others = sorted((step for step in committed if not step.order), key=_by_time)
    while ordered and others:
        yield (others if is_surely_later(others[-1], ordered[-1]) else ordered).pop()
    yield from reversed(ordered or others)


class Series:
    """Steps that are ranked together. Each needs `parts`, or else every part that any has."""

    def __init__(self, root: Folder, steps: list[Step], parts: frozenset[str] | None) -> None:
        self.root, self.steps, self._given_parts = root, steps, parts
        self.committed = [step for step in steps if step.committed]
        for step in self.committed if parts else ():
            step.rank_by(parts)

    @property
    def name(self) -> str:
        return names.series_of(self.steps[0].name)

    def latest(self, count: int) -> list[Step]:
        """Up to `count` whole steps, the latest first. Raises if that choice is in doubt."""
        self._check_parts_are_no_steps()
        needed = self._needed_parts()
        chosen: list[Step] = []
        passed: list[tuple[Step, str]] = []
        for step in _latest_first(self.steps):
            if (flaw := self._flaw(step, needed, chosen)) is None:
                chosen.append(step)
            elif not chosen:
                passed.append((step, flaw))
            if len(chosen) == count:
                break
        self._check_passed_over(passed, needed)
        for other in self.committed:
            for step in chosen[:1] if other in chosen else chosen:
                if step is other or is_surely_later(step, other):
                    continue
                later = [each for each in chosen if is_surely_later(each, other)]
                if not self._flaw(other, needed, later):
                    raise self._order_in_doubt(step, other)
        return chosen

    def _needed_parts(self) -> frozenset[str]:
        if self._given_parts is not None:
            return self._given_parts
        if not self.steps[0].numbers:  # `last` need not have the parts of `final`
            return frozenset()
        paths = {path for step in self.steps for path in step.parts}
        return frozenset(filter(self._is_saved_with_a_step, paths))

    def _is_saved_with_a_step(self, path: str) -> bool:
        """An export that was put into an old step afterwards is no part that later steps lack."""
        lacking = [step for step in self.committed if path not in step.parts]
        return any(
            path in step.parts and not any(_was_added_after(step, path, each) for each in lacking)
            for step in self.steps
        )

    def _flaw(self, step: Step, needed: frozenset[str], later: list[Step]) -> str | None:
        for path in sorted(step.parts.keys() | needed if self._given_parts is None else needed):
            if path not in step.committed:
                return f"its part {_shown(path)} is not there"
            if flaw := step.parts[path].contents.flaw:
                return f"in its part {_shown(path)}, {flaw}" if path else flaw
        if any(was_saved_again_after(step, each) for each in later):
            return "only some of its parts were saved again"
        return None

    def _check_passed_over(self, passed: list[tuple[Step, str]], needed: frozenset[str]) -> None:
        """One step that lacks a part was cut short. Several may mean that the part was dropped."""
        short = [step for step, _ in passed if needed - step.parts.keys()]
        short = [step for step in short if len(step.parts) == len(step.committed)]
        if len(short) > 1 and self._given_parts is None:
            present = sorted(path.removesuffix("/") for path in short[0].parts)
            raise in_doubt(
                self.root,
                f"{short[0].name} and {short[1].name} lack parts that other steps have. If a copy "
                f"is under way, let it finish. If they are whole, pass parts={present!r}. If not, "
                f"pass parts={sorted(path.removesuffix('/') for path in needed)!r}.",
            )
        for step, flaw in passed:
            if flaw.endswith(UNKNOWN_RANKS):
                raise in_doubt(
                    self.root,
                    f"{step.folder.url} may not be whole: {flaw}. Load it by its URL, and save "
                    "with CheckpointWriter from then on.",
                )
            if not flaw.endswith("is not there"):  # as each step is while its parts are saved
                _log.warning("%r is passed over: %s", step.folder.url, flaw)

    def _check_parts_are_no_steps(self) -> None:
        """`exp-1/step-5` is a run's step, and pruning `exp-1` as a step would remove the run."""
        for step in self.steps if self._given_parts is None else ():
            if paths := names.paths_of_a_run(step.name, [path for path in step.parts if path]):
                inner = paths[0].removesuffix("/").rpartition("/")[0]
                raise in_doubt(
                    self.root,
                    f"{step.name} seems to hold a run of its own. Pass that run's prefix, "
                    f"{step.folder.child(inner).url!r}. If it is one step, pass "
                    f"parts={sorted(path.removesuffix('/') for path in step.parts)[:8]!r}.",
                )

    def _order_in_doubt(self, step: Step, other: Step) -> TransferError:
        return in_doubt(
            self.root,
            f"{step.name} and {other.name} have no common record of the order of saving, and their "
            "times, which a copy changes, do not settle it. Load the one that you want by its URL: "
            "the next save with CheckpointWriter settles the latest. Or move the others away.",
        )


def _was_added_after(step: Step, path: str, other: Step) -> bool:
    """Whether `step` came before `other`, and yet its part `path` came after."""
    if not step.committed or not is_surely_later(other, step):
        return False
    part = step.parts[path]
    if order := part.order or highest_order(saves_in(part.head)):
        # A save does not look into every part of the step before it, so a fast clock can mislead.
        is_later = order > (other.order or 0)
        return is_later and not (part.time < other.time and part.contents.has_its_own_times)
    return part.time > other.time and part.contents.has_its_own_times


def was_saved_again_after(step: Step, other: Step) -> bool:
    """Whether a part of `step` is later than the same part of `other`, as after a rollback."""
    shared = step.committed.keys() & other.committed.keys()
    orders = ((step.parts[path].order, other.parts[path].order) for path in shared)
    return any(own and others and own > others for own, others in orders)


def _shown(path: str) -> str:
    return repr(path.removesuffix("/") or ".")
