"""Run jobs whose behaviour is known under the probe, and check verdict, cause, place and rate.

Several run at once, so each also has the others as noisy neighbours. About eight minutes.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safeclient.probe._recording import read_recording
from safeclient.probe._results import make_report
from soak.probe_jobs import JOBS, Job, loaders, plain  # noqa: F401

RATE_TOLERANCE = 0.2


def command(name: str, seconds: float) -> list[str]:
    words = ["-m", "soak.probe_jobs", name, str(seconds)]
    if ranks := JOBS[name].ranks:
        rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
        launch = [f"--nproc-per-node={ranks}", *rendezvous, "--local-addr=127.0.0.1"]
        words = ["-m", "torch.distributed.run", *launch, *words]
    return [sys.executable, *words]


def record(name: str, seconds: float, folder: Path) -> None:
    probe = [sys.executable, "-m", "safeclient", "probe", "--record", folder / f"{name}.jsonl"]
    with open(folder / f"{name}.log", "w") as log:
        words = [*probe, "--", *command(name, seconds)]
        subprocess.run(words, stdout=log, stderr=log, timeout=3 * seconds + 120)


def is_right(job: Job, report) -> bool:
    if report.job_status or not job.cause:
        return not report.job_status and report.verdict == "stable"
    found = [(finding.cause, finding.role, finding.rank) for finding in report.findings]
    return found == [(job.cause, job.role, job.rank)] and (
        job.rate is None or abs(report.findings[0].rate / job.rate - 1) <= RATE_TOLERANCE
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of: {', '.join(JOBS)}")
    parser.add_argument("--seconds", type=float, default=40)
    parser.add_argument("--at-once", type=int, default=5)
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="keep recordings, and reuse those found there"
    )
    arguments = parser.parse_args()
    names = arguments.names or list(JOBS)
    if unknown := set(names) - JOBS.keys():
        parser.error(f"no such job: {', '.join(sorted(unknown))}")

    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        missing = [name for name in names if not (folder / f"{name}.jsonl").exists()]
        for alone, at_once in ((False, arguments.at_once), (True, 1)):
            batch = [name for name in missing if JOBS[name].alone == alone]
            with ThreadPoolExecutor(at_once) as pool:
                list(pool.map(lambda name: record(name, arguments.seconds, folder), batch))

        wrong = 0
        for name in names:
            job, report = JOBS[name], make_report(read_recording(folder / f"{name}.jsonl"))
            right = is_right(job, report)
            wrong += not right
            found = [f"{f.cause} in {f.role}, {f.rate:g} {f.unit}" for f in report.findings]
            planted = f" (planted {job.rate:g})" if job.rate else ""
            mark = "right" if right else "WRONG"
            print(f"{mark}  {name:34}{report.verdict:14}{'; '.join(found)}{planted}")
            if not right:
                print(report)
    print(f"{len(names) - wrong} of {len(names)} right")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
