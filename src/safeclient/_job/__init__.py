"""Which job, rank and worker a process is, and what the job's processes share."""
