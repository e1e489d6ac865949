"""The video clips: H.264 in MP4, with MDS shards that name them."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
from streaming import MDSWriter

import safeclient
from soak.whole_job.plan import CLIPS, FRAMES, SIDE


def encode(path, seed):
    """Noise at a high quality, which gives a clip some size and takes little time to decode."""
    pictures = np.random.default_rng(seed).integers(0, 256, (FRAMES, SIDE * 3 // 2, SIDE), np.uint8)
    options = {"preset": "ultrafast", "qp": str(4 + seed % 16)}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=24, options=options)
        stream.width = stream.height = SIDE
        stream.thread_count = 1
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "yuv420p")))
        container.mux(stream.encode())


def decode(path):
    """Each frame's brightness."""
    with av.open(str(path), format="mp4") as container:
        container.streams.video[0].thread_count = 1
        return np.stack([frame.to_ndarray()[:SIDE] for frame in container.decode(video=0)])


def write(folder):
    """Gives each clip's size."""
    (folder / "clips").mkdir(parents=True)
    columns, sizes = {"id": "int", "content_path": "str", "sha256": "str"}, []
    with MDSWriter(out=str(folder / "index"), columns=columns, size_limit=2**15) as index:
        for number in range(CLIPS):
            encode(path := folder / f"clips/{number}.mp4", number)
            sizes.append(len(content := path.read_bytes()))
            digest = hashlib.sha256(content).hexdigest()
            index.write({"id": number, "content_path": path.name, "sha256": digest})
    print(f"{CLIPS:,} clips of {min(sizes):,} to {max(sizes):,} bytes, {sum(sizes):,} in all")
    return sizes


def upload(folder, root):
    fetcher = safeclient.Fetcher()

    def put(path):
        fetcher.upload_file(path, f"{root}{path.relative_to(folder)}")

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(put, folder.glob("*/*"), timeout=600))
