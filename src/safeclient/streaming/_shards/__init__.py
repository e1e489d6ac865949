"""A node's shards on disk."""

from safeclient._migrations import old_names

__getattr__ = old_names(__name__)
