"""Clean-up that has to follow the program's own exit handlers, which may still need its objects.

Handlers run newest first, so this one is registered when `safeclient` is imported.
"""

import atexit
from collections.abc import Callable

from safeclient._concurrency.fork import ProcessLocal

first: ProcessLocal[set[Callable[[], object]]] = ProcessLocal(set)
pending: ProcessLocal[set[Callable[[], object]]] = ProcessLocal(set)


@atexit.register
def _clean_up() -> None:
    for actions in first, pending:
        for action in actions.get().copy():
            action()
