"""Which version of a stream's data a dataset reads, and whether the files in `local` are of it."""
