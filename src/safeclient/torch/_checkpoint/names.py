"""What the names under a run's prefix say: a series, a step, or another tool's weights."""

import re

_NUMBER = re.compile(r"[0-9]+(?:\.[0-9]+)?e[-+]?[0-9]+|[0-9]+")
# A number as Python prints it, such as a loss, or the * that stands for one in `series`.
_VALUE = re.compile(
    r"((?<=[=_-])-)?([0-9*]+(\.[0-9*]+)*(e[-+]?[0-9*]+)?|(?<=[=_-])(nan|inf)(?![a-z]))"
)
_STEP = re.compile(
    rf"(?:step|iter|iteration|epoch|checkpoint|ckpt)s?[^a-z0-9]?({_NUMBER.pattern})", re.I
)
_OF_A_RUN = re.compile(r"(^|/)(last|latest|best|final)/")
_BEST = re.compile(r"(?<![a-z])best(?![a-z])", re.I)
_WEIGHTS = re.compile(
    r"\.(pt|pth|ckpt|safetensors|bin|pkl|pickle|npz|msgpack|h5|keras|nemo|distcp|pdparams)(\.|$)"
    r"|^(_CHECKPOINT_METADATA|_METADATA|manifest\.ocdbt|\.snapshot_metadata)$",
    re.I,
)
_REPORT = re.compile(
    r"\.(jsonl?|ya?ml|toml|txt|md|log|out|err|[ct]sv|html|png|jpe?g|gif|svg|pdf|wav|mp[34]|tmp)$"
    r"|tfevents",
    re.I,
)

PART_DEPTH = 2  # how far below its step a part may lie, as in step-5/actor/weights


def series_of(name: str) -> str:
    """The same for names that differ only in numbers, as `step-*` is for `step-100/`."""
    return _VALUE.sub("*", name.removesuffix("/"))


def numbers_in(name: str) -> tuple[float, ...]:
    """The step's number comes first, so that `loss=0.5-step=100` does not sort by its loss."""
    found = _STEP.findall(name) + _NUMBER.findall(name)
    return tuple(int(each) if each.isdigit() else float(each) for each in found)


def is_called_a_step(name: str) -> bool:
    return bool(_STEP.search(name)) or name.removesuffix("/").isdigit()


def paths_of_a_run(name: str, paths: list[str]) -> list[str]:
    """Those of a folder's checkpoints whose paths show that it is a whole run, and no step."""
    if _STEP.search(name):
        return []
    found = [path for path in paths if _STEP.search(path) or _OF_A_RUN.search(path)]
    if found or name.isdigit():  # the parts of `100` may be `0` and `1`
        return found
    has_a_series = len(set(map(series_of, paths))) < len(paths)
    return [path for path in paths if has_a_series or is_called_a_step(path)]


def is_called_best(name: str) -> bool:
    return bool(_BEST.search(name))


def stem_and_suffix(name: str) -> tuple[str, str]:
    """Of a file of weights, such as `step-5.pth.tar`. Any other name has no suffix."""
    match = _WEIGHTS.search(name)
    at = match.start() if match and not _REPORT.search(name) else len(name)
    return name[:at], name[at:]


def may_be_weights(path: str) -> bool:
    """Whether a file, named from the run's prefix, may be a checkpoint in another format."""
    name = path.rpartition("/")[2]
    if _WEIGHTS.search(name) and not _REPORT.search(name):
        return True
    return is_called_a_step(path.partition("/")[0]) and not _REPORT.search(name)
