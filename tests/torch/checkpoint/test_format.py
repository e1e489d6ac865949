"""torch's own format, the checksums beside it, and what a load fetches."""

import io
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard

import safeclient
from safeclient._cli.main import main
from safeclient.torch import CheckpointReader, CheckpointWriter, latest_checkpoint
from safeclient.torch._checkpoint import side_file
from testbed import faults
from tests.torch.checkpoint import features
from tests.torch.checkpoint.support import (
    URL,
    failure_of,
    files,
    kinds,
    load,
    on_ranks,
    save,
    state,
)

HERE = Path(__file__).parent


def odd_state(seed):
    torch.manual_seed(seed)
    return {
        "large": torch.rand(3 * 2**20),
        "view": torch.rand(1000, 1000)[5:7, ::100],
        "turned": torch.rand(3, 4).T,
        "empty": torch.rand(0, 3),
        "scalar": torch.rand(()),
        "half": torch.rand(5).bfloat16(),
        "parameter": torch.nn.Parameter(torch.rand(2)),
        "nested": [{"flags": torch.rand(9) > 0.5}],
        "plain": {"text": f"é{seed}", "none": None, "set": {seed}},
    }


def check_loads(reader):
    loaded, expected = odd_state(1), odd_state(0)
    dcp.load(loaded, storage_reader=reader)
    assert loaded.pop("plain") == expected.pop("plain")
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


def test_the_stock_reader_loads_ours(bucket, new_fetcher, tmp_path):
    dcp.save(odd_state(0), storage_writer=CheckpointWriter(bucket.url("a b/"), new_fetcher()))
    check_loads(CheckpointReader(bucket.url("a b"), new_fetcher()))
    assert main(["get", bucket.url("a b/"), str(tmp_path)]) == 0
    check_loads(dcp.FileSystemReader(tmp_path))
    assert (
        sum(path.stat().st_size for path in tmp_path.iterdir()) < 12.1 * 2**20
    )  # views are cut out


def check_the_stock_writers(bucket, tmp_path, **options):
    dcp.save(odd_state(0), storage_writer=dcp.FileSystemWriter(tmp_path, **options))
    for path in sorted(tmp_path.iterdir(), reverse=True):  # the metadata last, as it was written
        bucket.put(f"run/stock/{path.name}", path.read_bytes())
    check_loads(CheckpointReader(url := bucket.url("run/stock")))
    assert latest_checkpoint(bucket.url("run")) == url
    save(2, url)
    assert len(list(safeclient.S3Fetcher().list(url))) == 3  # the stock writer's files are gone


@pytest.mark.parametrize("options", [{}, {"single_file_per_rank": False}])
def test_we_load_the_stock_writers(bucket, tmp_path, options):
    check_the_stock_writers(bucket, tmp_path, **options)


@features.needs_extensions
def test_we_load_what_the_stock_writer_has_transformed(bucket, tmp_path, monkeypatch):
    from torch.distributed.checkpoint._extension import ExtensionRegistry, StreamTransformExtension

    class Reversed(StreamTransformExtension):
        """Stands for compression, which needs a package of its own."""

        registry_name = staticmethod(lambda: "test.reversed")
        from_descriptor = staticmethod(lambda version: Reversed())

        def get_descriptor(self):
            return "test.reversed/1"

        def transform_to(self, output):
            class Holding(io.BytesIO):
                def close(self):
                    if not self.closed:
                        output.write(self.getvalue()[::-1])
                    super().close()

            return Holding()

        def transform_from(self, input):
            return io.BytesIO(input.read()[::-1])

    monkeypatch.setattr(ExtensionRegistry, "from_descriptor_list", lambda self, names: [Reversed()])
    check_the_stock_writers(bucket, tmp_path, _extensions=[Reversed()])


def test_a_flipped_byte_in_any_file_is_an_integrity_error(scripted, no_pauses):
    places = {place.offset: index.fqn for index, place in save(1).storage_data.items()}
    assert kinds(scripted) == ["checksums", "distcp", "metadata"]
    for name in files(scripted):
        stored = scripted.objects["bucket", key := f"run/last/{name}"]
        for at in range(0, len(stored.data), len(stored.data) // 25):
            damaged = bytearray(stored.data)
            damaged[at] ^= 1
            scripted.put(key, damaged)
            error = failure_of(load)
            assert isinstance(error, safeclient.IntegrityError), (name, at)
            assert error.url == f"{URL}/{name}"
            if name.endswith("distcp"):
                assert repr(places[max(each for each in places if each <= at)]) in str(error)
        scripted.put(key, stored.data[:-9])
        assert isinstance(failure_of(load), safeclient.IntegrityError)
        scripted.objects["bucket", key] = stored
    assert load() == 1


def test_a_byte_that_flips_on_the_way_is_fetched_again(scripted):
    save(1)
    scripted.then(None, None, faults.flip_byte(100))
    assert load() == 1


def test_a_lost_side_file_gives_a_warning_and_a_newer_one_an_error(scripted, monkeypatch, caplog):
    with monkeypatch.context() as later:
        later.setattr(side_file, "VERSION", 2)
        save(1)
    assert "format version 2" in str(failure_of(load))
    safeclient.S3Fetcher().delete(f"{URL}/{n}" for n in files(scripted) if "checksums" in n)
    assert load() == 1
    assert "loaded unverified" in caplog.text


@pytest.mark.parametrize("name", ["together", "each-rank"])
def test_a_version_1_checkpoint_still_loads_and_is_verified(scripted, name):
    for path in (HERE / "version-1" / name).iterdir():
        scripted.put(f"run/last/{path.name}", path.read_bytes())
    assert (latest_checkpoint("s3://bucket/run"), load()) == (URL, 7)
    scripted.always(
        lambda request, reply: "distcp" in request.key and faults.flip_byte(70)(request, reply)
    )
    assert isinstance(failure_of(load), safeclient.IntegrityError)


def test_a_pickled_writer_and_reader_still_work(scripted):
    writer, reader = pickle.loads((HERE / "version-1/storage.pickle").read_bytes())
    assert (writer.checkpoint_id, reader.checkpoint_id, writer.overwrite) == (URL, URL, False)
    options = writer._folder.fetcher._writes.defaults
    assert (options.kms_key_id, options.tags) == ("key", {"team": "a"})
    fresh = CheckpointWriter(URL), CheckpointReader(URL)
    dcp.save(state(1), storage_writer=fresh[0])
    load(reader=fresh[1])
    assert b"safeclient._" not in (data := pickle.dumps(fresh))
    assert load(reader=pickle.loads(data)[1]) == 1


def test_a_partial_load_fetches_only_what_it_needs(scripted):
    whole, fetcher = {f"t{n}": torch.full((25_000,), n) for n in range(40)}, safeclient.S3Fetcher()
    dcp.save(whole, storage_writer=CheckpointWriter(URL))
    wanted = {f"t{n}": torch.zeros(25_000, dtype=torch.long) for n in [30, 3, 4, 6]}
    dcp.load(wanted, storage_reader=CheckpointReader(URL, fetcher))
    assert all(torch.equal(tensor, whole[name]) for name, tensor in wanted.items())
    assert fetcher.stats().bytes < 4 * 200_000 * 1.03
    assert fetcher.stats().requests == 2 + 3


def test_a_failure_to_read_the_metadata_keeps_its_type(scripted):
    assert isinstance(failure_of(load), safeclient.NotFoundError)
    with pytest.raises(safeclient.NotFoundError, match="no complete checkpoint"):
        CheckpointReader(URL).read_metadata()
    save(1)
    assert set(CheckpointReader(URL).read_metadata().state_dict_metadata) == {
        "sharded",
        "model.bias",
        "step",
    }
    scripted.always(faults.error(403, "AccessDenied"))
    assert isinstance(failure_of(load), safeclient.AccessDeniedError)


def test_a_stock_checkpoint_that_is_saved_over_is_never_mixed(scripted, tmp_path):
    whole = {f"t{n}": torch.zeros(2**20) for n in range(2)}
    dcp.save(whole, storage_writer=dcp.FileSystemWriter(tmp_path))
    for path in tmp_path.iterdir():
        scripted.put(f"run/last/{path.name}", path.read_bytes())
    scripted.then(None, faults.header("ETag", '"an earlier one"'))
    error = failure_of(dcp.load, whole, storage_reader=CheckpointReader(URL))
    assert isinstance(error, safeclient.ObjectChangedError)


@features.with_and_without_collectives
def test_another_number_of_ranks_loads_it(scripted, collectives):
    on_ranks(2, lambda: save(1, use_collectives=collectives) and None)
    assert [load(), *on_ranks(2, load), *on_ranks(3, load)] == [1] * 6


@features.needs_use_collectives
def test_without_collectives_each_rank_gets_its_own_back_also_from_the_stock_reader(
    scripted, tmp_path
):
    def save_own():
        own = {"rank": torch.tensor(torch.distributed.get_rank())}
        dcp.save(own, storage_writer=CheckpointWriter(URL), use_collectives=False)
        dcp.save(own, checkpoint_id=tmp_path / "stock", use_collectives=False)

    def load_own():
        readers = [
            CheckpointReader(URL),
            dcp.FileSystemReader(tmp_path / "ours"),
            CheckpointReader("s3://bucket/stock"),
        ]
        for reader in readers:
            dcp.load(own := {"rank": torch.tensor(-1)}, storage_reader=reader)
            assert own["rank"] == torch.distributed.get_rank(), reader

    on_ranks(2, save_own)
    assert (
        main(["get", URL, f"{tmp_path}/ours"])
        == main(["put", f"{tmp_path}/stock", "s3://bucket/stock"])
        == 0
    )
    on_ranks(2, load_own)


@features.needs_use_collectives
def test_shards_that_no_rank_gives_are_an_error(scripted, tmp_path):
    def save_both():
        save(1, use_collectives=False)
        dcp.save(state(1), checkpoint_id=tmp_path, use_collectives=False)

    def load_both():
        turned = state(0)
        turned["sharded"] = turned["sharded"].redistribute(placements=[Shard(1)])
        errors = [failure_of(dcp.load, turned, storage_reader=CheckpointReader(URL))]
        return [str(each) for each in [*errors, failure_of(load, "s3://bucket/stock")]]

    on_ranks(2, save_both)
    for path in tmp_path.glob("__0*"):
        scripted.put(f"stock/{path.name}", path.read_bytes())
    assert all("lacks part of" in error for errors in on_ranks(2, load_both) for error in errors)
