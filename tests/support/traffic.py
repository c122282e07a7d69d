"""A relay on loopback that stands for a client's link. It counts bytes, and can throttle, stall and drop."""

import base64
import socket
import threading
import time
from contextlib import suppress

from hedgerow.engines.grpc.addresses import Address

UP, DOWN = 0, 1


class Relay:
    """Clients connect to `address`. `up` and `down` are each connection's bytes a second, and may be changed later.

    `buffer` is the size of the relay's sockets' buffers. A small one makes the sender wait, as a modem does; with the
    system's own, a whole message can lie in the relay, as it does in a proxy or a tunnel.
    """

    def __init__(self, server, up=None, down=None, buffer=None):
        self.server, self.up, self.down, self.buffer = server, up, down, buffer
        self.connections, self._carried, self._sockets = 0, [], []
        self._flowing = threading.Event()
        self._flowing.set()
        self._listener = self._socket()
        self._listener.bind(("127.0.0.1", 0))
        self._listener.listen()
        self.address = Address(*self._listener.getsockname())
        threading.Thread(target=self._accept, daemon=True).start()

    @property
    def bytes_up(self):
        return sum(counts[UP] for counts in self._carried)

    @property
    def bytes_down(self):
        return sum(counts[DOWN] for counts in self._carried)

    @property
    def total(self):
        return self.bytes_up + self.bytes_down

    def stall(self):
        """Carry nothing and close nothing, as a link that has died."""
        self._flowing.clear()

    def resume(self):
        self._flowing.set()

    def drop(self):
        """Break the connections. New ones are still accepted."""
        sockets, self._sockets = self._sockets, []
        _shut(*sockets)

    def close(self):
        _shut(self._listener)
        self.drop()
        self.resume()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def admit(self, near):
        """Whether to carry a new connection. A proxy reads its request here."""
        return True

    def _socket(self):
        made = socket.socket()
        made.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.buffer:
            made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, self.buffer)
            made.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1400)
        return made

    def _accept(self):
        with suppress(OSError), self._listener:
            while True:
                threading.Thread(target=self._connect, args=(self._listener.accept()[0],), daemon=True).start()

    def _connect(self, near):
        with suppress(OSError), near, self._socket() as far:
            if self.admit(near):
                far.connect(tuple(self.server))
                self.connections += 1
                self._sockets += [near, far]
                self._carried.append(counts := [0, 0])
                upward = threading.Thread(target=self._carry, args=(near, far, counts, UP), daemon=True)
                upward.start()
                self._carry(far, near, counts, DOWN)
                upward.join()

    def _carry(self, source, target, counts, direction):
        with suppress(OSError):
            while True:
                rate = (self.up, self.down)[direction]
                data = source.recv(max(int(rate / 20), 1) if rate else 2**16)
                if rate:
                    time.sleep(len(data) / rate)
                self._flowing.wait()
                if not data:
                    break
                counts[direction] += len(data)
                target.sendall(data)
        self._flowing.wait()
        _shut(source, target)


class WebProxy(Relay):
    """It tunnels every request to its one server, if the password is right."""

    heard = b""

    def admit(self, near):
        self.heard = near.recv(4096)
        knows = base64.b64encode(b"me:p@ss") in self.heard
        near.sendall(b"HTTP/1.1 %s\r\n\r\n" % (b"200 OK" if knows else b"407 Proxy Authentication Required"))
        return knows


def _shut(*sockets):
    for each in sockets:
        with suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
