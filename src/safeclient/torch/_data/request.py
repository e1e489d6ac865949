"""What a call of `__getitems__` is really for: whose items, and which batches will follow.

A DataLoader takes `__getitems__` from whatever a wrapper's `__getattr__` forwards it to, and so
passes over that wrapper's own `__getitem__`. Here such a wrapper gets its turn back.
"""

from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import Subset

from safeclient._errors import InvalidArgumentError
from safeclient.torch._data import callers
from safeclient.torch._data.batch_sampler import Batch, Outlook

_PASSING_ON = {
    each.__code__.co_code
    for each in (lambda self, i: self.data[i], lambda self, i: self.data.__getitem__(i))
}


class Request(NamedTuple):
    outer: Any  # the dataset whose items are wanted
    keys: list[Any]  # its keys
    outlook: Outlook | None  # in keys of the dataset that was called
    wrappers: tuple[Any, ...]  # those further out that are known to be reading this batch
    loaders_fetcher: Any  # stands for one epoch of one loader, if a loader asks


def request_of(dataset: Any, indices: Any, keys: list[Any], frame: FrameType | None) -> Request:
    """`frame` is the caller's, and `keys` are `indices` as a list."""
    while frame and callers.batch_reader_in(frame) is dataset:
        frame = frame.f_back  # a subclass's
    calls, holder = callers.batch_calls(frame)
    outer, outer_keys, inner, given = dataset, keys, dataset, keys
    subsets: list[Subset[Any]] = []
    for call in calls:
        asked = [call.subset.indices[key] for key in call.keys] if call.subset else call.keys
        if not _are_equal(asked, given):
            break
        if call.asked is not inner:
            outer, outer_keys = call.asked, given
        inner, indices, given = call.subset, call.keys, list(call.keys)
        if call.subset:
            subsets.insert(0, call.subset)
            if _is_passed_over(type(call.subset)):
                outer, outer_keys = call.subset, given
    else:
        if holder is not None and (forwarder := _forwarder_in(holder, inner)) is not None:
            outer, outer_keys = forwarder, given
    wrappers: tuple[Any, ...] = () if holder is None else (holder,)
    loaders_fetcher = calls[-1].loaders_fetcher if calls else None
    if holder is not None and (loaders := callers.loaders_call()):
        _refuse_if_forwarding(loaders.asked, holder)
        wrappers, loaders_fetcher = (holder, loaders.asked), loaders.loaders_fetcher
    outlook = indices.outlook if isinstance(indices, Batch) else None
    for subset in subsets:
        outlook = outlook and outlook.mapped(subset.indices.__getitem__)
    return Request(outer, outer_keys, outlook, wrappers, loaders_fetcher)


def _are_equal(first: Any, second: list[Any]) -> bool:
    pairs = zip(first, second, strict=False)
    return len(first) == len(second) and all(a is b or a == b for a, b in pairs)


def _is_passed_over(kind: type[Subset[Any]]) -> bool:
    """Older versions of torch allow such a subclass."""
    return kind.__getitem__ is not Subset.__getitem__ and kind.__getitems__ is Subset.__getitems__


def parts_of(wrapper: Any) -> Iterator[Any]:
    for value in getattr(wrapper, "__dict__", {}).values():
        is_few = type(value) in (list, tuple, dict) and len(value) <= 64
        yield from (value.values() if type(value) is dict else value) if is_few else [value]


def _forwards(wrapper: Any) -> bool:
    """Whether it has code of its own for an item, and none for a batch."""
    kind = type(wrapper)
    if hasattr(kind, "__getitems__") or not hasattr(kind, "__getattr__"):
        return False
    code = getattr(getattr(kind, "__getitem__", None), "__code__", None)
    return code is not None and code.co_code not in _PASSING_ON


def _forwarder_in(holder: Any, inner: Any) -> Any:
    """The wrapper, among a dataset's parts, through which it has reached `inner`."""
    parts = {id(part): part for part in parts_of(holder)}.values()
    found = [
        part
        for part in parts
        if part is inner
        or (
            _forwards(part)
            and getattr(getattr(part, "__getitems__", None), "__self__", None) is inner
        )
    ]
    for part in found if len(found) > 1 else ():
        _refuse_if_forwarding(part, holder)
    return next((part for part in found if part is not inner), None)


def _refuse_if_forwarding(wrapper: Any, holder: Any) -> None:
    if _forwards(wrapper):
        raise InvalidArgumentError(
            f"{type(wrapper).__name__}.__getitem__ would be passed over, since its __getattr__ "
            f"forwards __getitems__ and {type(holder).__name__} reads whole batches. Give it a "
            "__getitems__ of its own."
        )
