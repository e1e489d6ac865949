"""Every change that safeclient makes to another library's classes or functions.

There is one module for each library. It is given callbacks, and imports nothing of the adapters.
"""
