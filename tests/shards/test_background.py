import subprocess
import sys

from tests.processes import DEADLINE

PROGRAM = """
import threading
from safeclient._concurrency.wait import block_on, sleep
from safeclient._shards.background import Background

started = threading.Event()

def job():
    started.set()
    try:
        block_on(sleep(600))
    finally:
        threading.Event().wait(0.3)  # as a decoder would go on to the end of its piece
        print("ended", flush=True)

background = Background(1)
background.start([job, job])
started.wait()
"""


def test_exit_cancels_the_jobs_and_waits_for_the_one_that_runs():
    output = subprocess.check_output([sys.executable, "-c", PROGRAM], text=True, timeout=DEADLINE)
    assert output == "ended\n"
