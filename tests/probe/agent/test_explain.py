"""What `--explain` finds in a process. The rounds are run by hand, in a fresh interpreter."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.probe.running import AGENT

ROUNDS = """
import collections, functools, gc, sys, threading, time, weakref
sys.path.insert(0, {agent!r})
from _safeclient_agent import explainer
{job}
def wait(until, is_cut_short):
    for _ in range(5):
        step()
explainer._wait = wait
agent = explainer.Explainer("insight.json", forked=False)
for _ in range(3):
    agent.run_round(bool)
{afterwards}
"""


def explain(folder, job, afterwards=""):
    """Thirty steps, in three rounds. Returns the insight, and the text of a `file:line`."""
    script = folder / "job.py"
    script.write_text(
        ROUNDS.format(agent=str(AGENT), job=textwrap.dedent(job), afterwards=afterwards)
    )
    subprocess.run([sys.executable, script], cwd=folder, check=True, timeout=120)
    lines = script.read_text().splitlines()
    insight = json.loads((folder / "insight.json").read_text())
    return insight, lambda source: lines[int(source.rpartition(":")[2]) - 1].strip()


HOLDERS = {
    "kept": "kept = []\ndef step():\n    kept.append([bytearray(10**6)])  # made",
    "history[...]": """
        history = collections.defaultdict(list)
        def step():
            history["hunter2"].append(bytearray(10**6))  # made
    """,
    "Dataset.cache": """
        class Dataset:
            def __init__(self):
                self.cache = {}
        dataset = Dataset()
        def step():
            dataset.cache[len(dataset.cache)] = b"x" * (10**6 + len(dataset.cache))  # made
    """,
    "Registry.everything": """
        class Registry:
            everything = set()
            def __init__(self):
                self.data = bytearray(10**6)  # made
                self.everything.add(self)
        step = Registry
    """,
    "Meter.values": """
        class Meter:
            __slots__ = ("values",)
        meter = Meter()
        meter.values = collections.deque()
        def step():
            meter.values.append(bytearray(10**6))  # made
    """,
    "log": 'log = b""\ndef step():\n    global log\n    log += bytes(10**6)  # made',
    **{
        f"the cache of Model.of_size_{size}": f"""
            class Model:
                def __init__(self):
                    self.weights = bytearray(10**6)  # made
                @functools.lru_cache({size})
                def of_size_{size}(self):
                    return 1
            def step():
                Model().of_size_{size}()
        """
        for size in (None, 1000)
    },
}


@pytest.mark.parametrize("name", HOLDERS)
def test_what_holds_the_memory_is_named_with_its_size(tmp_path, name):
    insight, text = explain(tmp_path, HOLDERS[name])
    first, *others = insight["holders"]
    assert (first["name"], first["size"]) == (name, pytest.approx(20 * 10**6, rel=0.05))
    assert all(other["size"] < 10**6 for other in others)
    assert text(first["source"]).endswith("# made")


@pytest.mark.long
def test_pyplots_figures_are_found_from_inside_matplotlib(tmp_path):
    job = """
        import matplotlib.pyplot as plt
        plt.switch_backend("agg")
        plt.rcParams["figure.max_open_warning"] = 0
        def step():
            plt.figure()  # made
    """
    insight, text = explain(tmp_path, job)
    figures = insight["holders"][0]
    assert (figures["name"], text(figures["source"])) == ("Gcf.figs", "plt.figure()  # made")
    assert "matplotlib" in figures["inside"]


def test_the_top_line_is_the_one_whose_memory_stays(tmp_path):
    job = """
        chain = batch = None
        def step():
            global chain, batch
            batch = bytearray(10**7)
            chain = (chain, bytearray(10**5))  # made
    """
    insight, text = explain(tmp_path, job)
    source, size = insight["lines"][0]
    assert (text(source)[-6:], size) == ("# made", pytest.approx(15 * 10**5, rel=0.05))


@pytest.mark.parametrize("items", [500, 1000, 1020])
def test_a_list_that_only_grows_is_no_shuffle_buffer(tmp_path, items):
    job = f"""
        import random
        random.seed(0)
        kept, buffer = ([bytearray(10**4) for _ in range({items})] for _ in range(2))
        def step():
            kept.append(bytearray(10**4))
            for place in random.sample(range({items}), 100):
                buffer[place] = bytearray(10**4)
    """
    containers = explain(tmp_path, job)[0]["containers"]
    turns_over = {each["name"]: each["turns_over"] for each in containers}
    assert (turns_over["kept"], turns_over["buffer"]) == (False, True)


@pytest.mark.parametrize("reads", [False, True])
def test_pages_that_a_worker_copies_before_the_agents_first_turn_are_counted(tmp_path, reads):
    afterwards = f"""
import os
if pid := os.fork():
    sys.exit(os.waitpid(pid, 0)[1])
agent = explainer.Explainer("insight.json", forked=True)
if {reads}:
    sum(map(len, captions))
agent.is_due()
agent.run_round(bool)
"""
    job = "captions = [f'{n:08}' * 250 for n in range(40_000)]\nstep = bool"
    copied = explain(tmp_path, job, afterwards)[0]["copied"] / 2**20
    assert copied > 70 if reads else copied < 20


def test_a_round_keeps_nothing_of_the_job_alive_and_leaves_no_tracing(tmp_path):
    job = """
        gc.disable()
        class Batch:
            def __init__(self):
                self.data = bytearray(10**6)
        batches = []
        def step():
            batches.append(Batch())
    """
    afterwards = """
import tracemalloc
batch = weakref.ref(batches[-10])
del batches
assert batch() is None and not tracemalloc.get_object_traceback(bytes(len(sys.modules)))
"""
    assert "batches" in [h["name"] for h in explain(tmp_path, job, afterwards)[0]["holders"]]


def test_windows_open_and_close_beside_threads_that_allocate_without_the_gil():
    code = """
import bz2, numpy, threading, time
from _safeclient_agent.tracing import Window
data = bz2.compress(bytes(1000), 1)
def work():
    while True:
        bz2.decompress(data)
        numpy.fromstring("1 " * 20_000, sep=" ")
for _ in range(2):
    threading.Thread(target=work, daemon=True).start()
for _ in range(200):
    window = Window()
    window.open()
    time.sleep(0.001)
    window.follow_only_frees()
    window.close()
"""
    subprocess.run([sys.executable, "-c", code], cwd=AGENT, check=True, timeout=120)


def test_a_cycle_keeps_its_line_through_a_round_in_which_it_gains_nothing(tmp_path):
    job = """
        import itertools
        batches = itertools.cycle(bytearray(10**6) for _ in range(99))  # made
        def step():
            next(batches)
    """
    insight, text = explain(tmp_path, job, "step = bool\nagent.run_round(bool)")
    assert [text(cycle["source"]).endswith("# made") for cycle in insight["cycles"]] == [True]
