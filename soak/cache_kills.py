"""10,000 random SIGKILLs among eight processes that share a cache, and fork as they go."""

import argparse
import tempfile
import time

from tests.cache import chaos


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as directory:
        peak, looks, stats = chaos.run(directory, arguments.kills, arguments.seed)
    print(f"{arguments.kills:,} kills in {time.monotonic() - began:.0f} s, and a clean audit")
    print(f"peak {peak:,} of {chaos.LIMIT:,} bytes in {looks:,} looks")
    print(f"{stats.hits + stats.misses:,} reads, all correct; {stats.evictions:,} evictions")


if __name__ == "__main__":
    main()
