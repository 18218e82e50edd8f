"""An HTTP and SOCKS5 proxy that leads to one server, whichever host it is asked for. It can stall its tunnels."""

import contextlib
import select
import socket
import threading


class Proxy:
    def __init__(self, listener, connect, tls=None):
        self.port = listener.getsockname()[1]
        self.asked = []
        """Each CONNECT request, or each SOCKS request's host."""
        self._stalled = 0
        self._listener, self._connect, self._tls = listener, connect, tls
        self._closed = threading.Event()
        self._threads = [threading.Thread(target=self._accept)]
        self._threads[0].start()

    def stall(self):
        """The open tunnels stay up, but pass nothing on any more."""
        self._stalled = len(self._threads)

    def close(self):
        self._closed.set()
        self._listener.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()
        self._listener.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                arguments = self._listener.accept()[0], len(self._threads)
                self._threads.append(thread := threading.Thread(target=self._serve, args=arguments))
                thread.start()

    def _handshake(self, client):
        if (request := client.recv(4096)).startswith(b"\x05"):
            client.sendall(b"\x05\x00")
            self.asked.append(client.recv(4096)[5:-2].decode())
            client.sendall(b"\x05\x00\x00\x01" + bytes(6))
        else:
            self.asked.append(request.decode())
            client.sendall(b"HTTP/1.1 200 OK\r\n\r\n")

    def _serve(self, client, number):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            client = stack.enter_context(self._tls.wrap_socket(client, server_side=True) if self._tls else client)
            self._handshake(client)
            server = stack.enter_context(self._connect())
            while not self._closed.is_set():
                for source in select.select([client, server], [], [], 0.05)[0]:
                    if number < self._stalled:
                        self._closed.wait()
                    if not (data := source.recv(2**16)):
                        return
                    (server if source is client else client).sendall(data)
