"""Runs the contract suite in a process of its own, with `plugin.py` in place of conftest.py."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from testbed.servers import ending_with_us

_REPOSITORY = Path(__file__).parents[2]
_TIME_TO_STOP = 10


def run(kind, root):
    """How many tests have passed, and a line for each of the others."""
    with tempfile.TemporaryDirectory() as folder:
        outcomes = Path(folder, "outcomes")
        outcomes.touch()
        command = [sys.executable, "-m", "pytest", "tests/backends/test_contract.py"]
        command += ["--noconftest", "-p", "tests.store_check.plugin", "-p", "no:cacheprovider"]
        command += ["-p", "pytest_timeout", "--timeout=900", "--tb=no", "-m", "not long"]
        command += [f"--store={root}", f"--store-kind={kind}", f"--outcomes={outcomes}"]
        status, output = _wait_for([*command, f"--basetemp={folder}/files"], Path(folder, "log"))
        results = [json.loads(line) for line in outcomes.read_text().splitlines()]
    failures = [f"{name}: {why}" for name, why in results if why]
    if status != bool(failures):
        last_line = output.strip().rpartition("\n")[2]
        failures.append(f"pytest ended with status {status}: {last_line}")
    return sum(not why for _, why in results), failures


def _wait_for(command, log):
    with log.open("wb") as output:
        process = subprocess.Popen(
            ending_with_us(command),
            cwd=_REPOSITORY,
            env=os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        return process.wait(), log.read_text(errors="replace")
    finally:
        process.send_signal(signal.SIGINT)  # so that a writer takes back its own upload
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_TIME_TO_STOP)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
