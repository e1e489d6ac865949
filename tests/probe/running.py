"""Running the real command."""

import json
import subprocess
import sys
import time
from pathlib import Path

from safeclient.probe._recording import read_recording

ROOT = Path(__file__).parents[2]
AGENT = ROOT / "src/safeclient/probe/_agent"
SAFECLIENT = (sys.executable, "-m", "safeclient")


def safeclient(*words, **options):
    command = [*SAFECLIENT, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def python(code):
    return "--", sys.executable, "-c", code


def wait_until(condition, seconds=140, pause=0.05, otherwise=lambda: "timed out"):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, otherwise()
        time.sleep(pause)


class Probe:
    """A probe in the background, with its outputs in a folder."""

    def __init__(self, folder, *words, **options):
        folder.mkdir(exist_ok=True)
        self.json, self.recording, self.log = (folder / name for name in ("json", "rec", "log"))
        command = [*SAFECLIENT, "probe", "--json", self.json, "--record", self.recording, *words]
        with open(self.log, "w") as log:
            options = {"stdout": log, "stderr": log, "cwd": ROOT} | options
            self.process = subprocess.Popen(list(map(str, command)), **options)

    def recorded(self):
        return self.recording.read_text() if self.recording.exists() else ""

    def finish(self):
        status = self.process.wait(150)
        assert self.json.exists(), self.log.read_text()
        if self.recording.is_file():  # the reader has to take all that the probe really writes
            assert not read_recording(self.recording).damaged_lines
        return status, json.loads(self.json.read_text())

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        with self.process:
            self.process.wait(60)
