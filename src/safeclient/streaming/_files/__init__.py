"""The files that samples point to."""

from safeclient._old_paths import old_names

__getattr__ = old_names(__name__)
