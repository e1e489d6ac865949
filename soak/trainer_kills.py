"""The Trainer example on two ranks, killed again and again, and restarted on empty disks.

    python -m soak.trainer_kills --runs 5 --kills 8

Each run must end with the weights of an unbroken one, and leave only two checkpoints behind. A kill
comes to one rank at a seeded time, or call: in a step, a local save, an upload, a prune or a
download.
"""

import argparse
import contextlib
import os
import random
import re
import runpy
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import safeclient
from testbed.environment import isolate, reserve_port
from testbed.servers import Minio
from tests.zygote import preloaded

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples/train_on_spot_machines.py"
# For each moment, the ranks that may meet it and about how often it comes in two saves.
MOMENTS = {
    "step": (2, 10),
    "local save": (1, 8),
    "upload": (1, 14),
    "mark": (1, 4),
    "prune": (1, 3),
    "download": (1, 6),
    "clock": (2, 500),  # milliseconds after the first step
}
_DEADLINE = 300


def random_kill(generator, moment=None):
    moment = moment or generator.choice(list(MOMENTS))
    ranks, calls = MOMENTS[moment]
    return moment, generator.randrange(ranks), generator.randint(1, calls)


def live_once(url, steps, kill=None, separate_disks=False):
    """The job's last line, or None if it was killed."""
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(reserve_port())}
    variables |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as disk, open(f"{disk}/output", "w+") as output:
        ranks = []
        try:
            for rank in range(2):
                own = {"RANK": str(rank), "LOCAL_RANK": str(0 if separate_disks else rank)}
                own["LOCAL_WORLD_SIZE"] = "1" if separate_disks else "2"
                moment, _, call = kill if kill and kill[1] == rank else ("", 0, 0)
                command = [sys.executable, "-m", "soak.trainer_kills", "rank", moment, str(call)]
                command += [url, f"--folder={disk}/{rank * separate_disks}", f"--steps={steps}"]
                environment = os.environ | variables | own
                ranks.append(
                    subprocess.Popen(
                        command, cwd=ROOT, env=environment, stdout=output, stderr=output
                    )
                )
            ends = _wait_for_end_or_failure(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
        text = Path(output.name).read_text()
    if -signal.SIGKILL in ends:
        return None
    assert ends == [0, 0], text
    return re.search("Ended at step .*", text)[0]


def _wait_for_end_or_failure(ranks):
    deadline = time.monotonic() + _DEADLINE
    while time.monotonic() < deadline:
        ends = [process.poll() for process in ranks]
        # A rank that fails may only have lost its peer, whose end is then about to show.
        if None not in ends or -signal.SIGKILL in ends:
            break
        time.sleep(0.02)
    return ends


def run_with_kills(url, steps, kills, separate_disks=False):
    """The last line, and the kills that came to pass."""
    met = [kill for kill in kills if not live_once(url, steps, kill, separate_disks)]
    return live_once(url, steps, None, separate_disks), met


def leftovers(url):
    """Whatever is not of the two checkpoints that are kept."""
    names = [info.url.removeprefix(f"{url}/") for info in safeclient.Fetcher().list(f"{url}/")]
    found = (re.search(r"safeclient-\w+-(\w+)-0-of-\d+\.(\w+)", name) for name in names)
    marks = [match[2] for match in found if match]
    models = [name for name in names if name.endswith("model.safetensors")]
    steps = {name.partition("/")[0] for name in names}
    is_clean = sorted(marks) == ["begun"] * 2 + ["stored"] * 2 and len(models) == len(steps) == 2
    return [] if is_clean else names


def be_a_rank(moment, call, *arguments):
    import torch
    import transformers

    from safeclient.transformers import _part, _saves

    places = {
        "step": (transformers.Trainer, "training_step"),
        "local save": (torch, "save"),
        "upload": (_part, "upload"),
        "mark": (_saves, "_write_mark"),
        "prune": (safeclient.Fetcher, "delete"),
        "download": (safeclient.Fetcher, "download_file"),
    }
    if moment == "clock":
        step = transformers.Trainer.training_step
        timer = threading.Timer(int(call) / 1000, os.kill, [os.getpid(), signal.SIGKILL])
        timer.daemon = True

        def timed(*given):
            if not timer.ident:
                timer.start()
            return step(*given)

        transformers.Trainer.training_step = timed
    elif moment:
        original, left, lock = getattr(*places[moment]), [int(call)], threading.Lock()

        def dying(*given, **named):
            with lock:
                left[0] -= 1
                if not left[0]:
                    os.kill(os.getpid(), signal.SIGKILL)
            return original(*given, **named)

        setattr(*places[moment], dying)
    sys.argv[1:] = arguments
    runpy.run_path(str(EXAMPLE), run_name="__main__")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=6)
    parser.add_argument("--kills", type=int, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    steps, generator = 4 * options.kills + 2, random.Random(options.seed)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = stack.enter_context(Minio(Path(folder)))
        isolate(server.endpoint)
        stack.enter_context(preloaded("transformers"))
        root = server.new_bucket().url("runs")
        expected = live_once(f"{root}/unbroken", steps)
        for run in range(options.runs):
            kills, url = [random_kill(generator) for _ in range(options.kills)], f"{root}/{run}"
            ended, met = run_with_kills(url, steps, kills, separate_disks=bool(run % 2))
            print(f"Run {run}: {len(met)} kills, {met}", flush=True)
            assert ended == expected, (ended, expected)
            assert not leftovers(url), leftovers(url)
    print(f"Every run ended as the unbroken one: {expected}")


if __name__ == "__main__":
    be_a_rank(*sys.argv[2:]) if sys.argv[1:2] == ["rank"] else main()
