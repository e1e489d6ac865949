"""Fetching many things at once, and before they are asked for."""
