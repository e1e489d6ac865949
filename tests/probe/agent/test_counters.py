"""The agent's readings of real allocators. Each test has a fresh interpreter."""

import ctypes.util
import json
import os
import subprocess

import pytest

from tests.probe.running import AGENT, python

MIB = 2**20
CHANGES = """
import ctypes, json, mmap, sys
from _safeclient_agent import allocators, counters
if sys.argv[1] == "old glibc":
    counters.malloc_bytes = allocators._glibc_before_2_33
reader = counters.Counters()
last = reader.read()

def show():
    global last
    before, last = last, reader.read()
    print(json.dumps({k: v if k == "allocator" else v - before[k] for k, v in last.items()}))

blocks = [b"x" * 2**15 + bytes([n % 256]) for n in range(2048)]
show()
del blocks[::2]
show()
region = mmap.mmap(-1, 2**26, mmap.MAP_PRIVATE)
region[::4096] = bytes(2**14)
show()
texts = [f"{n:0200}" for n in range(2**18)]
show()
"""


def run(code, *arguments, **variables):
    words, environment = [*python(code)[1:], *arguments], os.environ | variables
    return subprocess.check_output(words, cwd=AGENT, env=environment, text=True, timeout=120)


@pytest.mark.parametrize("malloc", ["glibc", "old glibc", "jemalloc", "tcmalloc_minimal"])
def test_each_kind_of_memory_is_in_its_own_band(malloc):
    preload = "" if "glibc" in malloc else ctypes.util.find_library(malloc)
    if preload is None:
        pytest.skip(f"needs lib{malloc}")
    output = run(CHANGES, malloc, LD_PRELOAD=preload, MALLOC_CONF="dirty_decay_ms:-1")
    kept, freed, mapped, small = map(json.loads, output.splitlines())
    assert kept["allocator"] in malloc
    # The others round this size up by a quarter.
    assert 64 * MIB <= kept["malloc_used"] <= (66 if "glibc" in malloc else 84) * MIB
    assert freed["malloc_used"] == pytest.approx(-kept["malloc_used"] / 2, rel=0.1)
    assert freed["malloc_free"] == pytest.approx(kept["malloc_used"] / 2, rel=0.1)
    assert mapped["other"] == pytest.approx(64 * MIB, rel=0.05)
    assert abs(mapped["malloc_used"]) < MIB
    assert small["python_used"] == pytest.approx(64 * MIB, rel=0.05)
    assert abs(small["other"]) < 8 * MIB


def test_a_reading_has_the_lowest_use_since_the_last():
    code = """
from _safeclient_agent.counters import Counters
counters = Counters()
counters.note_floor()
batch = bytearray(2**26)
print(*(counters.read()["malloc_used"] >> 26 for _ in range(2)))
"""
    assert run(code) == "0 1\n"


def test_the_place_is_that_of_the_main_thread_in_the_users_code():
    code = """
import concurrent.futures, threading
from _safeclient_agent.stack import MainThread
main, called, done = MainThread(), threading.Lock(), threading.Lock()
called.acquire(), done.acquire()
places = []
def watch():
    while called.acquire():
        places.append(main.activity()["place"])
        done.release()
threading.Thread(target=watch, daemon=True).start()
def work():
    called.release(), done.acquire()
for _ in range(2):
    work()
work()
print([places.index(place) for place in places])
"""
    assert run(code) == "[0, 0, 2]\n"
