"""A manifest gives one sample for each of its rows, or an error with the line."""

# ruff: noqa: E402
import csv
import gzip
import io
import json
import multiprocessing
import os
import random
import tracemalloc

import pytest

import safeclient
from safeclient._fetcher.requests import Requests
from tests.processes import DEADLINE, in_children
from tests.torch.support import gets

torch = pytest.importorskip("torch")

from safeclient.torch import ObjectDataset, S3Dataset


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
        ("m.csv", b'url,label\n"a,1\nb,2\n', "line 2: a quoted cell does not end"),
        ("m.csv", "url\né\n".encode("utf-16"), "not UTF-8"),
        ("m.csv", b"url\nhttps://host/a?Signature=secret\n", r"line 2: 'https://host/a\?\.\.\.'"),
        ("m.csv", b"url,label\na,1\nb,NaN\n", "'NaN' among its numeric labels"),
        ("m.csv", b"https://host/a?x=1;y&sig=secret\n", r"columns \['https://host/a\?\.\.\.'\]"),
        ("m.jsonl", b'{"url": ["https://host/a?sig=secret"]}', "a list is no URL"),
        ("m.jsonl", b'{"url": "a"}\n{"url": "b", "label": 1}', "line 2: it has a label"),
        ("m.csv", b'url,label\na,1\nb,2\nc,"1,200"\n', "'1,200' among its numeric labels"),
        ("m.jsonl", b'{"url": "a", "label": NaN}', "line 1: it has no label"),
        ("m.csv.gz", b"url\na\n", "cannot be read"),
        ("m.jsonl", b'{"url": "a"}\n{"url": \n', "line 2: JSON Lines"),
        ("m.jsonl", b'{"url": "a"}\n{"other": 1}\n', "line 2: it has no URL"),
        ("m.json", json.dumps([{"url": "a"}]).encode(), "one whole object on each line"),
        ("m.parquet", b"url\na\n" * 9, "cannot be read"),
        ("m.parquet", parquet(url=["a", None]), "row 2"),
        ("m.csv", b"url;label\na;0,5\nb;1.234,25\n", "line 2: its label '0,5' can be read two"),
        ("m.csv", b"url;label\na;3\nb;1.500\n", "line 3: its label '1.500' can be read two"),
        ("m.jsonl", b'{"url": "a", "url": "b"}', "line 1: it has 'url' twice"),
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


@pytest.fixture
def rows_of(tmp_path):
    """The keys and labels that a manifest gives."""

    class Echo(safeclient.S3Fetcher):
        def get(self, url):
            return url.removeprefix("s3://bucket/")

    def read(name, data, **arguments):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        path, root = tmp_path / name, "s3://bucket"
        return list(S3Dataset.from_manifest(path, None, fetcher, root=root, **arguments))

    fetcher = Echo(endpoint_url="http://127.0.0.1:9", anonymous=True)
    return read


SENTENCES = [
    "One.",
    '"It was late.',
    "Three.",
    'So we left."',
    '"No," she said.',
    '"Yes."',
    '5" nail',
]


@pytest.mark.parametrize("sentences", [SENTENCES, SENTENCES[:4], SENTENCES[:2]])
@pytest.mark.parametrize("ending", ["", ".mp3"])
@pytest.mark.parametrize("row", ["{}\t{}\n", "7\t{}\t{}\t\r\n"])
def test_quotation_marks_in_a_tsv_such_as_common_voices_are_text(rows_of, sentences, ending, row):
    expected = [(f"k{n}{ending}", text) for n, text in enumerate(sentences)]
    text = "".join(row.format(*each) for each in [("path", "sentence"), *expected])
    assert rows_of("m.tsv", text) == [key for key, _ in expected]
    assert rows_of("m.tsv", text, label_column="sentence") == expected


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONNUMERIC])
@pytest.mark.parametrize("delimiter", "\t,;")
@pytest.mark.parametrize("label", ['say "hi"', '"all"', "a\tb", "two\nlines", "a, b\n\nc, d", '"'])
def test_cells_that_pandas_quoted_are_unquoted(rows_of, quoting, delimiter, label):
    import pandas

    expected = [("a.jpg", "plain"), ("b.jpg", label), ('c "1".jpg', "last")]
    for rows in expected, expected[:2]:
        table = pandas.DataFrame(rows, columns=["path", "label"])
        assert rows_of("m.tsv", table.to_csv(sep=delimiter, quoting=quoting)) == rows


@pytest.mark.parametrize(
    "text, line, if_quoted, if_not",
    [
        ('path\tlabel\na\tb\nc\t"d"\n', 3, [("a", "b"), ("c", "d")], [("a", "b"), ("c", '"d"')]),
        ('path,label\na,"b\nc,d"\n', 2, [("a", "b\nc,d")], [("a", '"b'), ("c", 'd"')]),
        (
            'path\tlabel\na.jpg\t"b\nc\td"\n',
            2,
            [("a.jpg", "b\nc\td")],
            [("a.jpg", '"b'), ("c", 'd"')],
        ),
    ],
)
def test_what_can_be_read_two_ways_is_an_error_that_gives_the_argument(
    rows_of, text, line, if_quoted, if_not
):
    with pytest.raises(safeclient.InvalidArgumentError, match=f"line {line}: .*two ways.*quoted=T"):
        rows_of("m.txt", text)
    assert rows_of("m.txt", text, quoted=True) == if_quoted
    assert rows_of("m.txt", text, quoted=False) == if_not


@pytest.mark.parametrize("is_quoted", [False, True])
def test_random_tsvs_of_both_kinds_lose_no_row(rows_of, is_quoted):
    chance, refused = random.Random(0), 0
    pieces = ["a", "b c", '"', '"', ",", *(["\t", "\n"] if is_quoted else [])]
    for _ in range(300):
        texts = ["".join(chance.choices(pieces, k=chance.randint(1, 4))) for _ in range(4)]
        rows = [[f"{n}.mp3", text, str(n)] for n, text in enumerate(texts)]
        order = chance.sample(range(3), 3)
        table = [[row[at] for at in order] for row in [["path", "text", "label"], *rows]]
        file = io.StringIO()
        if is_quoted:
            csv.writer(file, delimiter="\t").writerows(table)
        else:
            file.writelines("\t".join(row) + "\n" for row in table)
        try:
            found = rows_of("m.tsv", file.getvalue())
        except safeclient.InvalidArgumentError as error:
            assert "quoted=" in str(error), table
            found, refused = rows_of("m.tsv", file.getvalue(), quoted=is_quoted), refused + 1
        assert found == [(f"{n}.mp3", n) for n in range(4)], table
    assert refused < 30


TITLES = [
    "Training set\n\n",
    "Images, version 1.2,\n,\n",
    "Image\n",
    "train.csv\n",
    "File,train.csv\nExported,2024-01-02\n",
    '# columns: id, path, label\n# "as is\n',
    '"Cats; dogs"\nSource: https://example.org/pets\n',
    "# a comment\n" * 1000,
]


@pytest.mark.parametrize("title", TITLES, ids=range(len(TITLES)))
@pytest.mark.parametrize("delimiter", "\t,;|")
def test_a_title_or_comments_above_the_header_are_skipped(rows_of, title, delimiter):
    table = "path,label\na.jpg,1\nb.jpg,0\n".replace(",", delimiter)
    assert rows_of("m.csv", title + table) == [("a.jpg", 1), ("b.jpg", 0)]


@pytest.mark.parametrize(
    "name, text, expected",
    [
        ("m.txt", "# made by find\n#1.jpg\nb.jpg\n", ["#1.jpg", "b.jpg"]),
        ("m.txt", "# key, class\na b.jpg 1\n", [("a b.jpg", 1)]),
        ("m.txt", "\ufeffa.jpg\n\ufeffb.jpg\n\ufeff", ["a.jpg", "b.jpg"]),
        ("m.csv", "path\nREADME\na.jpg\nLICENSE\nb.jpg\n", ["README", "a.jpg", "LICENSE", "b.jpg"]),
        ("m.csv", "path\nnone\nmean\nyes\n", ["none", "mean", "yes"]),
        ("m.csv", "path,label\n1,total\n2,sum\n", [("1", "total"), ("2", "sum")]),
        ("m.csv", "path,label\nlabel,a\ntag,b\n", [("label", "a"), ("tag", "b")]),
        ("m.csv", "path,label\nREADME,doc\na.md,doc\n", [("README", "doc"), ("a.md", "doc")]),
        ("m.csv", "Manifest\npath\na.jpg\n", ["a.jpg"]),
        ("m.csv", "#,path,label\n1,a.jpg,image\n", [("a.jpg", "image")]),
        ("m.csv", 'path,label,"Notes\n(optional)"\n"a.jpg" ,1,x\n', [("a.jpg", 1)]),
        ("m.csv", "path\ntotal.jpg\ntotal/1\n./Total\n", ["total.jpg", "total/1", "Total"]),
        ("m.jsonl", '# pets\n{"url": "a", "label": {"url": "[["}}\n', [("a", {"url": "[["})]),
    ],
)
def test_samples_are_not_taken_for_something_else(rows_of, name, text, expected):
    assert rows_of(name, text) == expected


@pytest.mark.parametrize(
    "name, text, line",
    [
        ("m.csv", "path,label\na,1\nb,2\nTotal,3\n", 4),
        ("m.csv", "path,label\na.jpg,1\nGRAND TOTAL:,3\nb.jpg,2\n", 3),
        ("m.csv", "path,label\na.jpg,1\nb.jpg,2\n\nYhteensä,3\n", 5),
        ("m.csv", "id,path,label\n1,a.jpg,1\n2,b.jpg,2\nTotal,2,3\n", 4),
        ("m.csv", "path,label\na.jpg,x\npath,label\nb.jpg,y\n", 3),
        ("m.csv", "a.jpg,1\npath,label\nb.jpg,2\nc.jpg,2\n", 1),
        ("m.csv", "path,label\na.jpg,1\nb.jpg,2\nEnd of report\n", 4),
        ("m.csv", "\ufeffpath,label\na.jpg,x\n\ufeffpath,label\nb.jpg,y\n", 3),
        ("m.csv", '\ufeff"path",label\na.jpg,x\n\ufeff"path",label\nb.jpg,y\n', 3),
        ("m.csv", "path,label\nfirst,max\na.jpg,x\nb.jpg,y\n", 2),
        ("m.csv", "path,label\nstring,text\nimg1,x\nimg2,y\n", 2),
        ("m.csv", "path,label\n----,-----\na.jpg,x\nb.jpg,y\n", 2),
        ("m.csv", "path,label\na.jpg,1\n#N/A,1\nb.jpg,2\n", 3),
        ("m.csv", "path,label\na,1\n#DIV/0!,1\nb,2\n", 3),
        ("m.csv", "path,label\na.jpg,1\nnan,1\nb.jpg,2\n", 3),
        ("m.csv", "path,label\na.jpg,1\nb.jpg,2\nAvg.,1.5\n", 4),
        ("m.csv", "path,label\na.jpg,1\nb.jpg,2\nDurchschn.,1.5\n", 4),
        ("m.csv", "path,label\nimg1,1\nimg2,2\nYhteensä,3\n", 4),
        ("m.csv", "id,path,label\n1,a.jpg,1\nTotal,1,1\n2,b.jpg,2\n", 3),
        ("m.csv", "kind,path,label\ncat,img1,1\ncat Total,1,1\ndog,img2,2\n", 3),
        ("m.txt", "a.jpg\n# b.jpg\nc.jpg\n", 2),
        ("m.txt", "a.jpg 1\nb.jpg 2\nTotal 3\n", 3),
        ("m.jsonl", '{"url": "a"}\n{"url": "b"}\n{"url": "Total"}\n', 3),
    ],
)
def test_a_row_that_is_no_sample_is_an_error_that_gives_the_argument(rows_of, name, text, line):
    words = rf"line {line}: .*skip_lines=\[{line}\]"
    with pytest.raises(safeclient.InvalidArgumentError, match=words):
        rows_of(name, text)
    assert len(rows_of(name, text, skip_lines=[line])) == 2


@pytest.mark.parametrize(
    "text",
    [
        "k0,cat\nk1,image\nk2,dog\n",
        "a.jpg,cat\nb.jpg,image\nc.jpg,dog\n",
        "k0\nfile\nk2\n",
        "a.jpg\nfile\nc.jpg\n",
        "path,text\nk0,x\npath,label\nk1,1\n",
    ],
)
def test_rows_above_a_word_such_as_image_are_not_dropped_as_a_title(rows_of, text):
    with pytest.raises(safeclient.InvalidArgumentError):
        rows_of("m.csv", text)


@pytest.mark.parametrize("label", ["key", "video", "label"])
@pytest.mark.parametrize("key", ["a/{}.jpg", "n00{}", "{}"])
@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize("header", ["", "path,kind\n"])
def test_a_label_such_as_video_does_not_make_its_row_a_header(rows_of, label, key, place, header):
    rows = [(key.format(n), label if n == place else "dog") for n in range(3)]
    text = header + "".join(f"{key},{label}\n" for key, label in rows)
    assert rows_of("m.csv", text, url_column=0, label_column=1) == rows


def test_a_first_row_that_may_be_a_header_is_an_error(rows_of):
    columns = {"url_column": 0, "label_column": 1}
    with pytest.raises(safeclient.InvalidArgumentError, match=r"line 1: .*header or a sample"):
        rows_of("m.csv", "intro,video\nsong,sound\n", **columns)
    assert len(rows_of("m.csv", "./intro,video\nsong,sound\n", **columns)) == 2
    assert rows_of("m.csv", "clip,video\nn1,x\n", **columns) == [("n1", "x")]
    with pytest.raises(safeclient.InvalidArgumentError, match="url_column"):
        rows_of("m.csv", "a.jpg,key\nb.jpg,lock\n")


@pytest.mark.parametrize(
    "text",
    [
        "path,label\na.jpg,cat\nlabel,path\ndog,b.jpg\n",
        "path,text\na.jpg,cat\nText,Path\ndog,b.jpg\n",
        "path,label,split\na.jpg,cat,test\npath,split,label\nb.jpg,test,dog\n",
    ],
)
def test_a_second_header_in_another_order_is_not_to_be_skipped(rows_of, text):
    with pytest.raises(safeclient.InvalidArgumentError, match=r"line 3: .*another order") as caught:
        rows_of("m.csv", text)
    assert "skip_lines" not in str(caught.value)


def zstd_parquet(keys):
    import pyarrow.parquet

    table = pyarrow.table({"url": keys(pyarrow)})
    pyarrow.parquet.write_table(table, file := io.BytesIO(), compression="zstd")
    return file.getvalue()


TOO_MUCH = {
    "endless.csv": (lambda: b"url\n" + b"a" * 40_000_000, "line 2: .*limit of 16 MiB"),
    "endless.jsonl": (lambda: b"a" * 40_000_000, "line 1: .*limit of 16 MiB"),
    "open.csv": (lambda: b'url,a\n"' + (b"a" * 9999 + b"\n") * 4000, "line 2: a quoted cell"),
    "line.csv.gz": (lambda: gzip.compress(b"a" * 2**22) * 1024, "500 times"),
    "rows.txt.gz": (lambda: gzip.compress(b"a.b\n" * 2**20) * 1024, "500 times"),
    "blank.jsonl.gz": (lambda: gzip.compress(b"\n" * 2**22) * 1024, "500 times"),
    "deep.jsonl": (lambda: b'{"url": "a", "x": ' + b"[" * 100_000, "line 1: .*100 levels"),
    "rows.parquet": (lambda: zstd_parquet(lambda pa: pa.repeat("a.b", 3_000_000)), "rows to a"),
    "cell.parquet": (lambda: zstd_parquet(lambda pa: ["a" * 20_000_000]), "5,000 times"),
}


@pytest.mark.parametrize("name", TOO_MUCH)
def test_endless_lines_bombs_and_deep_json_are_refused_at_a_limit(rows_of, name):
    make, words = TOO_MUCH[name]
    data = make()
    tracemalloc.start()
    try:
        with pytest.raises(safeclient.InvalidArgumentError, match=words):
            rows_of(name, data)
        assert tracemalloc.get_traced_memory()[1] < 128 * 2**20
    finally:
        tracemalloc.stop()


def test_labels_and_lines_stay_with_their_rows_in_a_long_manifest(rows_of):
    text = "path,label\n" + "".join(f"{n}.jpg,{n % 7}\n" for n in range(20_000))
    found = rows_of("m.csv.gz", gzip.compress(text.encode()))
    assert found == [(f"{n}.jpg", n % 7) for n in range(20_000)]
    for last, words in [(b"a.jpg,?\n", "among its numeric"), (b"\xe9.jpg,1\n", "not UTF-8")]:
        with pytest.raises(safeclient.InvalidArgumentError, match=f"line 20002: .*{words}"):
            rows_of("m.csv", text.encode() + last)


def test_a_manifest_is_read_once_and_never_from_the_cache(scripted, tmp_path):
    fetcher = safeclient.S3Fetcher(cache=safeclient.Cache(tmp_path, "1mb", revalidate_after=None))
    fetcher.get(url := scripted.put("m.csv", b"path,label\nold.jpg,cat\n"))
    scripted.put("m.csv", b"path,label\nnew.jpg,dog\n")
    scripted.forget()
    dataset = S3Dataset.from_manifest(url, fetcher=fetcher, classes=True, name="once")
    assert (list(dataset.urls), dataset.classes) == (["s3://bucket/new.jpg"], ["dog"])
    assert gets(scripted) == {"m.csv": 1}


def test_the_ranks_of_a_node_read_a_named_manifest_once(scripted):
    url = scripted.put("m.csv", b"path,label\na.jpg,dog\nb.jpg,cat\n")
    fork = multiprocessing.get_context("fork")
    barrier, two_are_done = fork.Barrier(3), fork.Barrier(3)

    def build():
        rank = barrier.wait(DEADLINE)
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="3")
        if rank == 2:
            two_are_done.wait(DEADLINE)
        dataset = S3Dataset.from_manifest(url, classes=True, name="ranks")
        if rank != 2:
            two_are_done.wait(DEADLINE)
        barrier.wait(DEADLINE)  # the builder keeps its lists until all have them
        return len(dataset), dataset.classes, list(dataset.targets)

    assert in_children(3, build) == [(2, ["cat", "dog"], [1, 0])] * 3
    assert gets(scripted) == {"m.csv": 1}


@pytest.mark.parametrize("key", ["train/{}.jpg", "s3://bucket/train/{}.jpg"])
def test_a_manifest_is_read_once_and_its_plain_keys_are_not_parsed_one_by_one(
    scripted, monkeypatch, key
):
    rows = "".join(f"{key.format(number)},{number % 7}\n" for number in range(20_000))
    url = scripted.put("m.csv", text := f"path,label\n{rows}".encode())
    parsed, parse = [], Requests.parse
    monkeypatch.setattr(
        Requests, "parse", lambda *given, **named: parsed.append(1) or parse(*given, **named)
    )
    before = safeclient.job_stats()
    dataset = S3Dataset.from_manifest(url)
    assert list(dataset.urls) == [f"s3://bucket/train/{number}.jpg" for number in range(20_000)]
    assert safeclient.job_stats().since(before).bytes == len(text)
    assert len(parsed) < 10


@pytest.mark.parametrize(
    "root, key",
    [
        ("s3://bucket/" + "d" * 1000, "a" * 30 + ".jpg"),
        ("s3://bucket", "a" * 1030 + ".jpg"),
        ("s3://bucket", f"s3://{'b' * 256}/a.jpg"),
        ("az://container", "d/a.jpg."),
        ("az://container", "d/../a.jpg"),
        ("hf://datasets", "owner/name"),
    ],
    ids=lambda text: text[:16],
)
def test_a_key_that_its_store_refuses_is_an_error_among_good_ones(tmp_path, monkeypatch, root, key):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    (tmp_path / "m.csv").write_text(f"path\no/n/1.jpg\n{key}\no/n/2.jpg\n")
    with pytest.raises(safeclient.InvalidArgumentError, match="line 3"):
        ObjectDataset.from_manifest(tmp_path / "m.csv", root=root)
