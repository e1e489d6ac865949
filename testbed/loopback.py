"""An HTTP server on a free loopback port, which runs in threads of this process."""

import http.server
import socket
import threading


class LoopbackServer(http.server.ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.socket.shutdown(socket.SHUT_RDWR)  # wakes the loop, which else polls twice a second
        self.shutdown()
        self.server_close()
