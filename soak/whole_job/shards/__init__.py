"""The whole job on a `Loader` of mixed shards."""
