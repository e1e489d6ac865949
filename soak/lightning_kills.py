"""The Lightning example, killed at random moments and in mid-save, and started on empty disks."""

import argparse
import itertools
import random
import sys

from soak._runs import Checks
from testbed.environment import isolate
from testbed.scripted import ScriptedS3
from tests.lightning import kills
from tests.zygote import preloaded


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="at least")
    parser.add_argument("--seed", type=int, default=0)
    arguments, check = parser.parse_args(), Checks()
    chance, total, runs = random.Random(arguments.seed), 0, itertools.count(1)
    with ScriptedS3() as server:
        isolate(server.endpoint)
        with preloaded("frameworks"):
            kills.put_data(server, "unbroken")
            unbroken = kills.live(server, "unbroken")
            expected = unbroken.weights, kills.committed(server, "unbroken")
            while total < arguments.kills:
                kills.put_data(server, prefix := f"run{next(runs)}")
                lives = []
                while not lives or not lives[-1].weights:
                    lives.append(kills.live(server, prefix, kills.random_kill(chance)))
                total += len(lives) - 1
                starts = [life.started_at for life in lives if life.started_at is not None]
                found = lives[-1].weights, kills.committed(server, prefix)
                statement = f"{len(lives) - 1} kills, starts at steps {starts}, ends with {found}"
                check(found == expected and starts == sorted(starts), statement)
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
