"""What a `Loader` needs of accelerate's state, once the program has made an `Accelerator`."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

from safeclient._errors import InvalidArgumentError
from safeclient.torch._data.routes import inside


def size_of(dimension: str) -> int:
    """The size of "tp", "cp" or "sp" in accelerate's `parallelism_config`, or else 1."""
    module = _module()
    config = module and getattr(module.AcceleratorState(), "parallelism_config", None)
    return getattr(config, f"{dimension}_size", None) or 1


def sharing_a_batch() -> int:
    """How many neighbouring processes are one data-parallel rank."""
    return size_of("tp") * size_of("cp")


def refuse_second_split(loader: object) -> None:
    module = _module()
    prepared = module and module.GradientState().active_dataloader
    if any(each is loader for each in inside(getattr(prepared, "dataset", None))):
        raise InvalidArgumentError(
            "This Loader is inside a dataset that accelerate has prepared, which would split this "
            "rank's share again and lose samples. Iterate over that dataset without a DataLoader."
        )


@contextlib.contextmanager
def checking_shapes(ranks: int) -> Iterator[None]:
    """`gather` hangs or aborts on tensors of different sizes. In its debug mode it raises.

    That mode adds a collective, so all ranks must enter and leave it at the same point of their
    program. A thread that reads ahead would not, nor a Loader that only some of them read.
    """
    module = _module()
    state = module and module.PartialState()
    is_for_all = state and state.num_processes == ranks * sharing_a_batch()
    if not is_for_all or state.debug or threading.current_thread() is not threading.main_thread():
        yield
        return
    state.debug = True
    try:
        yield
    finally:
        state.debug = False


def _module() -> Any:
    module = sys.modules.get("accelerate.state")
    return module if module and module.is_initialized() else None
