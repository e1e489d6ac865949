"""What the job calls a container: the global, attribute, cache or generator that holds it."""

from __future__ import annotations

import collections
import contextlib
import gc
import sys
import types
from typing import Any

from .heap import LRU_CACHE, Heap, OwnList, referrers

_MAX_DEPTH = 3
_MAX_OWNERS = 3  # that are followed upwards; each takes a pass over the heap
_AGENT = __name__.rpartition(".")[0]


def name_of(obj: Any, heap: Heap, depth: int = _MAX_DEPTH) -> str | None:
    """None for a local variable of a running function. Keys are data, and are never shown."""
    if type(obj) is LRU_CACHE:
        return f"the cache of {getattr(obj, '__qualname__', 'a function')}"
    owners = OwnList(owner for owner in referrers(obj) if not _is_agents(owner, heap))
    for owner in owners:
        if name := _direct_name(obj, owner, heap):
            return name
    nesting = (dict, list, collections.defaultdict, collections.OrderedDict)
    for owner in OwnList(o for o in owners if depth and type(o) in nesting)[:_MAX_OWNERS]:
        key = _attribute(owner, obj) if type(owner) is dict else None
        if key and (cls := _class_with_namespace(owner)):
            return f"{cls.__name__}.{key}"
        if outer := name_of(owner, heap, depth - 1):
            return outer if outer.endswith("[...]") else f"{outer}[...]"
    return None


def _is_agents(owner: object, heap: Heap) -> bool:
    if type(owner) is types.GeneratorType:
        frame = owner.gi_frame
        return not frame or str(frame.f_globals.get("__name__")).startswith(_AGENT)
    return heap.is_ours(owner) or str(type(owner).__module__).startswith(_AGENT)


def _direct_name(obj: object, owner: Any, heap: Heap) -> str | None:
    if type(owner) is LRU_CACHE:
        return name_of(owner, heap)
    if type(owner) is types.GeneratorType:
        frame = owner.gi_frame
        return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"
    if type(owner) is dict:
        module = owner.get("__name__")
        if type(module) is str and module in sys.modules and (key := _attribute(owner, obj)):
            return key if module in ("__main__", "__mp_main__") else f"{module}.{key}"
        return None
    attributes = {}
    with contextlib.suppress(AttributeError):
        attributes.update(object.__getattribute__(owner, "__dict__"))
    for cls in type(owner).__mro__:
        for slot, member in vars(cls).items():
            if type(member) is types.MemberDescriptorType and "__slots__" in vars(cls):
                with contextlib.suppress(AttributeError):
                    attributes[slot] = member.__get__(owner)
    key = _attribute(attributes, obj)
    return key and f"{type(owner).__name__}.{key}"


def _attribute(names: dict[Any, Any], obj: object) -> str | None:
    if len(names) > 10_000:
        return None
    keys = (key for key, value in list(names.items()) if value is obj and type(key) is str)
    return next((key for key in keys if key.isidentifier()), None)


def _class_with_namespace(names: dict[Any, Any]) -> type | None:
    """The class whose attributes these are, or whose instance's."""
    for owner in referrers(names):
        if issubclass(type(owner), type):
            if any(part is names for part in gc.get_referents(owner)):
                return owner  # type: ignore[no-any-return]
        else:
            with contextlib.suppress(AttributeError):
                if object.__getattribute__(owner, "__dict__") is names:
                    return type(owner)
    return None
