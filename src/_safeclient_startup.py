"""For programs that may not use safeclient: the import hook, and Lightning's entry points.

`safeclient.pth` adds the hook as Python starts with `SAFECLIENT_FSSPEC` set. This module is
outside the package and imports only `sys`, so that such a program loads nothing else.
"""

import sys

TYPE_CHECKING = False  # importing `typing` would cost every such Python several milliseconds
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any


def wait_for_fsspec() -> None:
    after_import("fsspec", _install_from_the_variable)


def _install_from_the_variable(fsspec: object) -> None:
    from safeclient._installers.fsspec_schemes import install_from_the_variable

    install_from_the_variable(fsspec)


def lightning_callbacks() -> "list[Any]":
    return _callbacks(check="_strategy_check", loader="_loader_callback")


def pytorch_lightning_callbacks() -> "list[Any]":
    return _callbacks(check="_pytorch_lightning_check", loader="_pytorch_lightning")


def _callbacks(check: str, loader: str) -> "list[Any]":
    """Each argument names a module of `safeclient.lightning`."""
    from importlib import import_module

    callbacks = []
    if "safeclient" in sys.modules:
        callbacks.append(import_module(f"safeclient.lightning.{check}").StrategyCheck())
    if "safeclient.torch" in sys.modules:
        callbacks.append(import_module(f"safeclient.lightning.{loader}").LoaderCallback())
    return callbacks


def after_import(name: str, then: "Callable[[Any], None]") -> None:
    """`then` gets the module, at once if it is there. It replaces an earlier call's."""
    sys.meta_path[:] = [
        each for each in sys.meta_path if not (isinstance(each, _AfterImport) and each.name == name)
    ]
    if module := sys.modules.get(name):
        then(module)
    else:
        sys.meta_path.insert(0, _AfterImport(name, then))


class _AfterImport:
    def __init__(self, name: str, then: "Callable[[Any], None]") -> None:
        self.name, self._then, self._searching = name, then, False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != self.name or self._searching:
            return None
        self._searching = True  # another library's hook may search in the same way
        try:
            finders = [each for each in sys.meta_path if hasattr(each, "find_spec")]
            specs = (each.find_spec(name, path, target) for each in finders)
            spec: Any = next(filter(None, specs), None)
        finally:
            self._searching = False
        if spec and spec.loader:
            exec_module = spec.loader.exec_module
            spec.loader.exec_module = lambda module: self._run(exec_module, module)
        return spec

    def _run(self, exec_module: "Callable[[Any], None]", module: "Any") -> None:
        exec_module(module)
        if module.__name__ == self.name:  # an archive's loader serves other modules too
            self._then(module)
