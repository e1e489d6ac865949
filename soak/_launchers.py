"""What the runs under Slurm and Ray have in common: the data, and the checks of a job."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from streaming import MDSWriter

from soak import _runs
from soak._launched_job import CACHE_LIMIT, EPOCHS, SAMPLES, content_of
from testbed import environment
from testbed.disk import PeakSize
from testbed.servers import Minio


@contextlib.contextmanager
def dataset_in_minio():
    """A scratch folder, and the data's URL."""
    with tempfile.TemporaryDirectory() as name, Minio(Path(name, "s3")) as minio:
        environment.isolate(minio.endpoint)
        bucket, columns = minio.new_bucket(), {"id": "int", "content_path": "str"}
        with MDSWriter(out=f"{name}/index", columns=columns, size_limit=2048) as index:
            for id in range(SAMPLES):
                bucket.put(f"files/{id}", content_of(id))
                index.write({"id": id, "content_path": str(id)})
        bucket.put_folder(f"{name}/index", "index")
        yield Path(name), f"s3://{bucket.name}"


def check_jobs(jobs, run, scratch):
    """Calls `run(case, folder)` for each job of two ranks, audits it, and exits."""
    check = _runs.Checks()
    for number, (title, case) in enumerate(jobs.items()):
        print(f"\n{title}", flush=True)
        (folder := scratch / f"job{number}").mkdir()
        with PeakSize(folder / "files") as cache:
            run(case, folder)
        first, second = (json.loads((folder / f"rank{n}.json").read_text()) for n in range(2))
        exact = sum(
            len(one) == len(other) and sorted(one + other) == list(range(SAMPLES))
            for one, other in zip(first["epochs"], second["epochs"], strict=True)
        )
        check(exact == EPOCHS, f"{exact} of {EPOCHS} epochs had every sample once, half to a rank")
        check(not (wrong := first["wrong"] + second["wrong"]), f"{wrong} wrong files")
        check.within(cache.peak, CACHE_LIMIT)
    sys.exit(check.failed)
