"""The tests that use torch, on releases that CI does not install.

`newest` is what uv gives a user today. uv takes the newest torch, and then whichever
mosaicml-streaming admits it, where pip does the reverse. `oldest` has the oldest torch that we
declare. Each gets a venv of several GB, `.venv-newest` and `.venv-oldest`.
"""

import argparse
import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement

from soak._runs import Checks

ROOT = Path(__file__).resolve().parents[1]
RELEASES = ["newest", "oldest"]
TESTS = [
    "tests/torch",
    "tests/streaming",
    "tests/released",
    "tests/fsspec/test_users.py",
    "tests/shared_list/test_launchers.py",
    "tests/test_docs.py",
    "tests/test_examples.py",
    "tests/test_second_run.py",
]
SHOWN = ["torch", "mosaicml-streaming", "lightning", "transformers", "accelerate", "numpy", "boto3"]
PRINT_VERSIONS = """
import importlib.metadata, sys
print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in sys.argv[1:]))
"""


def oldest_torch():
    requirements = map(Requirement, importlib.metadata.requires("safeclient"))
    # Each extra that needs torch repeats the same range.
    [[floor]] = {each.specifier for each in requirements if each.name == "torch"}
    return f"torch=={floor.version}"


def install(name):
    """Gives the venv's Python."""
    uv, folder = [sys.executable, "-m", "uv", "--quiet"], ROOT / f".venv-{name}"
    python = folder / "bin" / "python"
    pins = [oldest_torch()] if name == "oldest" else []
    make = ["venv", "--allow-existing", f"--python={sys.executable}", folder]
    fill = ["pip", "install", "--upgrade", f"--python={python}", "--editable", ".[test]", *pins]
    for command in make, fill:
        subprocess.run([*uv, *command], cwd=ROOT, check=True, timeout=1800)
    return python


def tests_pass(python):
    pytest = [python, "-m", "pytest", "-q", "-n", "2", "--dist=worksteal", "-m", "not long"]
    environment = dict(os.environ)
    environment.pop("CI", None)  # there a skip is a failure, and an old torch lacks features
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # uv has compiled nothing
    run = subprocess.run([*pytest, *TESTS], cwd=ROOT, env=environment, timeout=3600)
    return run.returncode == 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=RELEASES)
    arguments, check = parser.parse_args(), Checks()
    for name in [arguments.only] if arguments.only else RELEASES:
        python = install(name)
        subprocess.run([python, "-c", PRINT_VERSIONS, *SHOWN], check=True, timeout=60)
        check(tests_pass(python), f"{name}: the tests that use torch")
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
