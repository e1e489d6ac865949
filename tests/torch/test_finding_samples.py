"""Samples from class folders, globs and manifests."""

# ruff: noqa: E402
import gzip
import io
import json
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
    for classes, words in [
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


def parquet(**columns):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), row_group_size=1)
    return file.getvalue()


LINES = '{"Path": "a,1.jpg", "label": 3}\r\n\r\n{"label": 0, "Path": "s3://bucket/d/é.jpg"}'
MANIFESTS = {
    "plain.csv": 'url,label\n"s3://bucket/d/a,1.jpg",3\ns3://bucket/d/é.jpg,0\n',
    "excel.CSV": "\ufeffFile Name;Label\r\na,1.jpg;3\r\né.jpg;0\r\n;\r\n",
    "typed.csv": '\n key , label \n "a,1.jpg", 3 \n\n./é.jpg , 0',
    "pandas.csv": ',image_path,label\n0,"a,1.jpg",3\n1,é.jpg,0\n',
    "old-mac.tsv": "path\tclass\ra,1.jpg\t3\ré.jpg\t0\r",
    "sep.csv": "sep=;\r\nimage.path;label;other\r\n../d/a,1.jpg;3;"
    + "x" * 200_000
    + "\r\n.\\é.jpg;0;\r\n",
    "lines.jsonl": "\ufeff" + LINES,
    "spark.json.gz": gzip.compress(LINES.encode()),
    "table.parquet": parquet(size=[1, 2], label=[3, 0], uri=["a,1.jpg", "é.jpg"]),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_is_read_as_people_save_it(scripted, tmp_path, name):
    data = MANIFESTS[name].encode() if isinstance(MANIFESTS[name], str) else MANIFESTS[name]
    scripted.put("d/a,1.jpg", b"A"), scripted.put("d/é.jpg", b"B")
    (tmp_path / name).write_bytes(data)
    remote = S3Dataset.from_manifest(scripted.put(f"d/{name}", data), name="train")
    local = S3Dataset.from_manifest(tmp_path / name, root="s3://bucket/d/")
    assert repr(list(remote)) == repr(list(local)) == repr([(b"A", 3), (b"B", 0)])


@pytest.mark.parametrize(
    "text, arguments, labels",
    [
        ("a.jpg\nb.jpg\n", {}, None),
        ("a.jpg 3\nb.jpg 0\n", {}, [3, 0]),
        ("url,y\na.jpg,TRUE\nb.jpg,false\n", {"url_column": 0, "label_column": 1}, [True, False]),
        ("url,label\na.jpg,1.10\nb.jpg,1.1\n", {"classes": True}, [1, 0]),
        ("a.jpg,1\nb.jpg,2.5\n", {"url_column": 0, "label_column": 1}, [1.0, 2.5]),
        ("url,label\na.jpg,007\nb.jpg,12\n", {}, ["007", "12"]),
        ("url,label\na.jpg,1\nb.jpg,2\n", {"label_column": False}, None),
        (
            'x,Text\na.jpg,"two\nlines"\nb.jpg,b\n',
            {"url_column": "X", "label_column": "text"},
            ["two\nlines", "b"],
        ),
        ("url,label\na.jpg,dog\nb.jpg,cat\n", {"classes": True}, [1, 0]),
        ("url,label\na.jpg,5\nb.jpg,7\n", {"classes": ["1", "7", "5"]}, [2, 1]),
    ],
)
def test_columns_and_labels_of_a_manifest_beside_its_files(tmp_path, text, arguments, labels):
    (tmp_path / "a.jpg").write_text("a"), (tmp_path / "b.jpg").write_text("b")
    (tmp_path / "list.txt").write_text(text)
    items = list(ObjectDataset.from_manifest(tmp_path / "list.txt", **arguments))
    assert repr(items) == repr(
        list(zip([b"a", b"b"], labels, strict=True)) if labels else [b"a", b"b"]
    )


@pytest.mark.parametrize(
    "name, data, words",
    [
        ("m.csv", b"", "holds no samples"),
        ("m.csv", b"url,label\n", "holds no samples"),
        ("m.csv", b"a.jpg,1\nb.jpg,2\n", "url_column"),
        ("m.csv", b"url,path\na,b\n", "choose one with url_column"),
        ("m.csv", b"url,label\na,1\n\nb,\n", "line 4: it has no label"),
        ("m.csv", b"url,label\na,1,2\n", "line 2: it has 3 columns"),
        ("m.csv", b'url,label\n"a,1\nb,2\n', "cannot be read"),
        ("m.csv", "url\né\n".encode("utf-16"), "not UTF-8"),
        ("m.csv", b"url\nhttps://host/a?Signature=secret\n", r"line 2: 'https://host/a\?\.\.\.'"),
        ("m.csv", b"url,label\na,1\nb,NaN\n", "'NaN' among its numeric labels"),
        ("m.csv", b"https://host/a?x=1;y&sig=secret\n", r"columns \['https://host/a\?\.\.\.'\]"),
        ("m.jsonl", b'{"url": ["https://host/a?sig=secret"]}', "a list is no URL"),
        ("m.jsonl", b'{"url": "a"}\n{"url": "b", "label": 1}', "line 2 has a label"),
        ("m.csv", b'url,label\na,1\nb,2\nc,"1,200"\n', "'1,200' among its numeric labels"),
        ("m.jsonl", b'{"url": "a", "label": NaN}', "line 1: it has no label"),
        ("m.csv.gz", b"url\na\n", "cannot be read"),
        ("m.jsonl", b'{"url": "a"}\n{"url": \n', "line 2: JSON Lines"),
        ("m.jsonl", b'{"url": "a"}\n{"other": 1}\n', "line 2: it has no URL"),
        ("m.json", json.dumps([{"url": "a"}]).encode(), "one whole object on each line"),
        ("m.parquet", b"url\na\n" * 9, "cannot be read"),
        ("m.parquet", parquet(url=["a", None]), "row 2"),
        ("m.xlsx", b"", "ends in .csv"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_manifest_is_explained(scripted, name, data, words):
    with pytest.raises(safeclient.InvalidArgumentError, match=words) as caught:
        S3Dataset.from_manifest(scripted.put(name, data))
    assert name in str(caught.value)


def test_keys_in_a_local_manifest_need_a_root(tmp_path):
    (tmp_path / "m.csv").write_text("key\na.jpg\n")
    with pytest.raises(safeclient.InvalidArgumentError, match="pass the root="):
        S3Dataset.from_manifest(tmp_path / "m.csv")
    with pytest.raises(safeclient.NotFoundError, match=r"absent\.csv"):
        S3Dataset.from_manifest(tmp_path / "absent.csv")


def test_a_wide_prefix_is_listed_in_parallel(scripted, monkeypatch):
    monkeypatch.setattr("safeclient._transfer.listing.PAGE", 10)
    scripted.page_size = 10
    urls = [scripted.put(f"data/{n:04}", b"x") for n in range(500)]
    barrier = only_together(scripted, 5, after=2)
    assert (list(S3Dataset.from_prefix("s3://bucket/data/").urls), barrier.broken) == (urls, False)
