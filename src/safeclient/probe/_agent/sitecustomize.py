"""Starts the probe's agent. The probe puts this folder first on the job's PYTHONPATH."""

import os
import sys

_here = os.path.dirname(__file__)
try:
    _before = set(sys.modules)
    __import__("_safeclient_agent").start(os.environ["SAFECLIENT_AGENT_FOLDER"])
    # What the agent imported must not hide a module of that name beside the job's script.
    for _name in set(sys.modules) - _before - set(sys.builtin_module_names):
        _path = os.path.join(os.path.dirname(sys.argv[0]), _name.partition(".")[0])
        if os.path.exists(_path + ".py") or os.path.exists(_path + "/__init__.py"):
            del sys.modules[_name]
except Exception:  # whatever Python this is, the job has to run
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
