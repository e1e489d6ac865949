"""Acting on a library once the program imports it, without importing it ourselves."""

import functools
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def after_import(name: str, then: Callable[[Any], None]) -> None:
    """`then` gets the module, at once if it is there. It replaces an earlier call's."""
    sys.meta_path[:] = [
        each for each in sys.meta_path if not (isinstance(each, _AfterImport) and each.name == name)
    ]
    if module := sys.modules.get(name):
        then(module)
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))


class _AfterImport:
    def __init__(self, name: str, then: Callable[[Any], None]) -> None:
        self.name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, *_: Any, **__: Any) -> importlib.machinery.ModuleSpec | None:
        if name != self.name or self._searching:
            return None
        self._searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            spec.loader.exec_module = functools.partial(self._run, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _run(self, exec_module: Callable[[Any], None], module: Any) -> None:
        exec_module(module)
        if module.__name__ == self.name:  # an archive's loader serves other modules too
            self._then(module)
