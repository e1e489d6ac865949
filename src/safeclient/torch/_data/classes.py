"""Class names as integer labels, under torchvision's attribute names."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient._shared_list.shared_list import SharedList
from safeclient._util.arguments import wrong_type


def check_classes(classes: Any) -> Sequence[Any] | None:
    if classes is None:
        return None
    if isinstance(classes, str | set | frozenset) or not hasattr(classes, "__len__"):
        raise wrong_type("classes", "a list of names", classes)
    if isinstance(classes, Mapping):  # such as another dataset's `class_to_idx`
        by_number = {number: name for name, number in classes.items()}
        if by_number.keys() != set(range(len(classes))):
            raise InvalidArgumentError("classes, as a mapping, must number its names 0, 1, 2...")
        return [by_number[number] for number in range(len(classes))]
    if len(set(names := list(classes))) < len(names):
        raise InvalidArgumentError("classes has a name twice")
    return names


class Classes:
    def __init__(
        self, names: Callable[[], Iterable[Any]], given: Sequence[Any] | None, shared_as: str | None
    ) -> None:
        """`names` gives each sample's class."""
        given = check_classes(given)
        try:
            self.classes = sorted(set(names())) if given is None else list(given)
        except TypeError:
            raise InvalidArgumentError(
                "classes needs labels that are all text or all numbers"
            ) from None
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        self.targets = SharedList[int](
            lambda: map(self._number, names()), shared_as and repr((shared_as, self.classes))
        )

    def _number(self, name: Any) -> int:
        # A CSV's column of digits has been read as numbers.
        for spelling in name, str(name):
            if spelling in self.class_to_idx:
                return self.class_to_idx[spelling]
        raise InvalidArgumentError(f"the class {name!r} is not among the given classes")
