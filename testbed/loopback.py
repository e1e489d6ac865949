"""An HTTP server on a free loopback port, which runs in threads of this process."""

import collections
import http.server
import socket
import threading

# Clients know a server by its address, so a new one on an old port would meet what was left of the
# old one's: retries still under way, idle connections, cached objects and tokens. Linux has some
# thousands of ports to give, and repeats one within a few hundred servers.
_recent_ports = collections.deque(maxlen=2000)


class LoopbackServer(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        while self.server_port in _recent_ports:
            self.server_close()
            super().__init__(("127.0.0.1", 0), handler)
        _recent_ports.append(self.server_port)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.socket.shutdown(socket.SHUT_RDWR)  # wakes the loop, which else polls twice a second
        self.shutdown()
        self.server_close()
