"""Upload a folder as one object per file with an MDS index, and stream it through a bounded cache.

python examples/streaming_files.py ./videos s3://my-bucket/videos --cache ./cache --limit 20gb
"""

import argparse
import hashlib
import tempfile
import time
from pathlib import Path

from streaming import MDSWriter
from torch.utils.data import DataLoader

import safeclient
from safeclient.streaming import StreamingFileDataset


def upload(folder, url):
    fetcher = safeclient.S3Fetcher()
    with tempfile.TemporaryDirectory() as index:
        with MDSWriter(out=index, columns={"content_path": "str"}) as writer:
            for path in sorted(filter(Path.is_file, folder.rglob("*"))):
                name = path.relative_to(folder).as_posix()
                fetcher.upload_file(path, f"{url}/files/{name}")
                writer.write({"content_path": name})
        for path in Path(index).iterdir():
            fetcher.upload_file(path, f"{url}/index/{path.name}")


def decode(sample):
    """Stands where a video decoder would: the path is valid until this returns."""
    digest = hashlib.sha256()
    with open(sample["content"], "rb") as file:
        while piece := file.read(2**20):
            digest.update(piece)
    return {"name": sample["content_path"], "sha256": digest.hexdigest()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the files to upload")
    parser.add_argument("url", help="where to put them, as s3://bucket/prefix")
    parser.add_argument("--cache", type=Path, default=Path("cache"))
    parser.add_argument("--limit", default="1gb", help="for the index and the files together")
    arguments = parser.parse_args()
    url = arguments.url.rstrip("/")
    upload(arguments.folder, url)

    dataset = StreamingFileDataset(
        remote=f"{url}/index",
        local=arguments.cache / "index",
        extra_remote=f"{url}/files",
        extra_local=arguments.cache / "files",
        cache_limit=arguments.limit,
        transform=decode,
        as_paths=True,
        batch_size=8,
        shuffle=True,
        num_canonical_nodes=1,
    )
    loader = DataLoader(dataset, batch_size=8, num_workers=2)
    for epoch in (1, 2):
        start = time.perf_counter()
        digests = [digest for batch in loader for digest in batch["sha256"]]
        stats = dataset.cache.stats()
        print(
            f"epoch {epoch}: {len(digests)} samples, {len(set(digests))} distinct, "
            f"in {time.perf_counter() - start:.1f} s; {stats.hits} cache hits so far, "
            f"{stats.bytes:,} of {stats.limit:,} bytes used"
        )


if __name__ == "__main__":
    main()
