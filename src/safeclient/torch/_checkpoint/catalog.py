"""`latest_checkpoint` and `prune_checkpoints`: which series under a prefix is the run's.

A look at a run is many requests, and others save and prune meanwhile. So an answer counts only if
nothing was seen to be changing, or if the next look gives it again.
"""

import contextlib
import numbers
from collections.abc import Iterable
from typing import Any, NamedTuple

from safeclient._concurrency.wait import shielded
from safeclient._errors import InvalidArgumentError, ObjectChangedError
from safeclient._fetcher.base import BaseFetcher
from safeclient._util.arguments import check_optional
from safeclient.torch._checkpoint import names, pruning
from safeclient.torch._checkpoint.folder import Folder, saves_in, written_at
from safeclient.torch._checkpoint.ranking import Series, in_doubt, is_surely_later
from safeclient.torch._checkpoint.run import Changed, Run, Step, has_other_parts, read_step

_MOST_LOOKS = 20
_SEARCH_DEPTH = 5  # below a folder of the prefix, before the answer is None
_OWN_PREFIX = "If it is no checkpoint of this run, give the run a prefix of its own."


class _Wanted(NamedTuple):
    series: str | None
    parts: frozenset[str] | None


@shielded
def latest_checkpoint(
    prefix: str,
    fetcher: BaseFetcher | None = None,
    *,
    series: str | None = None,
    parts: Iterable[str] | None = None,
) -> str | None:
    """The URL of the whole step under `prefix` that was saved last, or None if there is none.

    Where that is in doubt it raises `TransferError`, which says what to do. `series`, such as
    "step-*", chooses among several. `parts`, such as ["model", "optimizer"], names the folders that
    a whole step has.
    """
    root, wanted = Folder(prefix, fetcher), _checked(series, parts)
    earlier_step, earlier_view, thorough = None, None, False
    for _ in range(_MOST_LOOKS):
        try:
            run = Run(root, thorough)
            step = _latest_step(run, wanted)
            view = [(each.name, each.order, each.time) for each in run.numbered]
            # A step without a commit may have been pruned just now, for a save that was not seen.
            if step and (earlier_step or all(each.committed for each in run.numbered)):
                _check_for_later_weights(run, step)
                return step.folder.url
            # Two looks can each miss a job's only step, so "none" needs a run that stood still.
            if not step and view == earlier_view:
                step = _without_a_step(run, wanted)
                return step.folder.url if step else None
            earlier_step, earlier_view = step, view
        except Changed:
            thorough = True
    raise _keeps_changing(root)


@shielded
def prune_checkpoints(
    prefix: str,
    keep: int,
    fetcher: BaseFetcher | None = None,
    *,
    series: str | None = None,
    parts: Iterable[str] | None = None,
) -> list[str]:
    """Remove the steps that were saved before the `keep` latest whole ones, and return their URLs.

    It also removes the files that killed saves have left. It leaves alone names outside the series,
    such as `best/`, a folder that is being saved to, and any file that is not part of a checkpoint.
    Where the order is in doubt it raises and deletes nothing. `series` and `parts` are as for
    `latest_checkpoint`.
    """
    if isinstance(keep, bool) or not isinstance(keep, numbers.Integral) or keep < 1:
        raise InvalidArgumentError(f"keep must be a whole number, 1 or more: {keep!r}")
    root, wanted = Folder(prefix, fetcher), _checked(series, parts)
    for look in range(_MOST_LOOKS):
        with contextlib.suppress(Changed):
            run = Run(root, thorough=look > 0)
            old = _superseded(run, wanted, keep)
            break
    else:
        raise _keeps_changing(root)
    return pruning.prune(run, old)


def _checked(series: Any, parts: Any) -> _Wanted:
    series = check_optional("series", series, str, 'a name such as "step-*"')
    if series is not None and "*" not in names.series_of(series):
        raise InvalidArgumentError(f'series has a * for each number, as in "step-*": {series!r}')
    paths = None
    if parts is not None:
        given = list(parts) if isinstance(parts, Iterable) and not isinstance(parts, str) else []
        if not given or not all(isinstance(each, str) for each in given):
            raise InvalidArgumentError(f'parts must be a list such as ["model", "ema"]: {parts!r}')
        paths = frozenset(f"{each.strip('/')}/".removeprefix("./").lstrip("/") for each in given)
    return _Wanted(series and names.series_of(series), paths)


def _keeps_changing(root: Folder) -> ObjectChangedError:
    return ObjectChangedError(f"the checkpoints under {root.url} keep being replaced: try again")


def _numbered_series(run: Run, wanted: _Wanted, best: bool = False) -> list[Series]:
    """Those that have a commit. `best-100` is set aside, like `best`, unless it is asked for."""
    by_name: dict[str, list[Step]] = {}
    for step in run.numbered:
        name = names.series_of(step.name)
        if name == wanted.series or (not wanted.series and names.is_called_best(name) == best):
            by_name.setdefault(name, []).append(step)
    found = [Series(run.root, steps, wanted.parts) for steps in by_name.values()]
    return [each for each in found if each.committed]


def _latest_of_the_series(found: list[Series], count: int) -> tuple[Series, list[Step]]:
    """A lone name beside a series, such as `step-100.bak`, is no rival unless it is later."""
    rivals = [each for each in found if len(each.committed) > 1]
    if not rivals:  # a prune may have left one step, and `step-*.bak` only adds to its name
        shortest = min(found, key=lambda each: len(each.name))
        is_the_stem = all(each.name.startswith(shortest.name) for each in found)
        rivals = [shortest] if is_the_stem else found
    chosen = rivals[0].latest(count) if len(rivals) == 1 else []
    lone = [step for each in found if each not in rivals for step in each.latest(1)]
    if chosen and chosen[0].order:  # the same order means a copy of the same save
        lone = [step for step in lone if step.order != chosen[0].order]
    is_ahead = all(chosen and is_surely_later(chosen[0], step) for step in lone)
    if len(rivals) > 1 or not is_ahead:
        listed = ", ".join(sorted(each.name for each in found)[:10])
        why = f"there are several series ({listed}). Choose one, as with series={rivals[0].name!r}."
        raise in_doubt(rivals[0].root, why)
    return rivals[0], chosen


def _latest_step(run: Run, wanted: _Wanted) -> Step | None:
    """Of the run's series, or the prefix itself."""
    found = _numbered_series(run, wanted)
    itself = [] if wanted.series else Series(run.root, [run.itself], None).latest(1)
    if itself:  # its numbered folders may be its own parts, such as optimizer_0
        found = [each for each in found if names.is_called_a_step(each.steps[0].name)]
    steps = _latest_of_the_series(found, 1)[1] if found else []
    if steps and itself:
        steps = Series(run.root, itself + steps, None).latest(1)
    return next(iter(steps or itself), None)


def _without_a_step(run: Run, wanted: _Wanted) -> Step | None:
    """Another name such as `last`, or else `best`: but never in place of what is half copied."""
    scope = _in_scope(run, wanted)
    best = [step for step in scope if names.is_called_best(step.name) and not wanted.series]
    numbered = [step for step in scope if step.numbers and step not in best]
    others = [step for step in scope if not step.numbers and step not in best]
    _check_only_a_first_save(run, numbered)
    _check_the_parts_exist(run, numbered + others, wanted)
    if wanted.series and not numbered and (found := _numbered_series(run, _Wanted(None, None))):
        why = f"there is no {wanted.series}, but there is {found[0].name}. {_OWN_PREFIX}"
        raise in_doubt(run.root, why)
    if others and (steps := Series(run.root, others, wanted.parts).latest(1)):
        return steps[0]
    _check_only_a_first_save(run, others)
    _check_for_other_kinds(run, numbered + others)
    if best and (steps := Series(run.root, best, wanted.parts).latest(1)):
        return steps[0]
    _check_only_a_first_save(run, best)
    _check_for_other_kinds(run, best)
    _check_for_deeper_checkpoints(run, scope)
    return None


def _superseded(run: Run, wanted: _Wanted, keep: int) -> list[Step]:
    found = _numbered_series(run, wanted)
    if not found and not any(step.committed for step in run.unnumbered):
        found = _numbered_series(run, wanted, best=True)
        if not found and not any(step.parts for step in [run.itself, *run.numbered]):
            _check_for_other_kinds(run, _in_scope(run, wanted))
    if all(len(each.steps) <= keep for each in found):
        return []
    series, kept = _latest_of_the_series(found, keep)
    others = [step for step in series.steps if step not in kept and not run.is_linked(step)]
    old = pruning.superseded(others, kept) if len(kept) == keep else []
    # A step with a part of its own stays. With only the latest step beside it, that one would
    # look cut short, so one more stays between them.
    if keep == 1 and not wanted.parts and any(has_other_parts(run.root, step) for step in old[:-1]):
        return old[:-1]
    return old


def _in_scope(run: Run, wanted: _Wanted) -> list[Step]:
    if wanted.series:
        return [step for step in run.numbered if names.series_of(step.name) == wanted.series]
    return [run.itself, *run.numbered, *run.unnumbered]


def _check_only_a_first_save(run: Run, steps: list[Step]) -> None:
    """None of them is whole. That is no error only if they hold a first save, live or killed."""
    steps = [step for step in steps if step.parts]
    for step in steps:
        for part in step.parts.values():
            is_copied = saves_in(part.head) and not part.has_a_lease
            # torch's writer leaves no lease, so one folder of its files may be a killed save.
            is_one_of_many = len(steps) > 1 and not part.has_a_lease and not step.committed
            if part.contents.flaw and (part.commit or is_copied or is_one_of_many):
                raise in_doubt(
                    run.root,
                    f"none is whole, and as for {part.folder.url}, {part.contents.flaw}. If a "
                    "copy is under way, let it finish. To start afresh, remove that folder.",
                )
    if len(committed := [step for step in steps if step.committed]) > 1:
        why = f"{committed[0].name} and {committed[1].name} each lack a part. If a copy is under "
        raise in_doubt(run.root, why + "way, let it finish. To start afresh, remove them.")


def _check_the_parts_exist(run: Run, steps: list[Step], wanted: _Wanted) -> None:
    for step in steps:
        if wanted.parts and step.committed and wanted.parts.isdisjoint(step.parts):
            present = sorted(path.removesuffix("/") or "." for path in step.committed)[:8]
            why = f"{step.folder.url} has none of the parts that were asked for, but {present!r}."
            raise in_doubt(run.root, f"{why} Correct `parts`, or remove it to start afresh.")


def _check_for_deeper_checkpoints(run: Run, steps: list[Step]) -> None:
    """The prefix may lie far above the run, as `outputs` does above `DAY/TIME/ckpt/step-5`."""
    for step in steps:
        if step.goes_deeper and not step.parts:
            deeper = read_step(run.root, f"{step.name}/", depth=_SEARCH_DEPTH)
            if deeper.committed:
                url = step.folder.child(min(deeper.committed)).url
                why = f"{url} lies too deep to be a step. Pass the folder that holds the steps."
                raise in_doubt(run.root, f"{why} {_OWN_PREFIX}")


def _check_for_other_kinds(run: Run, steps: list[Step]) -> None:
    for step in steps:
        if step.other_weights and not step.parts:
            raise _other_kind(run, step.folder / min(step.other_weights))


def _check_for_later_weights(run: Run, latest: Step) -> None:
    """A later step in another format. Files that the latest has too are only a save's beginning."""
    for step in run.numbered:
        is_of_the_series = names.series_of(step.name) == names.series_of(latest.name)
        if step.parts or not is_of_the_series or step.numbers <= latest.numbers:
            continue
        for path, time in step.other_weights.items():
            if time >= latest.time and not run.root.fetcher.exists(latest.folder / path):
                raise _other_kind(run, step.folder / path)
    for name, info in run.listing.items():  # a single file, such as step-200.pt
        stem, suffix = names.stem_and_suffix(name)
        if not suffix or names.series_of(stem) != names.series_of(latest.name):
            continue
        is_later = names.numbers_in(stem) > latest.numbers and written_at(info) >= latest.time
        if is_later and latest.name + suffix not in run.listing:
            raise _other_kind(run, run.root / name)


def _other_kind(run: Run, url: str) -> Exception:
    why = f"{url} is not in the format of torch.distributed.checkpoint, so load it by its URL."
    return in_doubt(run.root, f"{why} {_OWN_PREFIX}")


latest_checkpoint.__module__ = prune_checkpoints.__module__ = "safeclient.torch"
