"""The probe's side of `--explain`: putting the agent into a job, and collecting what it finds."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from safeclient.probe._recording import Event

_AGENT_FOLDER = Path(__file__).parents[1] / "_agent"


class AgentSpool:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        path = os.pathsep.join(filter(None, (str(_AGENT_FOLDER), base.get("PYTHONPATH"))))
        return {**base, "PYTHONPATH": path, "SAFECLIENT_EXPLAIN_FOLDER": str(self._folder)}

    def collect(self) -> list[Event]:
        events = []
        for path in self._folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError):
                taken = path.rename(path.with_suffix(".taken"))
                insight = json.loads(taken.read_text())
                taken.unlink()
                if "error" not in insight:
                    events.append({"insight": insight})
        return events
