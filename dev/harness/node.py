"""One node of the cluster, reached from outside its namespaces."""

import ctypes
import http.client
import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from dev.harness.script import Argument, realnode

_CLONE_NEWNET = 0x40000000


class Node:
    def __init__(self, name: str, state: Path) -> None:
        self.name = name
        self.settings = {"REALNODE": str(state), "NODE": name}
        self.logs = (state if name == "node-1" else state / name) / "log"
        self._process = Path("/proc", realnode(["pid"], self.settings).strip())
        # A socket keeps the network namespace that it was made in, so a thread in the node's namespace makes them all.
        self._inside = ThreadPoolExecutor(1, name, initializer=self._enter_network)

    def _enter_network(self) -> None:
        with (self._process / "ns/net").open() as network:
            if ctypes.CDLL(None, use_errno=True).setns(network.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), f"cannot enter the network of {self.name}")

    def close(self) -> None:
        self._inside.shutdown()

    def run(self, *argv: Argument, timeout: float = 60) -> str:
        """Run a program on the node, where kubectl works, and return what it printed. Raises if it fails."""
        return realnode(["exec", *argv], self.settings, timeout)

    def path(self, path: Argument) -> Path:
        """Where this process finds a file of the node's."""
        # /var/run is a link to /run. Followed from this process, it would lead to this machine's /run.
        return self._process / "root" / re.sub(r"^/var/run\b", "/run", os.fspath(path)).lstrip("/")

    def stop(self, program: str) -> None:
        """Kill kubelet, containerd, or on the first node kube-apiserver, kube-scheduler, etcd, ..."""
        realnode(["stop", program], self.settings)

    def start(self, program: str) -> None:
        """Start a stopped program. This does not wait until the program is ready."""
        realnode(["start", program], self.settings)

    def restart(self, program: str) -> None:
        realnode(["restart", program], self.settings)

    def connect(self, port: int, timeout: float = 30) -> socket.socket:
        """A connection to that port of the node's loopback."""
        connection = self._inside.submit(socket.socket).result()
        try:
            connection.settimeout(timeout)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.connect(("127.0.0.1", port))
        except BaseException:
            connection.close()
            raise
        return connection

    def listen(self) -> socket.socket:
        """A socket that listens on a free port of the node's loopback."""
        return self._inside.submit(socket.create_server, ("127.0.0.1", 0)).result()

    def http_get(self, port: int, path: str) -> tuple[int, str]:
        connection = http.client.HTTPConnection("127.0.0.1", port)
        connection.sock = self.connect(port)
        try:
            connection.request("GET", path)
            with connection.getresponse() as response:
                return response.status, response.read().decode()
        finally:
            connection.close()
