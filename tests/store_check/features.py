"""What a store does by itself. Each answer comes from what is stored afterwards."""

from safeclient._concurrency.wait import block_on
from safeclient._fetcher.base import requests_of
from safeclient._transfer import download

CONTRACT = "Passes the contract suite"
_IN_TWO_PARTS = 5 * 2**20 + 1


def creates_only(place):
    is_new = place.put("once", b"first", create_only=True)
    place.put("once", b"second", create_only=True)
    return is_new and place.fetcher.get(f"{place.root}once") == b"first"


def creates_only_in_parts(place):
    if not place.begin_in_parts("alone", b"first")():
        return False
    end = place.begin_in_parts("overtaken", b"second")
    place.put("overtaken", b"first")
    end()
    return place.fetcher.get(f"{place.root}overtaken") == b"first"


def checks_uploads(place):
    for checksum in place.checksums:
        place.put(checksum, b"damaged", wrong_checksum=checksum)
    checked = [name for name in place.checksums if not place.fetcher.exists(place.root + name)]
    return ", ".join(checked) or False


def keeps_a_checksum(place):
    place.fetcher.put(f"{place.root}small", b"small")
    return _comes_with_a_checksum(place, "small")


def keeps_a_checksum_of_parts(place):
    with place.fetcher.open(f"{place.root}large", "wb") as file:
        file.write(bytes(_IN_TWO_PARTS))
    return _comes_with_a_checksum(place, "large")


def _comes_with_a_checksum(place, name):
    _, version = block_on(download.read(requests_of(place.fetcher).context_for(place.root + name)))
    return version.checksum is not None


def lists_in_key_order(place):
    names = ["order/a-b/c", "order/a/c"]
    for name in names:
        place.put(name, b"")
    listed = place.fetcher.list(f"{place.root}order/")
    return [info.url for info in listed] == [place.root + name for name in names]


def drops_empty_folders(place):
    place.put("emptied/folder/key", b"")
    place.fetcher.delete(f"{place.root}emptied/folder/key")
    return not list(place.fetcher.list(f"{place.root}emptied/", recursive=False))


def keeps_versions(place):
    for data in b"first", b"second":
        place.put("twice", data)
    return sum(each.key == f"{place.prefix}twice" for each in place.versions()) > 1


FEATURES = {
    "Create-only put": creates_only,
    "Create-only upload in parts": creates_only_in_parts,
    "Checks an upload's": checks_uploads,
    "Reads are verified": keeps_a_checksum,
    "Also if uploaded in parts": keeps_a_checksum_of_parts,
    "Lists in key order": lists_in_key_order,
    "Drops emptied folders": drops_empty_folders,
    "Keeps old versions": keeps_versions,
}


def measure(place):
    for name, feature in FEATURES.items():
        try:
            answer = feature(place)
        except Exception as error:
            answer = f"unknown ({type(error).__name__}: {error})"
        yield name, {True: "yes", False: "no"}.get(answer, answer)
