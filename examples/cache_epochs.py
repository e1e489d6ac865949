"""Read a prefix for three shuffled epochs through a cache, and show each epoch's hit rate.

python examples/cache_epochs.py s3://my-bucket/train/ --cache /local/cache --limit 10gb
"""

import argparse
import random

import safeclient


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefix")
    parser.add_argument("--cache", help="a folder on a local disk")
    parser.add_argument("--limit", default="1gb")
    arguments = parser.parse_args()

    cache = safeclient.Cache(arguments.cache, arguments.limit)
    fetcher = safeclient.S3Fetcher(cache=cache)
    urls = [found.url for found in fetcher.list(arguments.prefix)]
    if not urls:
        parser.error(f"there are no objects under {arguments.prefix}")

    for epoch in 1, 2, 3:
        random.shuffle(urls)
        hits_before = cache.stats().hits
        size = sum(len(data) for data in fetcher.get_many(urls))
        stats = cache.stats()
        print(
            f"epoch {epoch}: {(stats.hits - hits_before) / len(urls):.0%} hits,"
            f" with {stats.bytes / 2**20:.1f} MiB on disk for {size / 2**20:.1f} MiB of data"
        )


if __name__ == "__main__":
    main()
