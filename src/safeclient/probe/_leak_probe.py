"""The probe inside a training loop or a test.

One lock guards the sampler, which `step` and the background thread share; nothing is locked
under it. Only the process that entered the probe samples: in a forked child it does nothing.
"""

import contextlib
import os
import sys
import threading
import time

from safeclient._errors import ProbeError
from safeclient._job import launch
from safeclient.probe._agent import _safeclient_agent
from safeclient.probe._agent._safeclient_agent.counters import Counters, cuda_memory
from safeclient.probe._collect.agents import Agents, Reading, exported
from safeclient.probe._collect.process_tree import ProcessTree
from safeclient.probe._collect.sampler import Sampler, check_access, open_recorder
from safeclient.probe._recording import Recorder
from safeclient.probe._results import Report, make_report

# A short loop in a test has no time to wait for the clock, so early steps are sampled anyway.
_EARLY_STEPS = 64
_SAMPLES_PER_DOUBLING = 32
_BYTES_PER_SAMPLE = 500  # besides its values


class LeakProbe:
    """Watches this process and its descendants, such as DataLoader workers.

    Call `step()` once an iteration and growth is given for each step, from 30 steps on. Without
    it, a thread samples by the clock and growth is given for each second, from 15 s on.
    `record` names a file that is written as the probe goes, for `safeclient report`.

    It reads this process's allocators, and starts an agent that does the same in each Python
    process that is started inside the block. `agent=False` does neither.
    """

    def __init__(self, record: str | os.PathLike[str] | None = None, *, agent: bool = True) -> None:
        self._agent = agent
        self._counters: Counters | None = None
        self._cleanup = contextlib.ExitStack()
        self._path = None if record is None else os.path.expanduser(record)
        self._recorder: Recorder | None = None
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._stop_timer = threading.Event()
        self._running = False
        self._steps = 0
        self._step_due = 0.0

    def __enter__(self) -> "LeakProbe":
        if self._recorder:
            raise ProbeError("a LeakProbe watches one block: make a new one")
        self._pid = os.getpid()
        check_access(self._pid)
        self._recorder = open_recorder(
            sys.argv, self._path, "on" if self._agent else "off", in_process=True
        )
        group = launch.process_group()
        tree = ProcessTree(self._pid, rank=group.rank if group else None)
        agents = None
        if self._agent:
            self._counters = Counters()
            agents = self._cleanup.enter_context(contextlib.closing(Agents()))
            self._cleanup.enter_context(exported(agents))
            _safeclient_agent.start_in_forks(agents.folder)
        self._sampler = Sampler(tree, self._recorder, agents=agents)
        self._running = True
        self._thread = threading.Thread(target=self._sample_on_timer, name="LeakProbe", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._recorder and os.getpid() == self._pid:
            self._stop_timer.set()
            with self._lock:
                self._running = False
                self._recorder.add({"end": {"exited": False}})
                self._recorder.close()
                self._cleanup.close()
            self._thread.join()

    def step(self) -> None:
        """Mark the end of one iteration. Most calls only count; some take a sample."""
        if os.getpid() != self._pid:
            return
        with self._lock:
            if not self._running:
                raise ProbeError("call step() inside `with LeakProbe() as probe:`")
            self._steps += 1
            if self._steps == 1:
                self._stop_timer.set()
                self._sampler.make_next_full()  # the timer's samples have no step, and are left out
            if self._steps >= self._step_due or time.monotonic() >= self._sampler.due:
                self._sampler.sample(self._steps, self._read_own)
                early = self._steps < _EARLY_STEPS
                self._step_due = self._steps * (1 if early else 1 + 1 / _SAMPLES_PER_DOUBLING)

    def report(self, gather: bool = False) -> Report:
        """Judge what has been seen so far, inside the block or after it.

        With `gather`, every rank of the default `torch.distributed` group must call this. Rank 0
        gets one report on all ranks, and the others get their own.
        """
        if not self._recorder or os.getpid() != self._pid:
            raise ProbeError(
                "nothing was watched in this process: use `with LeakProbe() as probe:`"
            )
        with self._lock:
            recording = self._recorder.recording.snapshot()
        report = make_report(recording)
        if not gather or not (group := launch.process_group()):
            return report
        ranks = [(report, recording)] * group.size if group.rank == 0 else None
        sys.modules["torch.distributed"].gather_object((report, recording), ranks, dst=0)
        if not ranks:
            return report
        reports, recordings = zip(*ranks, strict=True)
        return make_report(*recordings, analyses=reports)

    def assert_stable(self, gather: bool = False) -> None:
        """Raise `AssertionError` with the summary unless the verdict is `stable`."""
        __tracebackhide__ = True
        report = self.report(gather)
        if report.verdict != "stable":
            raise AssertionError(f"the verdict is {report.verdict}\n{report}")

    def _sample_on_timer(self) -> None:
        while not self._stop_timer.wait(self._sampler.due - time.monotonic()):
            with self._lock:
                if not self._stop_timer.is_set():
                    self._sampler.sample(own=self._read_own)

    def _read_own(self) -> Reading:
        if not self._counters or not self._recorder:
            return dict(cuda_memory())
        try:
            reading = self._counters.read()
        except (OSError, ValueError):  # no descriptor is left, or the kernel lacks the counters
            return {}
        # The recording grows in the heap that it measures.
        if samples := self._recorder.recording.samples:
            own_bytes = sum(sys.getsizeof(s.values) + _BYTES_PER_SAMPLE for s in samples)
            reading["malloc_used"] = int(reading["malloc_used"]) - own_bytes
        return reading
