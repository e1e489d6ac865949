"""The objects of a live interpreter, found while its other threads run."""

from __future__ import annotations

import collections
import functools
import gc
import itertools
import operator
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .stack import is_user_code

LRU_CACHE: Any = type(functools.lru_cache(len))
CONTAINER_BASES = (list, dict, set, collections.deque)
_MAX_NAMESPACE = 1000  # names; a larger dict is data, whose items must not be touched
_MAX_OWN_OBJECTS = 1000


class OwnList(list):  # type: ignore[type-arg]
    """Not a plain list, or the agent would find it among the job's."""


class Heap:
    """It keeps much of the job alive, so it is dropped as soon as it has been read."""

    # Before Python 3.11 it would find its own __dict__, and that cycle would outlive it.
    __slots__ = (
        "_found", "arrays", "botocore_sessions", "clients", "container_classes", "own_classes",
        "sessions", "tensor",
    )  # fmt: skip

    def __init__(self) -> None:
        self.container_classes = {
            base: [cls for cls in _with_subclasses(base) if cls is not OwnList]
            for base in CONTAINER_BASES
        }
        self.own_classes = _user_classes()
        self.sessions = subclasses("boto3.session", "Session")
        self.botocore_sessions = subclasses("botocore.session", "Session")
        self.clients = subclasses("botocore.client", "BaseClient")
        self.tensor = subclasses("torch", "Tensor")[:1]
        self.arrays = (*subclasses("numpy", "ndarray")[:1], *self.tensor, memoryview)
        classes = itertools.chain(
            *self.container_classes.values(),
            (*self.own_classes, *self.sessions, *self.botocore_sessions, *self.clients),
            (*self.tensor, itertools.cycle, LRU_CACHE),
        )
        objects = _select(functools.partial(gc.get_objects), set(map(id, classes)).__contains__)
        # Made afterwards, or it would hold itself.
        self._found: dict[int, OwnList] = collections.defaultdict(OwnList)
        for obj in objects:
            self._found[id(type(obj))].append(obj)
        self._found[id(dict)] += self._untracked_dicts()

    def of(self, *classes: type) -> OwnList:
        """Every object whose class is exactly one of these."""
        unique = {id(cls) for cls in classes}
        return OwnList(itertools.chain.from_iterable(self._found.get(key, ()) for key in unique))

    def forget(self, *classes: type) -> None:
        for cls in classes:
            self._found.pop(id(cls), None)

    def own_objects(self) -> OwnList:
        """Instances of the user's classes, with some of each class."""
        share = _MAX_OWN_OBJECTS // 10
        some = (obj for cls in self.own_classes for obj in self._found.get(id(cls), ())[:share])
        return OwnList(itertools.islice(some, _MAX_OWN_OBJECTS))

    def is_ours(self, obj: object) -> bool:
        return obj is self._found or type(obj) is OwnList

    def _untracked_dicts(self) -> Iterable[Any]:
        """The collector does not track a dict of arrays or strings, but its owner leads to it."""
        dicts = self.of(dict)
        namespaces = itertools.compress(dicts, map(_MAX_NAMESPACE.__gt__, map(len, dicts)))
        held = gc.get_referents(*namespaces, *self.own_objects(), *self.of(LRU_CACHE))
        is_dict = map(operator.is_, map(type, held), itertools.repeat(dict))
        untracked = itertools.filterfalse(gc.is_tracked, itertools.compress(held, is_dict))
        return {id(each): each for each in untracked if each}.values()


def referrers(*objects: object) -> OwnList:
    """What refers to any of these, but for tuples."""
    return _select(functools.partial(gc.get_referrers, *objects), id(tuple).__ne__)


def subclasses(module: str, name: str) -> list[type]:
    """A class and all its subclasses, if the job has imported it."""
    root = _namespace(sys.modules.get(module)).get(name)
    return _with_subclasses(root) if isinstance(root, type) else []


def module_namespaces() -> Iterator[dict[str, Any]]:
    return filter(None, map(_namespace, list(sys.modules.values())))


def user_namespaces() -> Iterator[dict[str, Any]]:
    for names in module_namespaces():
        if names.get("__name__") == "__main__" or is_user_code(str(names.get("__file__") or "<")):
            yield names


def _namespace(module: object) -> dict[str, Any]:
    """Without an attribute lookup, which makes a lazy module import."""
    if not issubclass(type(module), types.ModuleType):
        return {}
    names: dict[str, Any] = vars(types.ModuleType)["__dict__"].__get__(module)
    return names


def _select(find: Callable[[], list[Any]], is_wanted: Callable[[int], bool]) -> OwnList:
    """Those of the objects found whose class's id is wanted.

    Holding a tuple that another thread is still building makes that thread fail. So the list is
    made, filtered and dropped within one call, where no other thread can run.
    """
    objects = OwnList()  # holds these iterators too, so it has to be emptied, not just dropped
    fill: Iterable[Any] = filter(None, map(objects.extend, itertools.starmap(find, [()])))
    pick = itertools.compress(objects, map(is_wanted, map(id, map(type, objects))))
    empty: Iterable[Any] = filter(None, map(list.clear, [objects]))
    return OwnList(itertools.chain(fill, pick, empty))


def _with_subclasses(root: type) -> list[type]:
    classes = [root]
    for cls in classes:
        classes.extend(type.__subclasses__(cls))
    return classes


def _user_classes() -> list[type]:
    return [
        value
        for names in user_namespaces()
        for value in list(names.values())
        if issubclass(type(value), type) and value.__module__ == names.get("__name__")
    ]
