"""The demo's images, and their upload in the layouts that the training examples read.

The default images are scikit-learn's copy of the test set of "Optical Recognition of Handwritten
Digits", by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0).
"""

import concurrent.futures
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import rich.progress
from local_s3 import local_bucket
from PIL import Image

import safeclient

CREDIT = "handwritten digits by E. Alpaydin and C. Kaynak (UCI repository), from scikit-learn"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
TORCHRUN += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
ON_ONE_MACHINE = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def write_digits(folder):
    from sklearn.datasets import load_digits

    digits = load_digits()
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(label)).mkdir(parents=True, exist_ok=True)
        image = Image.fromarray((pixels * 255 / 16).astype("uint8"))
        image.save(folder / str(label) / f"{number}.png")
    return folder


def find_images(folder):
    """The `(path, label)` pairs in a folder of class folders, shuffled, and the class count."""
    suffixes = {s for s, kind in Image.registered_extensions().items() if kind in Image.OPEN}
    by_class = {}
    for path in sorted(folder.glob("*/**/*")):
        parts = path.relative_to(folder).parts
        hidden = any(part.startswith(".") for part in parts)
        if path.suffix.lower() in suffixes and path.is_file() and not hidden:
            by_class.setdefault(parts[0], []).append(path)
    images = [(path, label) for label, paths in enumerate(by_class.values()) for path in paths]
    if len(by_class) < 2 or len(images) < 40:
        raise SystemExit(
            f"{folder} needs at least 40 images in at least 2 class folders, like cats/1.jpg; "
            f"found {len(images)} in {len(by_class)}"
        )
    for path, _ in images:
        try:
            Image.open(path).close()
        except OSError as error:
            raise SystemExit(f"{path} is not an image that can be read: {error}") from None
    random.Random(0).shuffle(images)
    return images, len(by_class)


def upload(fetcher, images, prefix):
    """Holds a fifth of the images out for testing."""
    from streaming import MDSWriter

    numbered = [(f"{n}{path.suffix}", path, label) for n, (path, label) in enumerate(images)]
    held_out = len(images) // 5
    held_out += (len(images) - held_out) % 2  # or streaming repeats one, to keep two ranks even
    files = {f"{prefix}/files/{name}": path for name, path, _ in numbered}
    with tempfile.TemporaryDirectory() as index:
        for split, rows in {"test": numbered[:held_out], "train": numbered[held_out:]}.items():
            columns = {"content_path": "str", "label": "int"}
            with MDSWriter(out=f"{index}/{split}", columns=columns, hashes=["xxh64"]) as writer:
                for name, _, label in rows:
                    writer.write({"content_path": name, "label": label})
        files |= {f"{prefix}/{p.relative_to(index)}": p for p in Path(index).glob("*/*")}
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            uploads = pool.map(fetcher.upload_file, files.values(), files)
            for _ in rich.progress.track(uploads, "Uploading", len(files)):
                pass


def upload_digit_shards(fetcher, prefix):
    """MDS shards with the columns `id`, `pixels` (8 lists of 8 values up to 16) and `label`."""
    from sklearn.datasets import load_digits
    from streaming import MDSWriter

    digits = load_digits()
    count = len(digits.images) // 2 * 2  # or streaming repeats one, to keep two ranks even
    columns = {"id": "int", "pixels": "json", "label": "int"}
    with tempfile.TemporaryDirectory() as folder:
        with MDSWriter(out=folder, columns=columns, size_limit="32kb") as writer:
            for id in range(count):
                pixels, label = digits.images[id].tolist(), int(digits.target[id])
                writer.write({"id": id, "pixels": pixels, "label": label})
        for path in Path(folder).iterdir():
            fetcher.upload_file(path, f"{prefix}/{path.name}")
    print(f"{count:,} {CREDIT}", flush=True)


def run_on_digit_shards(*command):
    """Runs a training script on shards in an embedded server, and gives its exit status."""
    if "RANK" in os.environ:
        raise SystemExit("Give the S3 prefix of the data, or run this script without a launcher.")
    with local_bucket() as bucket, tempfile.TemporaryDirectory() as folder:
        upload_digit_shards(safeclient.S3Fetcher(), prefix := f"s3://{bucket}/digits")
        command = [*command, prefix, f"--folder={folder}"]
        return subprocess.call(command, env=os.environ | ON_ONE_MACHINE)
