"""Starts the probe's agent. The probe puts this folder first on the job's PYTHONPATH."""

import os
import sys

_here = os.path.dirname(__file__)
try:  # noqa: SIM105 (whatever Python this is, the job has to run, and to start quickly)
    __import__("_safeclient_agent").start(os.environ["SAFECLIENT_AGENT_FOLDER"])
except Exception:
    pass

# Step aside for the sitecustomize that this one hides, if there is one.
sys.path[:] = [entry for entry in sys.path if entry != _here]
_this = sys.modules.pop("sitecustomize")
try:
    __import__("sitecustomize")
except ImportError as error:
    if getattr(error, "name", "sitecustomize") != "sitecustomize":
        raise
finally:
    sys.modules.setdefault("sitecustomize", _this)
