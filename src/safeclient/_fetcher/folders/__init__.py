"""Whole folders and prefixes: listing, comparing, syncing and emptying them."""
