"""The ends of shards' names."""

COMPRESSION = ".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".br", ".snappy"


def path_of(name: str) -> str:
    """In lower case, and without the query that only a web address can have."""
    name = name.lower()
    return name.partition("?")[0] if name.startswith(("http://", "https://")) else name


def is_compressed(name: str) -> bool:
    return path_of(name).endswith(COMPRESSION)
