"""The training jobs of test_frameworks.py."""

import importlib
import os


def call(name, variables, arguments, named):
    """Calls `module.function` of this package, which the test's own process never imports."""
    os.environ.update(variables)
    module, function = name.split(".")
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)(*arguments, **named)
