"""Count what a test allocates, whichever tests ran before it in the process."""

import tracemalloc

from safeclient._http import connection


def start_tracing():
    """Receive buffers are made as threads overlap, and kept. So all of them are made first."""
    spare = connection._spare_buffers
    spare.extend([connection._new_buffer() for _ in range(spare.maxlen)])
    tracemalloc.start()
