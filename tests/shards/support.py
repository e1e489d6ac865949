"""Numbered samples in JSON Lines shards, and what a server was asked for."""

import json
import re


def lines(numbers, size=0, **fields):
    rows = ({"id": number, "text": "x" * size, **fields} for number in numbers)
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def put_shards(server, folder, counts, first=0, size=0, **fields):
    """Returns the prefix."""
    for shard, count in enumerate(counts):
        data = lines(range(first, first + count), size, **fields)
        url = server.put(f"{folder}/{shard:03}.jsonl", data)
        first += count
    return url.rpartition("/")[0] + "/"


def id_of(sample):
    return sample["id"]


def flat(batches):
    return [int(each) for batch in batches for each in batch]


def downloaded(server):
    """The bytes of shards that a scripted server was asked for, apart from looks at a version."""
    total = 0
    for request in list(server.requests):
        stored = server.objects.get((request.bucket, request.key))
        if stored and request.method == "GET" and not request.key.endswith(".index"):
            wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "bytes=0-"))
            size = len(stored.data[int(wanted[1]) : int(wanted[2]) + 1 if wanted[2] else None])
            total += size if size > 1 else 0
    return total


def stored_size(server):
    sizes = (len(each.data) for (_, key), each in server.objects.items() if ".index" not in key)
    return sum(sizes)
