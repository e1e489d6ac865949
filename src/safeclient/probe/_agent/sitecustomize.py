"""Starts the agent of `safeclient probe --explain`, which puts this folder first on PYTHONPATH."""

import contextlib
import importlib
import os
import sys

_here = os.path.dirname(__file__)
with contextlib.suppress(Exception):  # whatever Python this is, the job has to run
    importlib.import_module("_safeclient_agent").start(os.environ["SAFECLIENT_EXPLAIN_FOLDER"])

# Step aside for the sitecustomize that this one hides, if there is one.
sys.path[:] = [entry for entry in sys.path if entry != _here]
_this = sys.modules.pop("sitecustomize")
try:
    importlib.import_module("sitecustomize")
except ModuleNotFoundError as error:
    if error.name != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
