"""Every change that safeclient makes to another library's classes or functions."""
