"""Reading a running job into a recording. It loads no numpy and starts no thread."""
