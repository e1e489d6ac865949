"""Samples from class folders and globs."""

# ruff: noqa: E402
import io
import pickle

import pytest

import safeclient
from tests.torch.support import only_together

torch = pytest.importorskip("torch")

from safeclient.torch import ObjectDataset, S3Dataset


def keys_of(dataset, root):
    return [url.removeprefix(root) for url in dataset.urls]


def test_class_folders_give_what_image_folder_gives(root, tmp_path):
    from PIL import Image
    from torchvision.datasets import ImageFolder

    fetcher, own = safeclient.Fetcher(), tmp_path / "own"
    keys = ["dog/1.png", "dog/more/2.PNG", "Zebra/1.png", "cat/1.png", "cat-like/1.png", "é/1.png"]
    for shade, key in enumerate(keys):
        (own / key).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (1, 1), shade).save(own / key, "PNG")
        fetcher.upload_file(own / key, f"{root}train/{key}")
    for key in ["/README.md", "/dog/.DS_Store", "/dog/Thumbs.db", "/.git/HEAD", "-2/cow/1.png"]:
        fetcher.put(f"{root}train{key}", b"other")
    ours = ObjectDataset.from_class_folders(
        f"{root}train", lambda data: Image.open(io.BytesIO(data))
    )
    theirs = ImageFolder(own)
    assert (ours.classes, ours.class_to_idx) == (theirs.classes, theirs.class_to_idx)
    found = [
        sorted((image.convert("L").getpixel((0, 0)), n) for image, n in each)
        for each in (ours, theirs)
    ]
    assert found[0] == found[1]
    assert list(ours.targets) == [label for _, label in ours]


def test_a_validation_set_takes_the_training_sets_classes(scripted):
    scripted.put("val/dog/1", b"")
    dataset = S3Dataset.from_class_folders("s3://bucket/val/", classes=("cat", "dog"), name="val")
    assert pickle.loads(pickle.dumps(dataset))[0] == (b"", 1)
    assert b"safeclient.torch._" not in pickle.dumps(dataset)
    numbered = S3Dataset.from_class_folders("s3://bucket/val/", classes={"dog": 1, "cat": 0})
    assert list(numbered.targets) == [1]
    for classes, words in [
        ({"cat": 1, "dog": 2}, "0, 1, 2"),
        (["cat"], "'dog' is not among"),
        (["dog", "dog"], "twice"),
        ("dog", "a list"),
    ]:
        with pytest.raises(safeclient.InvalidArgumentError, match=words):
            S3Dataset.from_class_folders("s3://bucket/val/", classes=classes)
    with pytest.raises(safeclient.NotFoundError, match="in folders under"):
        S3Dataset.from_class_folders("s3://bucket/val/dog/")


def test_markers_are_left_out_and_empty_samples_are_not(scripted):
    kept = ["a-empty", "a.txt", "a/1", "a/b/1", "c", "c.crc", "my_SUCCESS"]
    markers = ["", "a", "a/", "a_$folder$", "a/b", "_SUCCESS", "a/_SUCCESS", "._SUCCESS.crc"]
    markers += ["a/.1.crc", "_committed_12", "_started_12", "_temporary/0/part-0"]
    markers += ["_delta_log/0", "_metadata"]
    for key in kept + markers:
        scripted.put(f"data/{key}", b"")
    assert keys_of(S3Dataset.from_prefix("s3://bucket/data/"), "s3://bucket/data/") == kept


@pytest.mark.parametrize(
    "glob, expected",
    [
        ("*.jpg", "1.jpg"),
        ("*/*.jpg", "a/2.jpg b/4.jpg"),
        ("**/*.jpg", "1.jpg a/2.jpg a/x/3.jpg b/4.jpg"),
        ("**.png", "b/5.png"),
        ("a/**", "a/2.jpg a/x/3.jpg"),
        ("[!a]/?.{jpg, png}", "b/4.jpg b/5.png"),
    ],
)
def test_a_glob_chooses_below_the_prefix(root, glob, expected):
    for key in ["d/1.jpg", "d/a/2.jpg", "d/a/x/3.jpg", "d/b/4.jpg", "d/b/5.png", "d2/6.jpg"]:
        safeclient.Fetcher().put(root + key, b"x")
    assert (
        keys_of(ObjectDataset.from_prefix(f"{root}d", glob=glob), f"{root}d/") == expected.split()
    )


def test_a_glob_lists_only_where_it_can_match_and_a_misplaced_one_is_explained(scripted):
    scripted.put("d/train/1.jpg", b"x")
    S3Dataset.from_prefix("s3://bucket/d/", glob="train/*.jpg")
    assert [request.query["prefix"] for request in scripted.requests] == ["d/train/"]
    with pytest.raises(safeclient.NotFoundError, match="goes in glob="):
        S3Dataset.from_prefix("s3://bucket/d/*.jpg")


def test_a_wide_prefix_is_listed_in_parallel(scripted, monkeypatch):
    monkeypatch.setattr("safeclient._transfer.listing.PAGE", 10)
    scripted.page_size = 10
    urls = [scripted.put(f"data/{n:04}", b"x") for n in range(500)]
    barrier = only_together(scripted, 5, after=3)  # two pages, and a trial of StartAfter
    assert (list(S3Dataset.from_prefix("s3://bucket/data/").urls), barrier.broken) == (urls, False)


def test_a_doubled_slash_changes_no_label_and_loses_no_sample(scripted, tmp_path):
    for key in "cat/1", "dog/1":
        safeclient.Fetcher().put(f"{tmp_path}/{key}", b"x")
    scripted.put("d//cat/1", b"x"), scripted.put("d/dog/1", b"x")
    for prefix in f"{tmp_path}//", f"file://{tmp_path}//", "s3://bucket/d/":
        dataset = ObjectDataset.from_class_folders(prefix)
        assert (dataset.classes, list(dataset.targets)) == (["cat", "dog"], [0, 1])
