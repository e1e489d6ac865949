"""Installing as a user does: from a wheel and from a git URL, with pip and uv, and with each extra.

Each install gets a new venv outside the checkout, where a short program then uses what it brought.
The wheel is built from the working tree, and the git URL names the last commit.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from soak._runs import Checks
from testbed.environment import isolate

ROOT = Path(__file__).resolve().parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]
CORE = """
import subprocess, sys, safeclient
assert safeclient.__file__.startswith(sys.prefix), safeclient.__file__
fetcher = safeclient.Fetcher(cache=safeclient.Cache("cache", limit="1gb"))
fetcher.put("data/0.jsonl", b'{"x": 1}\\n{"x": 2}\\n')
assert fetcher.get("data/0.jsonl").startswith(b"{")
probe = [f"{sys.prefix}/bin/safeclient", "probe", "--html=page.html", "--", sys.executable]
subprocess.run([*probe, "-c", "import time; time.sleep(3)"])  # too short for a verdict
assert "<img" in open("page.html").read()
"""
USES = {
    "torch": """
import torch, torch.distributed.checkpoint as dcp
from safeclient.torch import CheckpointReader, CheckpointWriter, ObjectDataset
assert len(ObjectDataset.from_prefix("data/")) == 1
dcp.save({"w": torch.ones(2)}, storage_writer=CheckpointWriter("step-1"))
dcp.load(state := {"w": torch.zeros(2)}, storage_reader=CheckpointReader("step-1"))
assert state["w"].sum() == 2
""",
    "shards": """
from safeclient.torch import Loader, ShardDataset
assert next(iter(Loader(ShardDataset("data/", fetcher=fetcher), 2)))["x"].tolist() == [1, 2]
""",
    "streaming": """
from streaming import MDSWriter
from safeclient.streaming import StreamingDataset
with MDSWriter(out="mds", columns={"x": "int"}) as writer:
    writer.write({"x": 1})
assert list(StreamingDataset(local="mds", batch_size=1)) == [{"x": 1}]
""",
    "accelerate": """
import accelerate, safeclient.streaming
safeclient.streaming.install_accelerate()
""",
    "lightning": """
import lightning, safeclient.torch
from safeclient.lightning import LoaderCallback, ModelCheckpoint
trainer = lightning.Trainer(accelerator="cpu", logger=False, callbacks=[ModelCheckpoint("run")])
assert any(isinstance(each, LoaderCallback) for each in trainer.callbacks)
""",
    "transformers": """
from safeclient.transformers import BucketCheckpoints, Trainer
BucketCheckpoints("s3://bucket/run")
""",
    "webdataset": "import safeclient.torch, webdataset\nsafeclient.torch.install_webdataset()",
    "fsspec": """
from pathlib import Path
import fsspec
assert fsspec.filesystem("safeclient").cat(Path("data/0.jsonl").absolute().as_uri())
""",
    "gcs": "import google.auth.transport.requests",
    "azure": "import azure.identity",
    "memray": "import memray",
    "parquet": "import pyarrow.parquet",
}


def run(*command, folder):
    subprocess.run(command, cwd=folder, check=True, timeout=1800, capture_output=True, text=True)


def install_and_use(installer, source, extra):
    requirement = f"safeclient[{extra}] @ {source}" if extra else f"safeclient @ {source}"
    with tempfile.TemporaryDirectory() as folder:
        python = f"{folder}/venv/bin/python"
        if installer == "pip":
            run(sys.executable, "-m", "venv", "venv", folder=folder)
            run(python, "-m", "pip", "install", "--no-compile", requirement, folder=folder)
        else:
            run(*UV, "venv", f"--python={sys.executable}", "venv", folder=folder)
            run(*UV, "pip", "install", f"--python={python}", requirement, folder=folder)
        run(python, "-c", CORE + USES.get(extra, ""), folder=folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--installers", nargs="+", choices=["pip", "uv"], default=["pip", "uv"])
    parser.add_argument("--extras", nargs="*", choices=USES, default=list(USES))
    arguments, check = parser.parse_args(), Checks()
    isolate()
    os.environ.pop("PYTHONPATH", None)
    with tempfile.TemporaryDirectory() as folder:
        run(*UV, "build", "--wheel", f"--out-dir={folder}", ROOT, folder=folder)
        [wheel] = Path(folder).glob("*.whl")
        commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=ROOT, text=True).strip()
        sources = {"wheel": wheel.as_uri(), "git URL": f"git+file://localhost{ROOT}@{commit}"}
        for installer in arguments.installers:
            # An extra's requirements are the same from either source, so the sources take turns.
            cases = [(source, None) for source in sources]
            cases += zip(itertools.cycle(sources), arguments.extras)
            for source, extra in cases:
                statement = f"{installer}, from a {source}, with {extra or 'no extra'}"
                try:
                    install_and_use(installer, sources[source], extra)
                except subprocess.CalledProcessError as failure:
                    check(False, f"{statement}\n{failure.stderr[-2000:]}")
                else:
                    check(True, statement)
    sys.exit(check.failed)


if __name__ == "__main__":
    main()
