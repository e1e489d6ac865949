"""What a call of `__getitems__` is really for: whose items, and which batches will follow.

The batch is followed from the outermost dataset to the one that was called. A wrapper that torch
skipped on the way gets its turn back, or the batch is refused.
"""

from collections.abc import Iterator, Sized
from typing import Any, NamedTuple

from torch.utils.data import Subset

from safeclient._errors import InvalidArgumentError, suppress
from safeclient.torch._data.batch_sampler import Batch, Outlook
from safeclient.torch._data.callers import BatchCall
from safeclient.torch._data.routes import parts_of

Path = tuple[Any, ...]  # the wrappers that a batch goes through, from the outside in


class Request(NamedTuple):
    outer: Any  # the dataset whose items are wanted
    keys: list[Any]  # its keys
    outlook: Outlook | None  # in keys of the dataset that was called
    wrappers: tuple[Any, ...]  # those further out that are known to be reading this batch
    loader: Any  # stands for one epoch of one loader, if the batch is a loader's


def request_of(
    dataset: Any, keys: list[Any], outlook: Outlook | None, calls: list[BatchCall], is_stock: bool
) -> Request:
    """The batch is that of the first of `calls` which has a path to the dataset.

    `is_stock` is false if the dataset's class has put a `__getitems__` around ours.
    """
    wrappers = tuple(call.dataset for call in calls if call.dataset is not dataset)
    for call in calls:
        paths = list(_paths(call.dataset, dataset, ()))
        if paths:
            break
    else:
        return Request(dataset, keys, outlook, wrappers, None)
    if call.dataset is dataset:
        return Request(dataset, keys, outlook, wrappers, call.loader)
    taken = next((path for path in paths if _leads_to(path, call.keys, keys)), None)
    if outlook is None and taken and isinstance(call.keys, Batch):
        with suppress(LookupError):  # that batch's own read meets it again
            outlook = call.keys.outlook._replace(
                batches=[_keys_after(taken, batch) for batch in call.keys.outlook.batches]
            )
    request = Request(dataset, keys, outlook, wrappers, call.loader)
    for path in paths:
        for at, wrapper in enumerate(path):
            if not _is_skipped(wrapper):
                continue
            # Calling the wrapper now is right only if no code between it and us is still running.
            is_alone = is_stock and not any(map(_has_batch_code, path[at:]))
            if not (is_alone and path is taken and len(paths) == 1):
                raise _refusal(wrapper)
            return request._replace(outer=wrapper, keys=_keys_after(path[:at], call.keys))
    return request


def _paths(wrapper: Any, target: Any, above: Path) -> Iterator[Path]:
    """Each way in which a batch can get from `wrapper` to the target's `__getitems__`."""
    if wrapper is target:
        yield above
    elif not any(wrapper is each for each in above):
        for inner in _receivers(wrapper):
            yield from _paths(inner, target, (*above, wrapper))


def _receivers(wrapper: Any) -> list[Any]:
    """The datasets to which a wrapper may hand its batch."""
    if _is_subset(wrapper):
        return [wrapper.dataset]
    method = None
    with suppress(Exception):  # any object's `__getattr__` may run here
        method = wrapper.__getitems__
    if not callable(method):
        return []
    owner = getattr(method, "__self__", wrapper)
    return parts_of(wrapper) if owner is wrapper else [owner]


def _is_subset(wrapper: Any) -> bool:
    return getattr(type(wrapper), "__getitems__", None) is Subset.__getitems__


def _has_batch_code(wrapper: Any) -> bool:
    return hasattr(type(wrapper), "__getitems__") and not _is_subset(wrapper)


def _is_skipped(wrapper: Any) -> bool:
    """Whether a batch goes through the wrapper without its `__getitem__` being called."""
    kind = type(wrapper)
    if _is_subset(wrapper):  # older versions of torch allow such a subclass
        return kind.__getitem__ is not Subset.__getitem__
    return hasattr(kind, "__getattr__") and not hasattr(kind, "__getitems__")


def _keys_after(path: Path, keys: Any) -> list[Any]:
    for wrapper in filter(_is_subset, path):
        keys = [wrapper.indices[key] for key in keys]
    return list(keys)


def _leads_to(path: Path, outer_keys: Any, keys: list[Any]) -> bool:
    """Whether the path turns these keys into those, as it does if only `Subset`s change them."""
    if not isinstance(outer_keys, Sized):  # an iterator is not ours to use up
        return False
    with suppress(LookupError, TypeError, ValueError, RuntimeError):
        pairs = zip(_keys_after(path, outer_keys), keys, strict=True)
        return all(first is second or first == second for first, second in pairs)
    return False


def _refusal(wrapper: Any) -> InvalidArgumentError:
    name = type(wrapper).__name__
    return InvalidArgumentError(
        f"{name}.__getitem__ would be passed over, since {name} hands whole batches to the dataset "
        "inside it. Give it a __getitems__ of its own, such as: "
        "def __getitems__(self, indices): return [self[index] for index in indices]"
    )
