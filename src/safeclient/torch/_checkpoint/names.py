"""What the names under a run's prefix say: a series, a step, or another tool's weights."""

import re

_NUMBER = re.compile(r"[0-9]+")
_STEP = re.compile(r"(step|iter|iteration|epoch|checkpoint|ckpt)s?[^a-z0-9]?[0-9]|^[0-9]+/?$", re.I)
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
    return _NUMBER.sub("*", name.removesuffix("/"))


def numbers_in(name: str) -> tuple[int, ...]:
    return tuple(map(int, _NUMBER.findall(name)))


def is_called_a_step(name: str) -> bool:
    return bool(_STEP.search(name))


def is_called_best(name: str) -> bool:
    return bool(_BEST.search(name))


def may_be_weights(path: str) -> bool:
    """Whether a file, named from the run's prefix, may be a checkpoint in another format."""
    name = path.rpartition("/")[2]
    if _WEIGHTS.search(name) and not _REPORT.search(name):
        return True
    return is_called_a_step(path.partition("/")[0]) and not _REPORT.search(name)
