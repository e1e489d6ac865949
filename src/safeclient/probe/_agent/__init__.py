"""What the probe puts on a job's PYTHONPATH."""
