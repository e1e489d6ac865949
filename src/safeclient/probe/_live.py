"""Judging a job while it runs: to warn before it is killed, keep its page current, and call memray.

Invariants:
- The watching process has one thread and loads no numpy. So each check runs in a forked child,
  which has the recording as it stood, and which is no part of the job.
- There is one child at most. It answers through a pipe, and the pipe's end is the child's end.
- Only the watching process prints warnings and writes the recording.
"""

import contextlib
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NoReturn

from safeclient._concurrency.wait import Deadline
from safeclient._local_files.atomic_file import publish_bytes
from safeclient.probe._collect import memray_attach
from safeclient.probe._collect.headroom import last_reading, may_meet_a_limit
from safeclient.probe._collect.process_tree import ProcessTree
from safeclient.probe._recording import Event, Recorder, Recording
from safeclient.probe._results import Report, make_report

_FIRST_CHECK = 30.0  # seconds; later ones come at twice the age
_MAX_INTERVAL = 300.0
_CPU_BUDGET = 0.01  # of a core, once the interval has reached its most
_INTERVAL_BEFORE_MEMRAY = 20.0
_MIN_WARNING_INTERVAL = 900.0
_CHECK_TIMEOUT = 900
_STOP_TIMEOUT = 10.0
_ATTACH_TIMEOUT = 30.0
_MIN_MEMORY_LEFT = 256 * 2**20  # a check takes about half of this, and must not be the last straw
_MAX_ATTACHMENTS = 2


class LiveChecks:
    def __init__(
        self, warn_within: float, page: Path | None, native: bool, say: Callable[[str], None]
    ) -> None:
        self._warn_within = warn_within
        # What is not a plain file, such as /dev/stdout, gets the last page only.
        self._page = page.resolve() if page and (page.is_file() or not page.exists()) else None
        self._native = native
        self._say = say
        self._started = self._next_warning = time.monotonic()
        self._due = self._started + (_INTERVAL_BEFORE_MEMRAY if native else _FIRST_CHECK)
        self._child: tuple[int, int] | None = None  # its pid, and our end of its pipe
        self._received = b""

    def poll(self, recorder: Recorder, tree: ProcessTree) -> None:
        """Take a check's answer, or start one that is due. Waits for nothing."""
        if self._child:
            for event in self._receive(*self._child):
                self._handle(event, recorder)
        elif time.monotonic() >= self._due and (self._warn_within or self._page or self._native):
            age = time.monotonic() - self._started
            soon = self._native and age < _MAX_INTERVAL
            self._due = time.monotonic() + min(
                _INTERVAL_BEFORE_MEMRAY if soon else age, _MAX_INTERVAL
            )
            if self._is_worth_checking(recorder.recording):
                with contextlib.suppress(OSError):  # the job may have used up the tasks
                    tree.outsiders = {self._start(recorder.recording)}

    def finish(self, recorder: Recorder) -> None:
        self._stop_child(recorder)
        recording = recorder.recording
        if self._native and not recording.attachments and not (recording.ending or {})["exited"]:
            # The job runs on. If nothing grows, its largest process is the one to look into.
            with contextlib.suppress(KeyboardInterrupt):
                self._say(f"attaching memray for {memray_attach.SECONDS} s; Ctrl-C skips that")
                pids = _growing_pids(make_report(recording)) or _largest_pid(recording)
                recorder.add(*map(memray_attach.attach, pids))

    def _is_worth_checking(self, recording: Recording) -> bool:
        if last_reading(recording, "memory_left") <= _MIN_MEMORY_LEFT:
            return False
        return bool(self._page or self._native) or may_meet_a_limit(recording, self._warn_within)

    def _stop_child(self, recorder: Recorder) -> None:
        """End a check that is under way. One that has called memray may still have its answer."""
        if not self._child:
            return
        pid, pipe = self._child
        events = self._receive(pid, pipe)
        grace = _ATTACH_TIMEOUT if self._native else 0
        for seconds, then in (grace, signal.SIGTERM), (_STOP_TIMEOUT, signal.SIGKILL):
            deadline = Deadline(seconds)
            while self._child and select.select([pipe], [], [], max(deadline.left(), 0))[0]:
                events += self._receive(pid, pipe)
            if self._child:
                os.kill(pid, then)
        if self._child:
            os.close(pipe)
            self._child = None
        recorder.add(*(event for event in events if "attachment" in event))

    def _start(self, recording: Recording) -> int:
        reader, writer = os.pipe()
        try:
            if not (pid := os.fork()):
                self._run_in_child(recording.snapshot(), writer)
        except OSError:
            os.close(reader)
            raise
        finally:
            os.close(writer)
        os.set_blocking(reader, False)
        self._child = pid, reader
        return pid

    def _receive(self, pid: int, pipe: int) -> list[Event]:
        with contextlib.suppress(BlockingIOError):
            while data := os.read(pipe, 2**16):
                self._received += data
            os.close(pipe)
            self._child = None
            with contextlib.suppress(ChildProcessError):  # it was collected with the job's orphans
                os.waitpid(pid, 0)
        *lines, rest = self._received.split(b"\n")
        self._received = rest if self._child else b""
        return list(map(json.loads, lines))

    def _handle(self, event: Event, recorder: Recorder) -> None:
        now = time.monotonic()
        if "attachment" in event:
            recorder.add(event)
            self._native = False
        elif "warning" in event and now >= self._next_warning:
            self._next_warning = now + _MIN_WARNING_INTERVAL
            with contextlib.suppress(OSError):  # the terminal has gone, but the job has not
                self._say(event["warning"])
        elif "cpu" in event and now - self._started > _MAX_INTERVAL:
            self._due = max(self._due, now + min(event["cpu"] / _CPU_BUDGET, _MIN_WARNING_INTERVAL))

    def _run_in_child(self, recording: Recording, pipe: int) -> NoReturn:
        try:
            os.setpgid(0, 0)  # Ctrl-C is for the job. A new session would undo the nice value.
            os.nice(10)
            signal.signal(signal.SIGTERM, lambda *_: sys.exit())
            signal.pthread_sigmask(signal.SIG_SETMASK, ())
            signal.alarm(_CHECK_TIMEOUT)
            os.environ["OPENBLAS_NUM_THREADS"] = "1"
            with open(pipe, "w", buffering=1, closefd=False) as out:
                try:
                    for event in self._check(recording):
                        print(json.dumps(event), file=out)
                except Exception as error:
                    why = f"warning: the job could not be judged while it runs: {error!r}"
                    print(json.dumps({"warning": why}), file=out)
        finally:
            os._exit(0)

    def _check(self, recording: Recording) -> Iterator[Event]:
        from safeclient.probe._analyze.wording import forecast, headline, joint_forecast

        report = make_report(recording)
        if report.seconds_left is not None and report.seconds_left < self._warn_within:
            first, *others = report.findings
            text = f"{headline(first)}. {forecast(first, bool(others))}"
            if others:
                text += f" There are {len(report.findings)} findings. {joint_forecast(report)}"
            yield {"warning": f"warning: {text.rstrip()}"}
        if self._page:
            _replace_page(report, recording, self._page)
        yield {"cpu": time.process_time()}
        if self._native:
            yield from map(memray_attach.attach, _growing_pids(report))


def _growing_pids(report: Report) -> list[int]:
    heaps = (f.pid for f in report.findings if f.cause in ("heap", "fragmentation"))
    return list(dict.fromkeys(heaps))[:_MAX_ATTACHMENTS]


def _largest_pid(recording: Recording) -> list[int]:
    last = recording.samples[-1]
    anonymous = last.values[:: len(last.values) // len(last.ids)] if last.ids else []
    return [recording.processes[id].pid for _, id in sorted(zip(anonymous, last.ids, strict=True))][
        -1:
    ]


def _replace_page(report: Report, recording: Recording, path: Path) -> None:
    from safeclient.probe._render.html import render_page

    page = render_page(report, [recording]).encode()
    with contextlib.suppress(OSError):  # the last page will say why it cannot be written
        publish_bytes(path, page, _STOP_TIMEOUT)
