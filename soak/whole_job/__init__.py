"""Lightning with FSDP on two nodes: video clips, sharded checkpoints, kills and suspends."""
