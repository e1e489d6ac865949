"""One job as two torchrun nodes, each with its own cache and probe, and one merged report."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from soak import _runs
from soak._bad_network import bad_network
from testbed.disk import PeakSize
from testbed.environment import reserve_port


def main():
    check = _runs.Checks()
    with tempfile.TemporaryDirectory() as name, bad_network(Path(name)) as (minio, _, _):
        folder, bucket = Path(name), minio.new_bucket()
        limit = _runs.upload(bucket, folder) // 5
        nodes = [folder / "a", folder / "b"]
        launch = ["--nnodes=2", "--nproc-per-node=1", f"--rdzv-endpoint=127.0.0.1:{reserve_port()}"]
        # The workers' heaps take over a minute to settle, which a short run can take for a leak.
        commands = [_runs.command(bucket, n, limit, "--seconds=240", launch=launch) for n in nodes]
        with PeakSize(nodes[0] / "files") as first, PeakSize(nodes[1] / "files") as second:
            probes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
            try:
                statuses = [probe.wait(600) for probe in probes]
            finally:
                for probe in probes:
                    _runs.kill_job(probe)
        merge = [sys.executable, "-m", "safeclient", "report", f"--json={folder}/merged.json"]
        subprocess.run([*merge, *(node / "recording.jsonl" for node in nodes)], timeout=120)
        verdict = json.loads((folder / "merged.json").read_text())["verdict"]
        check(statuses == [0, 0], f"the nodes' probes ended with {statuses}")
        check(verdict == "stable", f"merged verdict {verdict}")
        check.exact_epochs(*nodes)
        check.within(first.peak, limit)
        check.within(second.peak, limit)
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
