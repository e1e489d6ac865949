"""Fuzz our parsers with atheris: `python -m soak.fuzz [--seconds N] [TARGET ...]`.

Bad input may give one of our own errors. Another exception, a hang or wrong bytes are finds. The
shortest input of each is kept in `.tools/fuzz/TARGET/finds`, and `--replay FILE` runs it again.

A target is a module here, with valid inputs from `seeds()`, and `check(data)`, which raises
for a find, and says whether the input was accepted.
"""

import argparse
import importlib
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

from soak.fuzz._mutation import mutator

TARGETS = "urls replies ranges listings s3_pages ledger recordings side_files".split()  # noqa: SIM905
TARGETS += ["jsonl_shards", "mds_indexes", "mds_shards", "parquet_shards", "tar_shards", "tokens"]
FOLDER = Path(".tools/fuzz")
HANG_SECONDS = 20
_KEPT_VARIABLES = "PATH", "PYTHONPATH", "TMPDIR"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--replay", type=Path, metavar="FILE", help="run one input of one target")
    parser.add_argument("--scratch", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(unknown)}")
    if arguments.replay:
        if len(arguments.targets) != 1:
            parser.error("--replay needs one target")
        with tempfile.TemporaryDirectory() as scratch:
            isolate(scratch)
            accepted = load(*arguments.targets).check(arguments.replay.read_bytes())
        print("accepted" if accepted else "refused")
    elif arguments.scratch:
        isolate(arguments.scratch)
        fuzz(*arguments.targets, arguments.seconds)
    else:
        results = [run(name, arguments.seconds) for name in arguments.targets or TARGETS]
        sys.exit(not all(results))


def run(name, seconds):
    """In a process of its own, since libFuzzer ends the one that it runs in."""
    finds, log = FOLDER / name / "finds", FOLDER / name / "log"
    shutil.rmtree(finds, ignore_errors=True)
    finds.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch, log.open("w") as output:
        command = [sys.executable, "-m", "soak.fuzz", name, f"--seconds={seconds}"]
        status = subprocess.call([*command, f"--scratch={scratch}"], stdout=output, stderr=output)
    runs = re.search(r"number_of_executed_units: (\d+)", log.read_text(errors="replace"))
    found = sorted(path for path in finds.iterdir() if path.suffix != ".txt")
    print(f"{name}: {int(runs[1]) if runs else 0:,} executions, {len(found)} finds", flush=True)
    for path in found:
        print(f"  {path}")
    if status:
        print(f"  it ended with status {status}: see {log}")
    return not (status or found)


def isolate(scratch):
    """No credentials, settings or network."""
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    os.environ.clear()
    os.environ.update(kept, HOME=scratch, AWS_EC2_METADATA_DISABLED="true", OMP_NUM_THREADS="1")
    tempfile.tempdir = scratch
    logging.disable()

    def refuse_network(event, arguments):
        if event in {"socket.connect", "socket.getaddrinfo", "socket.gethostbyname"}:
            raise AssertionError(f"{event}{arguments}")

    sys.addaudithook(refuse_network)


def load(name):
    return importlib.import_module(f"soak.fuzz.{name}")


def fuzz(name, seconds):
    corpus, finds = FOLDER / name / "corpus", FOLDER / name / "finds"
    corpus.mkdir(exist_ok=True)

    def check(data):
        try:
            return target.check(data)
        except Exception as error:
            keep(finds, data, error)

    with atheris.instrument_imports(include=["safeclient"], enable_loader_override=False):
        target = load(name)
        for number, seed in enumerate(target.seeds()):
            assert check(seed) is not False, f"a valid input is refused: {seed[:300]}"
            (corpus / f"seed-{number}").write_bytes(seed)

    options = [f"-max_total_time={seconds}", f"-timeout={HANG_SECONDS}", "-max_len=16384"]
    options += ["-print_final_stats=1", f"-artifact_prefix={finds}/", str(corpus)]
    mutate = mutator(getattr(target, "IS_TEXT", True))
    atheris.Setup([sys.argv[0], *options], check, custom_mutator=mutate)
    atheris.Fuzz()


def keep(finds, data, error):
    """One input for each kind of error and line of ours, so that a run goes on past a find."""
    frames = traceback.extract_tb(error.__traceback__)
    last = [each for each in frames if re.search("/(safeclient|soak)/", each.filename)][-1]
    path = finds / f"{type(error).__name__}-{Path(last.filename).stem}-{last.lineno}"
    if not path.exists() or len(data) < path.stat().st_size:
        path.write_bytes(data)
        text = "".join(traceback.format_exception(error))
        path.with_suffix(".txt").write_text(text, errors="backslashreplace")


main()
