"""The demo's images, and their upload in the layout that train.py reads.

The default images are scikit-learn's copy of the test set of "Optical Recognition of Handwritten
Digits", by E. Alpaydin and C. Kaynak (UCI Machine Learning Repository, 1998, CC BY 4.0).
"""

import concurrent.futures
import random
import tempfile
from pathlib import Path

import rich.progress
from PIL import Image

CREDIT = "handwritten digits by E. Alpaydin and C. Kaynak (UCI repository), from scikit-learn"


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
    files = {f"{prefix}/files/{name}": path for name, path, _ in numbered}
    with tempfile.TemporaryDirectory() as index:
        for split, rows in {"test": numbered[:held_out], "train": numbered[held_out:]}.items():
            columns = {"content_path": "str", "label": "int"}
            with MDSWriter(out=f"{index}/{split}", columns=columns) as writer:
                for name, _, label in rows:
                    writer.write({"content_path": name, "label": label})
        files |= {f"{prefix}/{p.relative_to(index)}": p for p in Path(index).glob("*/*")}
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            uploads = pool.map(fetcher.upload_file, files.values(), files)
            for _ in rich.progress.track(uploads, "Uploading", len(files)):
                pass
