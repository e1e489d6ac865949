"""Two of Ceph's tenants, each with a bucket of the same name."""

import pytest

import safeclient
from testbed.ceph import TENANTS
from testbed.servers import new_bucket_name

pytestmark = pytest.mark.long


@pytest.fixture
def name(ceph, set_variables):
    """Of a bucket in each tenant, whose object `key` holds the tenant's name."""
    set_variables(ceph.settings())
    name = new_bucket_name()
    for tenant, keys in TENANTS.items():
        ceph.new_root_of(tenant, name)
        ceph.new_client(keys).put_object(Bucket=name, Key="key", Body=tenant.encode())
    return name


def fetcher_of(tenant, **options):
    access, secret = TENANTS[tenant]
    return safeclient.Fetcher(aws_access_key_id=access, aws_secret_access_key=secret, **options)


@pytest.mark.parametrize("direct", [True, False], ids=["direct", "botocore"])
def test_a_url_names_the_tenant(name, direct, tmp_path):
    fetcher = safeclient.Fetcher(direct=direct, cache=safeclient.Cache(tmp_path, "10mb"))
    red, blue = f"s3://red:{name}/", f"s3://blue:{name}/"
    assert [fetcher.get(f"{root}key") for root in (red, blue) * 2] == [b"red", b"blue"] * 2
    assert [info.url for info in fetcher.list(blue)] == [f"{blue}key"]


def test_a_copy_between_buckets_of_one_name_arrives_in_the_right_one(name):
    fetcher, red, blue = safeclient.Fetcher(), f"s3://red:{name}/", f"s3://blue:{name}/"
    fetcher.copy(f"{red}key", f"{blue}copy")
    assert [info.url for info in fetcher.list(red)] == [f"{red}key"]
    assert fetcher.get(f"{blue}copy") == b"red"


def test_one_tenant_is_denied_the_others_bucket_also_from_the_cache(name, tmp_path):
    cache, url = safeclient.Cache(tmp_path, "10mb"), f"s3://red:{name}/key"
    assert fetcher_of("red", cache=cache).get(url) == b"red"
    with pytest.raises(safeclient.AccessDeniedError):
        fetcher_of("blue", cache=cache).get(url)


@pytest.mark.parametrize("has_namespaces", [False, True])
def test_a_shared_cache_gives_each_tenant_its_own_bytes(name, has_namespaces, tmp_path):
    cache = safeclient.Cache(tmp_path, "10mb")
    for tenant in [*TENANTS] * 2:
        fetcher = fetcher_of(
            tenant, cache=cache, cache_namespace=tenant if has_namespaces else None
        )
        assert fetcher.get(f"s3://{name}/key") == tenant.encode()
    assert cache.stats().misses == (2 if has_namespaces else 4)
