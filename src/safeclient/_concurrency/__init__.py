"""Forks, threads, waits and exit: what keeps a process's own state sound."""
