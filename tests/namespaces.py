"""Running a command as a job does on a machine whose /proc is restricted."""

import subprocess

import pytest

# Root without capabilities is kept from a full root's processes as any user is, and unlike
# another user it can still run this Python.
AS_A_USER = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]
# Group 0 would see everything.
NO_ACCESS, INVISIBLE = "hidepid=1,gid=1", "hidepid=2,gid=1"
ONLY_PROCESSES = f"{INVISIBLE},subset=pid"


def after_mounting(mount):
    """A prefix for a command, in namespaces of its own, which end with it."""
    script = f'mount {mount} && "$@"'
    prefix = [
        "unshare",
        "--mount",
        "--pid",
        "--kill-child",
        "--mount-proc",
        "sh",
        "-c",
        script,
        "-",
    ]
    if subprocess.run([*prefix, *AS_A_USER, "true"], capture_output=True, timeout=60).returncode:
        pytest.skip(f"needs root, and the right to mount {mount} in a new namespace")
    return prefix


def with_proc(options):
    """None is no /proc at all."""
    return after_mounting(f"-t proc -o {options} proc /proc" if options else "-t tmpfs none /proc")
