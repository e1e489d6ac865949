"""Looking inside a user's wrapper for the datasets that it holds."""

import contextlib
from types import MemberDescriptorType
from typing import Any


def attributes_of(wrapper: object) -> list[Any]:
    """The values in an object's `__dict__` and slots. None of the object's own code runs."""
    values: list[Any] = []
    with contextlib.suppress(AttributeError):
        values += object.__getattribute__(wrapper, "__dict__").values()
    for kind in type(wrapper).__mro__:
        if "__slots__" not in vars(kind):
            continue
        for member in vars(kind).values():
            if isinstance(member, MemberDescriptorType):
                with contextlib.suppress(AttributeError):  # the slot is empty
                    values.append(member.__get__(wrapper))
    return values
