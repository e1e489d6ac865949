"""Taking over the URL schemes of fsspec and webdataset, in a process and in its children.

This is outside the adapters, so that a child which never imports those libraries loads no adapter.
"""
