"""The numbers that the job and its audit share."""

NODES = 2  # of one rank with one worker
CLIPS, FRAMES, SIDE = 3840, 6, 64
BATCH = 16
STEPS_AN_EPOCH = CLIPS // NODES // BATCH
SAVE_EVERY, KEEP = STEPS_AN_EPOCH // 3, 2
TIMEOUT = 15  # of every transfer
SUSPEND_SECONDS = TIMEOUT + 5
