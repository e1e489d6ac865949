"""The files that samples point to."""

from safeclient._migrations import old_names

__getattr__ = old_names(__name__)
