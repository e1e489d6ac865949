"""Boot Debian 11's Linux 5.10 under qemu, with no network card, and run the core's checks in it.

Needs Debian or Ubuntu on x86-64. The guest's files are this Python and its packages, in memory.
"""

import argparse
import importlib.metadata
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path

from packaging.requirements import Requirement

import safeclient
from soak._host import install_packages

ROOT = Path(__file__).resolve().parents[1]
GUEST_TOOLS = ROOT / ".tools/linux-5.10"
KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
HOST_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "cpio": "cpio",
    KEYRING: "debian-archive-keyring",
}
NOT_NEEDED = {"test", "tests", "site-packages", "idlelib", "ensurepip", "tkinter"}
DEADLINE = 1800
PASSED = "All checks passed."
INIT = """#!/busybox sh
/busybox mkdir -p /proc /sys /dev /tmp /applets
/busybox --install -s /applets
export PATH=/applets HOME=/tmp TERM=dumb PYTHONPATH={path}
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mkdir /dev/shm; mount -t tmpfs shm /dev/shm; chmod 1777 /tmp
ip link set lo up
{python} -m soak.old_kernel_checks && echo {passed}
poweroff -f
"""


def output_of(*command, **options):
    return subprocess.check_output(command, text=True, timeout=600, **options)


def fetch_guest_tools(mirror):
    """With package lists of its own, so that the machine's stay as they are."""
    configured = ["apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian"]
    mirror = mirror or next(iter(output_of(*configured).split()), None)
    if not mirror:
        sys.exit("apt knows no Debian mirror: run `apt-get update`, or pass --mirror.")
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        (work / "lists/partial").mkdir(parents=True)
        (work / "sources.list").write_text(f"deb [signed-by={KEYRING}] {mirror} bullseye main\n")
        own = [
            f"-oDir::Etc::sourcelist={work}/sources.list",
            "-oDir::Etc::sourceparts=-",
            f"-oDir::State::lists={work}/lists",
            f"-oDir::Cache={work}",
            "-oAPT::Sandbox::User=root",
        ]
        output_of("apt-get", *own, "update")
        depends = output_of("apt-cache", *own, "depends", "linux-image-cloud-amd64/bullseye")
        kernel = re.search(r"linux-image-5\.10\S+", depends)[0]
        output_of("apt-get", *own, "download", kernel, "busybox-static/bullseye", cwd=work)
        for package in work.glob("*.deb"):
            output_of("dpkg-deb", "--extract", package, work / "unpacked")
        GUEST_TOOLS.mkdir(parents=True, exist_ok=True)
        shutil.copy(work / "unpacked/bin/busybox", GUEST_TOOLS)
        shutil.copy(next(work.glob("unpacked/boot/vmlinuz-*")), GUEST_TOOLS / "vmlinuz")


def dependencies(name, found):
    for requirement in map(Requirement, importlib.metadata.requires(name) or []):
        wanted = not requirement.marker or requirement.marker.evaluate({"extra": ""})
        if wanted and requirement.name not in found:
            found.add(requirement.name)
            dependencies(requirement.name, found)
    return found


def files_under(folder):
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if each not in NOT_NEEDED]
        yield from (Path(parent, name) for name in names if not name.endswith(".a"))


def guest_files(python):
    """The guest has each at the same path as here."""
    files = {python}
    for folder in (
        sysconfig.get_path("stdlib"),
        *safeclient.__path__,
        ROOT / "soak",
        ROOT / "testbed",
    ):
        files.update(files_under(folder))
    for name in dependencies("safeclient", {"safeclient"}):
        files.update(f.locate() for f in importlib.metadata.files(name) if "tests" not in f.parts)
    files = {Path(os.path.normpath(file)) for file in files if os.path.exists(file)}
    binaries = [python, *(file for file in files if ".so" in file.suffixes)]
    linked = subprocess.run(["ldd", *binaries], capture_output=True, text=True, timeout=600).stdout
    files.update(Path(os.path.normpath(path)) for path in re.findall(r"(/\S+) \(0x", linked))
    return sorted({each for file in files for each in (file, *file.parents[:-1])})


def write_initrd(work):
    python = Path(sys.executable).resolve()
    path = [Path(safeclient.__file__).parents[1], ROOT, sysconfig.get_path("purelib")]
    fields = {"path": ":".join(map(str, path)), "python": str(python), "passed": PASSED}
    (work / "init").write_text(INIT.format(**{k: shlex.quote(v) for k, v in fields.items()}))
    (work / "init").chmod(0o755)
    shutil.copy(GUEST_TOOLS / "busybox", work)
    with open(work / "initrd", "wb") as initrd:  # the kernel unpacks one archive after another
        for folder, names in ("/", guest_files(python)), (work, ["init", "busybox"]):
            subprocess.run(
                ["cpio", "--create", "--format=newc", "--dereference", "--null", "--quiet"],
                input=b"".join(os.fsencode(name).lstrip(b"/") + b"\0" for name in names),
                stdout=initrd,
                cwd=folder,
                check=True,
                timeout=600,
            )
    return work / "initrd"


def boot(initrd):
    """Whether the checks passed."""
    command = ["qemu-system-x86_64", "-accel", "tcg", "-cpu", "max", "-m", "3072", "-nic", "none"]
    command += ["-display", "none", "-serial", "stdio", "-no-reboot", "-initrd", initrd]
    command += ["-kernel", GUEST_TOOLS / "vmlinuz", "-append", "console=ttyS0 quiet panic=-1"]
    passed = False
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as guest:
        timer = threading.Timer(DEADLINE, guest.kill)
        timer.start()
        try:
            for line in guest.stdout:
                print(text := line.decode(errors="replace").rstrip(), flush=True)
                passed |= text == PASSED
        finally:
            timer.cancel()
            guest.kill()
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mirror", help="a Debian mirror with bullseye (default: apt's own)")
    arguments = parser.parse_args()
    install_packages(HOST_PACKAGES)
    if not (GUEST_TOOLS / "vmlinuz").exists():
        fetch_guest_tools(arguments.mirror)
    with tempfile.TemporaryDirectory() as work:
        if not boot(write_initrd(Path(work))):
            sys.exit(f"The guest's checks failed, or did not end within {DEADLINE} s.")


if __name__ == "__main__":
    main()
