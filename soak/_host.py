"""What a soak run needs of the machine: Debian's packages, and a network with nothing on it."""

import os
import shlex
import shutil
import subprocess
import sys

import psutil

# Some daemons refuse to start without an address besides 127.0.0.1. As process 1 the shell reaps
# orphans, and everything in the namespaces ends with it.
_SET_UP = (
    "ip link set lo up && ip address add 127.0.0.2/8 dev lo && hostname localhost && "
    'mount -t tmpfs shm /dev/shm && "$@"; exit $?'
)
_INSIDE = "SOAK_HAS_PRIVATE_NETWORK"


def install_packages(packages):
    """`packages` maps each program or file that is needed to the package that has it."""
    absent = [need for need in packages if not (shutil.which(need) or os.path.exists(need))]
    if not absent:
        return
    install = ["apt-get", "install", "-y", "--no-install-recommends"]
    install += [packages[need] for need in absent]
    if os.geteuid() or not shutil.which("apt-get"):
        sys.exit(f"First run as root, on Debian or Ubuntu: {shlex.join(install)}")
    no_daemons = {"DEBIAN_FRONTEND": "noninteractive", "RUNLEVEL": "1", "SYSTEMD_OFFLINE": "1"}
    for command in ["apt-get", "update"], install:
        subprocess.check_output(command, timeout=600, env=os.environ | no_daemons)


def enter_private_network(seconds):
    """Starts this program again where there is only loopback, and returns only there."""
    if os.environ.get(_INSIDE):
        if (up := [name for name, each in psutil.net_if_stats().items() if each.isup]) != ["lo"]:
            sys.exit(f"The private network should have only loopback, but has {up}.")
        return
    install_packages({"ip": "iproute2"})
    unshare = ["setpriv", "--pdeathsig=KILL"]
    unshare += ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    unshare += ["--map-root-user"] if os.geteuid() else []
    command = [*unshare, "sh", "-c", _SET_UP, "-", sys.executable, *sys.orig_argv[1:]]
    try:
        sys.exit(subprocess.call(command, env=os.environ | {_INSIDE: "1"}, timeout=seconds))
    except subprocess.TimeoutExpired:
        sys.exit(f"The run did not end within {seconds} s.")
