"""The probe's side of the agents: putting them into a job, and collecting what they find."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from safeclient.probe._agent._safeclient_agent import EXPLAIN_FLAG, PROBE_LINK
from safeclient.probe._collect.source_lines import source_texts
from safeclient.probe._recording import AgentMode, Event

_FOLDER_VARIABLE = "SAFECLIENT_AGENT_FOLDER"
_CODE_FOLDER = str(Path(__file__).parents[1] / "_agent")

Reading = dict[str, int | str]


class Agents:
    """The folder in which they leave their findings. They stop once it is closed."""

    def __init__(self, explain: bool = False) -> None:
        self.mode: AgentMode = "explain" if explain else "on"
        self.folder = tempfile.mkdtemp(prefix="safeclient-agents-")
        with contextlib.suppress(OSError):  # then no agent reports, and the report says so
            Path(self.folder, PROBE_LINK).symlink_to(f"/proc/{os.getpid()}")
        if explain:
            Path(self.folder, EXPLAIN_FLAG).touch()

    def close(self) -> None:
        # Renamed first, so that nothing new appears in it.
        with contextlib.suppress(OSError):
            shutil.rmtree(Path(self.folder).rename(self.folder + ".closed"), ignore_errors=True)

    def variables(self) -> dict[str, str]:
        """What starts an agent in each new Python."""
        path = os.pathsep.join(filter(None, (_CODE_FOLDER, os.environ.get("PYTHONPATH"))))
        return {"PYTHONPATH": path, _FOLDER_VARIABLE: self.folder}

    def take_readings(self) -> dict[int, Reading]:
        """By pid."""
        readings: dict[int, Reading] = {}
        for name in filter(str.isdigit, self._names()):
            with contextlib.suppress(OSError):
                text = os.readlink(path := f"{self.folder}/{name}")
                os.unlink(path)
                pairs = (word.split("=") for word in text.split())
                readings[int(name)] = {k: v if k == "allocator" else int(v) for k, v in pairs}
        return readings

    def take_insights(self) -> list[Event]:
        events = []
        for name in self._names() if self.mode == "explain" else ():
            if name.endswith(".json"):
                with contextlib.suppress(OSError, ValueError):
                    taken = Path(self.folder, name).rename(Path(self.folder, "taken"))
                    insight = json.loads(taken.read_text())
                    sources = [source for source, _ in insight["lines"]]
                    sources += [holder["source"] for holder in insight["holders"]]
                    sources += [cycle["source"] for cycle in insight["cycles"]]
                    sources += [insight["boto_source"], insight["graph_source"]]
                    events.append({"insight": insight | {"texts": source_texts(sources)}})
        return events

    def _names(self) -> list[str]:
        try:
            return os.listdir(self.folder)
        except OSError:  # something has cleaned up the temporary folder
            return []


@contextlib.contextmanager
def exported(agents: Agents) -> Iterator[None]:
    """Have this process's new Pythons start an agent, unless they do so for another probe."""
    if _FOLDER_VARIABLE in os.environ:
        yield
        return
    os.environ.update(agents.variables())
    try:
        yield
    finally:
        os.environ.pop(_FOLDER_VARIABLE, None)
        entries = os.environ.pop("PYTHONPATH", "").split(os.pathsep)
        if path := os.pathsep.join(entry for entry in entries if entry != _CODE_FOLDER):
            os.environ["PYTHONPATH"] = path
