import sys

from soak.probe_jobs import JOBS, libraries, loaders, plain  # noqa: F401

JOBS[sys.argv[1]].run(float(sys.argv[2]))
