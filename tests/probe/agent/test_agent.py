"""A job cannot tell that the agent is in it."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from safeclient.probe._recording import read_recording
from safeclient.probe._results import make_report
from tests.probe.running import Probe, python, safeclient, wait_until

OS_THREADS = "len(os.listdir('/proc/self/task'))"


def output(code, *flags):
    result = safeclient("probe", *flags, *python(code))
    assert "Traceback" not in result.stderr
    assert result.returncode == 4, result.stderr
    return result.stdout


def test_threads_signals_descriptors_and_tracing_look_as_they_do_without_it():
    code = """
import os, signal, sys, threading, time, tracemalloc
agents = getattr(sys.modules.get("_safeclient_agent"), "_agents", {}).values()
for agent in agents:  # which has a file open for a moment in each of its turns
    agent.working.acquire()
descriptors = os.listdir("/proc/self/fd")
for agent in agents:
    agent.working.release()
print(signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1]))
os.kill(os.getpid(), signal.SIGUSR1)  # which would end the process if another thread took it
print(signal.sigtimedwait([signal.SIGUSR1], 60).si_signo)
print([str(signal.getsignal(number)) for number in range(1, 32)], descriptors)
print(threading.active_count(), type(sys.gettrace()), sys.getprofile(), tracemalloc.is_tracing())
"""
    assert output(code) == output(code, "--no-agent")


def test_no_agent_leaves_the_job_as_it_is_and_says_what_it_could_not_see():
    result = safeclient("probe", "--no-agent", *python(f"import os; print({OS_THREADS})"))
    assert (result.stdout, output(f"import os; print({OS_THREADS})")) == ("1\n", "2\n")
    assert "could not tell kept memory" in " ".join(result.stderr.split())


def test_python_warns_of_a_fork_only_for_the_jobs_own_threads():
    code = """
import os, threading, warnings
for threads in (0, 1):
    for _ in range(threads):
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        os.fork() or os._exit(0)
    print(len(caught))
"""
    assert output(code).split() == ["0", "1" if sys.version_info >= (3, 12) else "0"]


def test_the_jobs_finalizers_run_in_its_own_thread():
    code = """
import gc, threading, time
threads = set()
class Cycle:
    def __del__(self):
        threads.add(threading.get_ident())
gc.set_threshold(50)
for _ in range(12):
    gc.collect(0)
    while gc.get_count()[0] < 47:
        cycle = Cycle()
        cycle.me = cycle
    time.sleep(0.25)
print(threads == {threading.get_ident()})
"""
    assert output(code) == "True\n"


def test_a_fork_after_threads_were_replaced_as_gevent_does_gets_a_real_one():
    code = f"""
import _thread, os
_thread.start_new_thread = None
if not os.fork():
    print({OS_THREADS}, flush=True)
    os._exit(0)
os.wait()
"""
    assert output(code) == "2\n"


def test_a_module_beside_the_script_is_not_hidden_by_the_agents_imports(tmp_path):
    (tmp_path / "resource.py").write_text("mine = 5")
    (tmp_path / "job.py").write_text("import resource; print(resource.mine)")
    assert safeclient("probe", "--explain", sys.executable, tmp_path / "job.py").stdout == "5\n"


def test_a_preexec_function_is_the_only_thread():
    code = f"""
import os, subprocess
subprocess.run("true", preexec_fn=lambda: os.write(1, b"%d" % {OS_THREADS}))
"""
    assert output(code) == "1"


def test_a_child_that_a_thread_forked_ends_with_that_thread():
    code = """
import _thread, os, time
children = []
_thread.start_new_thread(lambda: children.append(os.fork()), ())
for _ in range(600):
    time.sleep(0.05)
    if children and os.waitpid(children[0], os.WNOHANG)[0]:
        print("ended")
        break
else:
    os.kill(children[0], 9)
"""
    assert output(code) == "ended\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_report_however_they_were_started_until_the_probe_is_gone(tmp_path, method):
    code = f"""
import multiprocessing, sys, time
multiprocessing.get_context("{method}").Process(target=time.sleep, args=[170], daemon=True).start()
sys.stdin.read()
"""

    def reporting():
        known = '"time"' in probe.recorded()
        processes = read_recording(probe.recording).processes.values() if known else ()
        return {p.role: p.pid for p in processes if p.allocator and p.role != "other"}

    options = {"stdin": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with Probe(tmp_path, *python(code), **options) as probe:
        wait_until(lambda: reporting().keys() == {"main", "worker"})
        probe.process.kill()
        probe.process.wait()
        job = [psutil.Process(pid) for pid in reporting().values()]
        wait_until(lambda: [process.num_threads() for process in job] == [1, 1], seconds=30)


def test_the_job_keeps_its_own_sitecustomize_and_path(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("mine = 5")
    code = "import sitecustomize, sys; print(sitecustomize.mine, sys.path[1])"
    result = safeclient("probe", *python(code), env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (result.returncode, result.stdout) == (4, f"5 {tmp_path}\n")


@pytest.mark.long
def test_a_python_that_ignores_pythonpath_is_reported(tmp_path):
    def notes():
        return " ".join(make_report(read_recording(probe.recording)).notes)

    words = "--explain", sys.executable, "-I", "-c", "input()"
    with Probe(tmp_path, *words, stdin=subprocess.PIPE) as probe:
        wait_until(lambda: probe.recorded().count('"time"') > 30)
        probe.process.communicate(b"\n")
    assert "No agent reported from the main process" in notes()
    assert "`--explain` saw nothing" in " ".join(json.loads(probe.json.read_text())["notes"])


def test_a_childs_agent_lasts_even_if_its_thread_runs_before_its_starter_goes_on():
    code = f"""
import os, threading, time, _safeclient_agent as agent
start, began = agent.start_new_thread, threading.Event()
def start_and_wait(run, arguments):
    sleep = agent.collector.sleep
    agent.collector.sleep = lambda seconds: (began.set(), sleep(seconds))
    start(run, arguments)
    began.wait(10)
agent.start_new_thread = start_and_wait
if not os.fork():
    print(began.is_set(), {OS_THREADS}, flush=True)
    os._exit(0)
os.wait()
"""
    assert output(code) == "True 2\n"
