"""One life of the job, from its start to its end or its death: a torchrun and a probe a node."""

import contextlib
import os
import subprocess
import time

import psutil

from soak import _runs
from soak.whole_job import journal, plan
from testbed.environment import reserve_port

PATIENCE = 240


class JobFailed(Exception):
    pass


class Life:
    def __init__(self, folder, module, options_by_node):
        self.nodes = range(len(options_by_node))
        self.folders = [folder / f"node{node}" for node in self.nodes]
        self.suspensions, self._probes = [], []
        # With fixed node ranks a node keeps its half of the data, and so its cache stays of use.
        launch = [f"--nnodes={len(self.nodes)}", "--nproc-per-node=1", "--master-addr=127.0.0.1"]
        launch.append(f"--master-port={reserve_port()}")
        # torch keeps its last 2,000 collectives, which in a short life would look like a leak.
        environment = os.environ | {"TORCH_FR_BUFFER_SIZE": "100"}
        for node, (own, options) in enumerate(zip(self.folders, options_by_node, strict=True)):
            job = ["-m", module, f"--journal={own}", *options]
            command = _runs.torchrun_under_probe(own, *launch, f"--node-rank={node}", *job)
            with open(own / "output.txt", "w") as output:
                probe = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
            self._probes.append(probe)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill(self.nodes)

    def wait_for(self, kind, is_wanted=lambda step: True):
        """The step of rank 0's next such event."""
        known, deadline = len(journal.events(self.folders[0], kind)), time.monotonic() + PATIENCE
        while time.monotonic() < deadline:
            for event in journal.events(self.folders[0], kind)[known:]:
                if is_wanted(event["step"]):
                    return event["step"]
            if any(probe.poll() is not None for probe in self._probes):
                raise JobFailed(f"the job ended by itself\n{self.last_words()}")
            time.sleep(0.1)
        raise JobFailed(f"no {kind!r} within {PATIENCE} s\n{self.last_words()}")

    def wait_for_the_end(self, seconds=PATIENCE):
        """Each node's exit status."""
        try:
            for probe in self._probes:
                probe.wait(seconds)
        except subprocess.TimeoutExpired:
            raise JobFailed(f"no end within {seconds:.0f} s\n{self.last_words()}") from None
        return [_runs.verdict(folder)["job_status"] for folder in self.folders]

    def last_words(self):
        return "\n".join((folder / "output.txt").read_text()[-4000:] for folder in self.folders)

    def kill(self, nodes):
        self._signal(psutil.Process.kill, [p for node in nodes for p in self._processes(node)[1:]])
        for node in nodes:
            _runs.kill_job(self._probes[node])

    def kill_worker(self, node):
        agents = psutil.Process(self._probes[node].pid).children()
        ranks = [rank for agent in agents for rank in agent.children()]
        self._signal(psutil.Process.kill, [worker for rank in ranks for worker in rank.children()])

    def suspend(self, nodes):
        """With their probes, as a scheduler does, and for longer than any transfer may take."""
        processes, started = [p for node in nodes for p in self._processes(node)], time.time()
        try:
            self._signal(psutil.Process.suspend, processes)
            time.sleep(plan.SUSPEND_SECONDS)
        finally:
            self._signal(psutil.Process.resume, processes)
        self.suspensions.append((started, time.time()))

    def _processes(self, node):
        """The probe first."""
        if self._probes[node].poll() is not None:  # once it is reaped, its pid may be another's
            return []
        probe = psutil.Process(self._probes[node].pid)
        return [probe, *probe.children(recursive=True)]

    @staticmethod
    def _signal(send, processes):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                send(process)
