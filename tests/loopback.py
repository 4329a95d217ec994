"""A federation's real server in a thread of this process, and a proxy that slows an uplink."""

import contextlib
import socket
import threading
import time

from helpers import wait_for

from undrift.deploy.flower.superlink import listening, web_server

SUPEREXEC_SECRET = b"known to the SuperExec alone"


@contextlib.contextmanager
def serving(deployment):
    """Yields Flower's state at the server."""
    server = web_server(deployment, SUPEREXEC_SECRET)
    thread = threading.Thread(target=server.run, args=[listening(deployment, "127.0.0.1")])
    thread.start()
    try:
        wait_for(lambda: server.started)
        yield server.config.app.state
    finally:
        server.should_exit = server.force_exit = True
        thread.join()


class Throttle:
    """Passes on at most `rate` bytes a second towards `port`, and `allowance` bytes in all."""

    def __init__(self, port, rate=float("inf")):
        self.port, self.rate, self.allowance = port, rate, float("inf")
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = [self._listener]

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.lift()
        for each in self._sockets:
            with contextlib.suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()

    def lift(self):
        self.allowance = float("inf")

    def await_stall(self):
        wait_for(lambda: self.allowance <= 0)

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                far = socket.create_connection(("127.0.0.1", self.port))
                self._sockets += [near, far]
                for ends in ((near, far, True), (far, near, False)):
                    threading.Thread(target=self._carry, args=ends, daemon=True).start()

    def _carry(self, source, sink, is_uplink):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                if is_uplink:
                    self.allowance -= len(data)
                    time.sleep(len(data) / self.rate)
                    while self.allowance <= 0:
                        time.sleep(0.01)
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
