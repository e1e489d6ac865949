"""This machine's files: locks, atomic writes, nameless files and leftovers."""
