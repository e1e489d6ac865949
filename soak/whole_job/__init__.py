"""Lightning with FSDP on two nodes: video clips, background checkpoints, kills and suspends."""
