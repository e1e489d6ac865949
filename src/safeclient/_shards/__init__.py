"""Samples read in place from shards: formats, the index, blocks in the cache, and the order."""
