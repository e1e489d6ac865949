"""A node's shards on disk."""

from safeclient._old_paths import old_names

__getattr__ = old_names(__name__)
