"""DDP, FSDP1 and FSDP2 through a bad network, a server restart, SIGKILL and a resumption."""

import argparse
import contextlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from soak import _runs
from soak._bad_network import bad_network
from testbed.disk import PeakSize

STALL_SECONDS = 60
FETCHES_A_MINUTE = 200_000 / 30


def run_until_killed(command, folder, seconds, minio=None):
    """Says whether the job was still running by then. Restarts `minio` half-way."""
    with open(folder / "output.txt", "a") as output:
        probe = subprocess.Popen(command, stdout=output, stderr=output)
    try:
        for half in range(2):
            with contextlib.suppress(subprocess.TimeoutExpired):
                probe.wait(seconds / 2)
            if minio and not half:
                minio.stop()
                time.sleep(5)
                minio.start()
        return probe.poll() is None
    finally:
        _runs.kill_job(probe)


def soak(check, strategy, folder, bucket, limit, seconds):
    print(f"\n{strategy}", flush=True)
    command = _runs.command(bucket, folder, limit, f"--strategy={strategy}")
    with PeakSize(folder / "files") as size:
        survived = run_until_killed(command, folder, seconds, bucket.server)
        check(survived, f"ran for {seconds:g} s, through a restart of the server")
        report, pause = _runs.verdict(folder), _runs.longest_pause(folder, until=time.time())
        check(report["verdict"] == "stable", f"verdict {report['verdict']}: {report['reason']}")
        check(pause < STALL_SECONDS, f"longest wait for a step {pause:.1f} s")
        (folder / "recording.jsonl").rename(folder / "before-the-kill.jsonl")
        epoch, step = _runs.forget_steps_after_checkpoint(folder)
        command = _runs.command(bucket, folder, limit, f"--strategy={strategy}", "--seconds=15")
        with open(folder / "output.txt", "a") as output:
            subprocess.run(command, stdout=output, stderr=output, timeout=600)
    resumed = _runs.verdict(folder)["job_status"] == 0
    check(resumed, f"resumed after SIGKILL from epoch {epoch}, step {step}")
    check.exact_epochs(folder)
    check.within(size.peak, limit)


def plant_a_leak(check, folder, bucket, limit):
    print("\nwith 4 KiB kept for each sample in rank 1's workers", flush=True)
    run_until_killed(_runs.command(bucket, folder, limit, "--leak"), folder, 120)
    report = _runs.verdict(folder)
    places = {(each["cause"], each["role"], each["rank"]) for each in report["findings"]}
    found = report["verdict"] == "leak" and places == {("heap", "worker", 1)}
    check(found, f"verdict {report['verdict']}: {sorted(places, key=str)}")


def compare_stock(folder, bucket, limit, seconds):
    print("\nStreamingOutsideGIWebVid, for comparison", flush=True)
    with PeakSize(folder / "files") as size:
        command = _runs.command(bucket, folder, limit, "--stock")
        survived = run_until_killed(command, folder, seconds, bucket.server)
    epochs, exact, wrong = _runs.audit(folder)
    steps = sum(len(_runs.steps_of(log)) for log in folder.glob("rank0.log"))
    errors = [line for line in (folder / "output.txt").read_text().splitlines() if "Error:" in line]
    print(f"     {'still running' if survived else 'had died'} after {seconds:g} s")
    print(f"     {steps} steps, {exact} of {epochs} epochs complete, {wrong} wrong hashes")
    print(f"     peak disk {size.peak / limit:.1f} times the limit")
    print(f"     first error: {errors[0][:200] if errors else 'none'}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="for the three strategies")
    parser.add_argument("--keep", type=Path, help="a new folder for logs and recordings")
    arguments, check = parser.parse_args(), _runs.Checks()
    with tempfile.TemporaryDirectory() as name, bad_network(Path(name)) as (minio, proxy, keys):
        folder = arguments.keep or Path(name)
        folder.mkdir(exist_ok=True)
        bucket = minio.new_bucket()
        limit = _runs.upload(bucket, Path(name)) // 5
        for strategy in ["ddp", "fsdp1", "fsdp2"]:
            soak(check, strategy, folder / strategy, bucket, limit, arguments.minutes * 20)
        print(f"\nrequests: {dict(proxy.counts)}; {keys.lookups} credential lookups")
        served = proxy.counts["served"]
        check(served >= FETCHES_A_MINUTE * arguments.minutes, f"{served:,} fetches")
        plant_a_leak(check, folder / "leak", bucket, limit)
        compare_stock(folder / "stock", bucket, limit, 180)
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
