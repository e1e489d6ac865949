"""Finding the datasets whose samples torch's `StackDataset` pairs with those of others."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import ConcatDataset, StackDataset

from safeclient.torch._data.request import parts_of


def members_of(stack: Any) -> Iterable[Any]:
    members: Iterable[Any] = stack.datasets
    return members.values() if isinstance(members, dict) else members


def paired_in(*wrappers: Any) -> Iterator[Any]:
    """Everything that these hold inside a stack, at any depth."""
    waiting, seen = [(each, False) for each in wrappers], set[tuple[int, bool]]()
    while waiting:
        dataset, is_paired = waiting.pop()
        kind = type(dataset)
        if not hasattr(kind, "__getitem__") or (id(dataset), is_paired) in seen:
            continue
        seen.add((id(dataset), is_paired))
        if is_paired:
            yield dataset
        if issubclass(kind, StackDataset):
            has_partners = is_paired or len(dataset.datasets) > 1
            waiting += [(each, has_partners) for each in members_of(dataset)]
        else:
            parts = dataset.datasets if issubclass(kind, ConcatDataset) else parts_of(dataset)
            waiting += [(each, is_paired) for each in parts]
