"""Two tasks under the srun of a real one-node Slurm, with and without a process group.

Needs root, on Debian or Ubuntu. The daemons see only loopback, and end with the run.
"""

import contextlib
import os
import subprocess
import sys
import time

from soak import _host

PACKAGES = {"slurmctld": "slurmctld", "slurmd": "slurmd", "srun": "slurm-client"}
JOBS = {
    "No process group": "none",
    "A process group, joined before the dataset is built": "before",
    "A process group, joined after the dataset is built": "after",
}
SETTINGS = {
    "ClusterName": "soak",
    "SlurmctldHost": "localhost(127.0.0.1)",
    "SlurmUser": "root",
    # Nobody else can reach this network.
    "AuthType": "auth/none",
    "CredType": "cred/none",
    # The machine's cgroups and its count of cores stay out of it.
    "ProctrackType": "proctrack/linuxproc",
    "TaskPlugin": "task/none",
    "SlurmdParameters": "config_overrides",
    "MpiDefault": "none",
    "MessageTimeout": "60",
    "ReturnToService": "2",
    "NodeName": "localhost NodeAddr=127.0.0.1 CPUs=2",
    "PartitionName": "soak Nodes=localhost Default=YES",
}
PATHS = ["StateSaveLocation", "SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile"]


def node_is_idle():
    sinfo = ["sinfo", "--noheader", "--format=%T"]
    return subprocess.run(sinfo, capture_output=True, timeout=120).stdout.strip() == b"idle"


@contextlib.contextmanager
def cluster(folder):
    folder.mkdir()
    settings = {name: folder / name for name in PATHS} | SETTINGS
    (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(open(folder / "daemons.log", "w"))
        for name in "slurmctld", "slurmd":
            daemon = stack.enter_context(subprocess.Popen([name, "-D"], stdout=log, stderr=log))
            stack.callback(daemon.kill)
        deadline = time.monotonic() + 120
        while not node_is_idle():
            if time.monotonic() > deadline:
                sys.exit(f"Slurm did not start:\n{(folder / 'daemons.log').read_text()[-3000:]}")
            time.sleep(0.5)
        subprocess.run(["srun", "--version"], check=True, timeout=60)
        yield


def main():
    if os.geteuid():
        sys.exit("Slurm's daemons need root.")
    _host.install_packages(PACKAGES)
    _host.enter_private_network(seconds=1800)
    from soak import _launchers  # imports torch, which only the inner run needs

    for name in [name for name in os.environ if name.startswith(("SLURM_", "SRUN_"))]:
        del os.environ[name]  # this may itself be a job of another Slurm
    with _launchers.dataset_in_minio() as (scratch, data), cluster(scratch / "slurm"):

        def run(group, folder):
            task = [sys.executable, "-m", "soak._launched_job", data, folder]
            srun = ["srun", "--ntasks=2", "--kill-on-bad-exit"]
            subprocess.run([*srun, *task, f"--group={group}"], check=True, timeout=500)

        _launchers.check_jobs(JOBS, run, scratch)


if __name__ == "__main__":
    main()
