"""A process that has imported the frameworks once, and forks for each job."""

import functools
import importlib
import os

from testbed.environment import reserve_port
from tests.streaming.support import in_child

DEADLINE = 170


def call(name, endpoint, *arguments, **named):
    module, function = name.split(".")
    function = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(reserve_port())
    )
    return in_child(functools.partial(function, *arguments, **named), seconds=DEADLINE)
